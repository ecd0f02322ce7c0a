# Pass this file to kube-scheduler with --config. The gpuwarden server must have the setting
# fragmentation.extender.enabled.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
# With --config, the flag --kubeconfig is ignored. This is where kubeadm keeps the file.
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
# Otherwise, in a large cluster, the extender sees only some of the nodes.
percentageOfNodesToScore: 100
extenders:
  # A scheduler on the host's network cannot resolve this name. In that case, set the chart's
  # server.clusterIP and use that address here.
  - urlPrefix: http://gpuwarden-server.gpuwarden.svc:9470/extender/v1
    filterVerb: filter
    prioritizeVerb: prioritize
    # Enough to outweigh the scheduler's own spreading.
    weight: 10
    nodeCacheCapable: true
    # Pods are still scheduled while gpuwarden is down.
    ignorable: true
    httpTimeout: 1s
    # Add your MIG and shared resources.
    managedResources:
      - name: nvidia.com/gpu
