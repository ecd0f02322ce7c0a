# Three Kafka brokers with TLS, SCRAM and ACLs, for a Strimzi operator that serves the v1 API.
# Apply it in gpuwarden's namespace, where the chart can mount the Secrets that Strimzi makes, and
# install the chart with strimzi-values.yaml. The workers create the topics.
apiVersion: kafka.strimzi.io/v1
kind: KafkaNodePool
metadata:
  name: nodes
  labels: {strimzi.io/cluster: gpuwarden}
spec:
  replicas: 3
  roles: [controller, broker]
  storage: {type: persistent-claim, size: 50Gi}
  resources:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {memory: 2Gi}
---
apiVersion: kafka.strimzi.io/v1
kind: Kafka
metadata:
  name: gpuwarden
spec:
  kafka:
    listeners:
      - name: tls
        port: 9093
        type: internal
        tls: true
        authentication: {type: scram-sha-512}
    authorization: {type: simple}
    config:
      auto.create.topics.enable: false
      default.replication.factor: 3
      min.insync.replicas: 2
      offsets.topic.replication.factor: 3
  entityOperator:
    userOperator: {}
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaUser
metadata:
  name: gpuwarden
  labels: {strimzi.io/cluster: gpuwarden}
spec:
  authentication: {type: scram-sha-512}
  authorization:
    type: simple
    # These names start with the setting kafka.prefix.
    acls:
      - resource: {type: topic, name: gpuwarden., patternType: prefix}
        operations: [Create, Describe, Read, Write]
      # Workers need this to delete old checkpoints. Without it the topic grows for ever.
      - resource: {type: topic, name: gpuwarden.checkpoints.v1, patternType: literal}
        operations: [Delete]
      - resource: {type: group, name: gpuwarden., patternType: prefix}
        operations: [Read]
