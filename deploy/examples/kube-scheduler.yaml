# kube-scheduler's --config, for a server with fragmentation.extender.enabled.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
# With --config, the flag --kubeconfig is ignored. This is where kubeadm keeps the file.
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
# Or a large cluster shows the extender only some nodes.
percentageOfNodesToScore: 100
extenders:
  # A scheduler on the host's network cannot resolve this name. There, set the chart's
  # server.clusterIP and write that address.
  - urlPrefix: http://gpuwarden-server.gpuwarden.svc:9470/extender/v1
    filterVerb: filter
    prioritizeVerb: prioritize
    # Enough to outweigh the scheduler's own spreading.
    weight: 10
    nodeCacheCapable: true
    # Pods are scheduled while gpuwarden is down.
    ignorable: true
    httpTimeout: 1s
    # Add your MIG and shared resources.
    managedResources:
      - name: nvidia.com/gpu
