# Alerts on gpuwarden's own health, since it cannot page about its own pager. Findings about GPUs
# are not here: the server sends those. The rules expect the jobs gpuwarden-server (also for
# `gpuwarden run`), gpuwarden-worker, gpuwarden-agent and gpuwarden-cluster-agent.
groups:
  - name: gpuwarden-server
    rules:
      - alert: GpuwardenServerDown
        expr: absent(up{job="gpuwarden-server"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gpuwarden server answers, so nobody is paged about GPUs.
          description: Read its log. On Kubernetes, check that its node is up and its volume attached.
      - alert: GpuwardenServerBehind
        expr: gpuwarden_fleet_caught_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server's view is behind, so it sends nothing and reclaims nothing.
          description: Its /readyz gives the reason, which is usually Kafka.
      - alert: GpuwardenTelemetryStopped
        # A fleet that was scaled down to no node has nothing to send.
        expr: |
          gpuwarden_newest_sample_age_seconds > 300
          and sum without (state) (gpuwarden_nodes) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The newest GPU sample is {{ $value | humanizeDuration }} old.
          description: The workers or all agents have stopped, or cannot reach Kafka. Read their /readyz.
      - alert: GpuwardenAlertsDelayed
        expr: gpuwarden_alert_delay_seconds > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Alerts for {{ $labels.receiver }} are {{ $value | humanizeDuration }} late.
          description: The receiver is failing or flooded. The server's log has its answer.
      - alert: GpuwardenAlertRefused
        expr: increase(gpuwarden_alert_requests_total{result="refused"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.receiver }} refused an alert, which was given up."
          description: The server's log has its answer. Check the routing key or URL.
      - alert: GpuwardenDiskRefusesWrites
        expr: gpuwarden_alerts_unrecorded > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server cannot record what it sends, so only critical alerts go out.
          description: Free or enlarge the disk of state_dir, without restarting the server.
      - alert: GpuwardenEventsBehind
        expr: gpuwarden_event_backlog_objects > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Kubernetes Events or annotations are behind their findings.
          description: Kubernetes is away, or the server lacks a right that its log names.
      - alert: GpuwardenServerPartFailing
        expr: increase(gpuwarden_server_part_failures_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The server's part {{ $labels.part }} keeps failing.
          description: The other parts go on. The server's log has the error.
      - alert: GpuwardenServerSkipsRecords
        expr: increase(gpuwarden_server_skipped_records_total[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The server keeps skipping records that it cannot use.
          description: Bring it to the workers' version, or find what else writes to its topics.

  - name: gpuwarden-pipeline
    rules:
      - alert: GpuwardenProcessDown
        # An agent that is down becomes a node_silent finding.
        expr: up{job=~"gpuwarden-worker|gpuwarden-cluster-agent"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} does not answer."
          description: Read its log. If it ran out of memory, raise its limit.
      - alert: GpuwardenWorkerLagging
        expr: gpuwarden_stream_lag_messages > 100 + 120 * rate(gpuwarden_stream_messages_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A worker is over two minutes behind, and its findings are as late.
          description: Give it more CPU, or add workers, up to one for each partition.
      - alert: GpuwardenTelemetryExpired
        expr: increase(gpuwarden_stream_expired_messages_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Kafka deleted telemetry before a worker read it, so history has a gap.
          description: Raise the telemetry topic's retention above your longest outage.
      - alert: GpuwardenTelemetryRejected
        expr: sum(increase(gpuwarden_stream_rejected_messages_total[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Workers keep rejecting telemetry.
          description: The rejected topic holds each message, with the reason.

  # One alert for all agents, since a fleet has thousands and they tend to fail together.
  - name: gpuwarden-agents
    rules:
      - alert: GpuwardenMessagesDropped
        expr: sum by (job, reason) (increase(gpuwarden_dropped_messages_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is losing messages: {{ $labels.reason }}."
          description: With buffer_full, Kafka has been out of reach for hours. Otherwise read the log.
      - alert: GpuwardenGpusUnreadable
        # By agent, so that a stream of new nodes that wait for their driver does not add up.
        expr: |
          sum(min_over_time(gpuwarden_agent_unreadable_nodes[15m])
            and gpuwarden_agent_unreadable_nodes offset 15m) > 0
        labels: {severity: warning}
        annotations:
          summary: The GPUs of {{ $value }} nodes cannot be read.
          description: Run `gpuwarden doctor` where gpuwarden_agent_unreadable_nodes is above 0.
      - alert: GpuwardenHoldersUnavailable
        expr: |
          sum(min_over_time(gpuwarden_agent_unmapped_devices[15m])
            and gpuwarden_agent_unmapped_devices offset 15m) > 0
        labels: {severity: warning}
        annotations:
          summary: Agents cannot tell who holds {{ $value }} devices.
          description: Run `gpuwarden doctor` where gpuwarden_agent_unmapped_devices is above 0.
      - alert: GpuwardenSchedulerUnreadable
        expr: gpuwarden_scheduler_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The cluster agent cannot follow Kubernetes or Slurm.
          description: Owners, prices and waiting requests are going stale. Its /readyz gives the reason.
      - alert: GpuwardenPricesStale
        expr: gpuwarden_karpenter_prices_up == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Karpenter's prices cannot be read, so the last ones stand.
          description: Check prices.karpenter_url or prices.prometheus_url.
