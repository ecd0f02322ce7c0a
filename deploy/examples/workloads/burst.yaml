# Two pods that work flat out for 5 minutes and end.
# Expect `warming` and then `free`, with no finding while they run or after they are gone.
apiVersion: batch/v1
kind: Job
metadata:
  name: burst
spec:
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: burst
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          resources:
            limits: {nvidia.com/gpu: 1, memory: 2Gi}
          command:
            - python
            - -c
            - |
              import time
              import torch

              matrix = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
              end_at = time.monotonic() + 300
              while time.monotonic() < end_at:
                  torch.mm(matrix, matrix)
                  torch.cuda.synchronize()
