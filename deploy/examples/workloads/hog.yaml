# Takes 2 GiB of a GPU and then does nothing, as a forgotten notebook does.
# Expect `idle` after 15 minutes, then `memory_held`, and a warning after 30 minutes.
# With reclaim.mode: enforce it is scaled to 0 after 45.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hog
  labels: {gpuwarden.io/reapable: "true"}
spec:
  selector:
    matchLabels: {app: hog}
  template:
    metadata:
      labels: {app: hog}
    spec:
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: hog
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          resources:
            limits: {nvidia.com/gpu: 1, memory: 2Gi}
          command:
            - python
            - -c
            - |
              import signal
              import torch

              held = torch.ones(2 << 30, dtype=torch.uint8, device="cuda")
              signal.pause()
