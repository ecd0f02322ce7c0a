# The whole pipeline on a simulated fleet. It needs no GPU, and `down -v` leaves no data behind.
#
#   docker compose -f deploy/compose/compose.yaml up --build --wait
#   docker compose -f deploy/compose/compose.yaml exec server cat /var/lib/gpuwarden/token
#
# On localhost: the dashboard on 9470, Grafana on 3000, Prometheus on 9090 and Kafka on 9092.
# Only the dashboard asks for a token, so keep all of these ports on localhost.
name: gpuwarden

x-gpuwarden: &gpuwarden
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  environment:
    GPUWARDEN_CLUSTER: simulated
    GPUWARDEN_KAFKA__BOOTSTRAP: kafka:19092
  restart: on-failure
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  kafka:
    image: apache/kafka:4.2.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    ports: ["127.0.0.1:9092:9092"]

  # The worker waits for Kafka, and creates the topics.
  worker:
    <<: *gpuwarden
    command: [stream, --listen, "0.0.0.0:9472"]
    depends_on: [kafka]
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9472/readyz')"]
      interval: 5s
      start_period: 2m

  server:
    <<: *gpuwarden
    command: [serve, --listen, "0.0.0.0:9470"]
    depends_on:
      worker: {condition: service_healthy}
    ports: ["127.0.0.1:9470:9470"]
    volumes: ["state:/var/lib/gpuwarden"]

  fleet:
    <<: *gpuwarden
    command: [demo, --kafka, "kafka:19092", --listen, "0.0.0.0:9471"]
    depends_on:
      worker: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gpuwarden.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/gpuwarden.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/gpuwarden.yaml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/gpuwarden.json:ro

volumes:
  state:
