# Values for GKE Standard with Google's own driver installation, which has no NVIDIA runtime.
agent:
  runtimeClassName: ""
  # Without that runtime, only a privileged container sees GPUs that it has not requested.
  securityContext: {privileged: true}
  env:
    - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
  volumeMounts:
    - {name: nvidia-driver, mountPath: /usr/local/nvidia, readOnly: true}
  volumes:
    - name: nvidia-driver
      hostPath: {path: /home/kubernetes/bin/nvidia, type: Directory}
