image:
  # Required. No image is published: build deploy/Dockerfile and push it where your nodes can pull.
  repository: ""
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The settings file, written as YAML. Only kafka.bootstrap is required. In place of a secret or of
# one of Kafka's files, name a key of a Secret in this namespace. Only the pods that need it get it.
# RBAC follows the settings: the right to stop a workload comes with reclaim.mode: enforce.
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
#     alerts:
#       pagerduty:
#         oncall:
#           routing_key: {secret: pagerduty, key: routing-key}
#     sources:
#       # The default. It must lead to the node's own exporter. $(HOST_IP) is the node's address.
#       exporter_url: http://$(HOST_IP):9400/metrics
#     fragmentation:
#       extender: {enabled: true}
settings:
  kafka:
    bootstrap: ""

# The text of a price file, as from --set-file priceFile=prices.toml. An edit restarts nothing.
priceFile: ""

# Further kinds that own GPU pods, to be read but never stopped, such as workflows.argoproj.io.
# Those in settings.reclaim.owners need not be repeated.
ownerResources: []

# Set this where pods and nodes have IPv6 addresses only.
ipv6: false

monitoring:
  # A ServiceMonitor, and a PrometheusRule on gpuwarden's own health. Needs the Prometheus Operator.
  enabled: false
  # The labels by which your Prometheus selects them, such as release: kube-prometheus-stack.
  labels: {}

# Each of the four below also takes nodeSelector, affinity, tolerations, priorityClassName,
# podLabels, podAnnotations and env. None has a CPU limit, because throttling would delay pages.

agent:
  # Without nodeSelector or affinity, it runs on nodes that NVIDIA's GPU Operator, Node Feature
  # Discovery or Karpenter has labelled as having an NVIDIA GPU.

  # The NVIDIA runtime shows the agent every GPU, so that it need not request one. Use "" where
  # that runtime is the nodes' default and has no RuntimeClass.
  runtimeClassName: nvidia
  # Adds the capability SYS_ADMIN, which is close to root on the node. It is needed only
  #   - to see MIG instances through NVML,
  #   - where the NVIDIA runtime ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers, or
  #   - for profiling by a DCGM that you run inside the agent's container.
  # A dcgm-exporter on the node gives MIG instances and DCGM's profiling without it.
  sysAdmin: false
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
  # More than settings.kafka.partitions would stand by.
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}

server:
  # History, the reclaim log and what has been paged. It outlives `helm uninstall`.
  volume:
    size: 20Gi
    # Empty: the cluster's default. Use block storage, since the databases rely on file locks.
    storageClassName: ""
    # A claim of your own, in place of the two above.
    existingClaim: ""
  # A fixed address for the Service, for a kube-scheduler that cannot resolve the cluster's names.
  clusterIP: ""
  resources:
    requests: {cpu: 200m, memory: 512Mi}
    limits: {memory: 2Gi}
