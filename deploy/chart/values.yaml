image:
  # Required. No image is published: build deploy/Dockerfile and push it where your nodes can pull.
  repository: ""
  # If empty, the chart's appVersion is used.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of image pull Secrets.
  pullSecrets: []

# gpuwarden's settings file (see docs/settings.md), written as YAML. It needs one of these, or both:
#   prometheus.url    Read the GPUs from this Prometheus. Alone, it gives one pod, with the values
#                     of `server`. See docs/prometheus.md.
#   kafka.bootstrap   Use Kafka and workers. Alone, it puts an agent on each GPU node.
#
# For a secret, or for one of Kafka's TLS files, write {secret: NAME, key: KEY} to refer to a Secret
# in this namespace. The chart mounts it only in the pods that need it.
#
# The chart derives RBAC from these settings. The server gets permission to stop workloads only if
# you set reclaim.mode: enforce, and to change nodes or evict from them only for the steps of
# quarantine that you turn on. An example:
#
#   settings:
#     cluster: prod-eu
#     kafka:
#       bootstrap: kafka:9093
#       ca_file: {secret: kafka-ca, key: ca.crt}
#       username: gpuwarden
#       password: {secret: kafka-user, key: password}
#       cert_file: {secret: kafka-client, key: tls.crt}
#       key_file: {secret: kafka-client, key: tls.key}
#     http:
#       token: {secret: gpuwarden-api, key: token}
#       read_token: {secret: gpuwarden-api, key: read-token}
#     alerts:
#       pagerduty:
#         oncall:
#           routing_key: {secret: pagerduty, key: routing-key}
#           kinds: [health, node_silent]
#       email:
#         relay: {host: smtp.example.com, sender: gpus@example.com}
#     owners:
#       email: relay
#       domains: [example.com]
#     sources:
#       # This is the default. It must reach the node's own exporter; $(HOST_IP) is the node's IP.
#       exporter_url: http://$(HOST_IP):9400/metrics
#     fragmentation:
#       extender: {enabled: true}
settings:
  kafka:
    bootstrap: ""

# The contents of a price file. Pass one with --set-file priceFile=prices.toml. Changing its prices
# does not restart any pod.
priceFile: ""

# Other resources that own GPU pods, such as workflows.argoproj.io. gpuwarden may read them to name
# workloads, but never stops them. You need not repeat those in settings.reclaim.owners.
ownerResources: []

# Set this to true if pods and nodes have only IPv6 addresses.
ipv6: false

monitoring:
  # Creates a ServiceMonitor, and a PrometheusRule that alerts on gpuwarden's own health. This needs
  # the Prometheus Operator.
  enabled: false
  # Labels that make your Prometheus select those two, such as release: kube-prometheus-stack.
  labels: {}

# Each of the four components below also takes nodeSelector, affinity, tolerations,
# priorityClassName, podLabels, podAnnotations, env, volumes, volumeMounts, securityContext (which
# changes keys of the container's) and podSecurityContext (which replaces the pod's). None of them
# has a CPU limit, because CPU throttling would delay pages.

agent:
  # Unless you set nodeSelector or affinity, the agent runs on every node that NVIDIA's GPU Operator,
  # Node Feature Discovery, Karpenter or GKE has labelled as having an NVIDIA GPU. In either case it
  # leaves a node while the GPU Operator upgrades its driver or changes its MIG layout.

  # The NVIDIA runtime lets the agent see every GPU without requesting one. Set this to "" if that
  # runtime is already the nodes' default and has no RuntimeClass, or if the GPU Operator is in NRI mode.
  runtimeClassName: nvidia
  # Adds the capability SYS_ADMIN, which is close to root on the node. It is needed only
  #   - to see MIG instances through NVML,
  #   - where the NVIDIA runtime ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers, or
  #   - for profiling by a DCGM that you run inside the agent's container.
  # If the node runs dcgm-exporter, you get MIG instances and DCGM's profiling without SYS_ADMIN.
  sysAdmin: false
  # Lets the agent read XID errors from the node's kernel log. This makes its container privileged,
  # because the runtime opens /dev/kmsg to no other. Without it, XIDs still come from NVML and DCGM.
  kernelLog: false
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 10m, memory: 96Mi}
    limits: {memory: 256Mi}

clusterAgent:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}

worker:
  # Each worker needs a partition, so replicas beyond settings.kafka.partitions are only standbys.
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}

server:
  # With 2, a standby runs on another node, with its own volume. It needs settings.http.token.
  replicas: 1
  # Holds history and a copy of the servers' state. `helm uninstall` does not delete it.
  volume:
    size: 20Gi
    # If empty, the cluster's default is used. Choose block storage: the databases need file locks.
    storageClassName: ""
    # The name of your own PersistentVolumeClaim. If set, the first server uses it.
    existingClaim: ""
  # A fixed IP for the Service. Set it if kube-scheduler calls the extender but has no cluster DNS.
  clusterIP: ""
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 2Gi}
