# The chart's values for the Kafka of strimzi.yaml.
settings:
  kafka:
    bootstrap: gpuwarden-kafka-bootstrap:9093
    ca_file: {secret: gpuwarden-cluster-ca-cert, key: ca.crt}
    username: gpuwarden
    password: {secret: gpuwarden, key: password}
