# Works for 40 seconds and rests for 20, as a training run does between loading and saving.
# Expect the verdict `busy` and no finding. It opts in to reclaiming, and must never be stopped.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trainer
  labels: {gpuwarden.io/reapable: "true"}
spec:
  selector:
    matchLabels: {app: trainer}
  template:
    metadata:
      labels: {app: trainer}
    spec:
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: trainer
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          resources:
            limits: {nvidia.com/gpu: 1, memory: 4Gi}
          command:
            - python
            - -c
            - |
              import time
              import torch

              model = torch.nn.Linear(4096, 4096, device="cuda")
              optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
              while True:
                  rest_at = time.monotonic() + 40
                  while time.monotonic() < rest_at:
                      batch = torch.randn(4096, 4096, device="cuda")
                      optimizer.zero_grad()
                      torch.nn.functional.mse_loss(model(batch), batch).backward()
                      optimizer.step()
                      torch.cuda.synchronize()
                  time.sleep(20)
