# Prometheus alerts on gpuwarden's own health, because gpuwarden cannot page you when it is broken.
# Alerts about GPUs are not in this file: the server sends those itself. The rules expect scrape jobs
# named gpuwarden-server (also for `gpuwarden run`), gpuwarden-worker, gpuwarden-agent and
# gpuwarden-cluster-agent. Every server reports the whole fleet, so such figures are taken with `max`.
groups:
  - name: gpuwarden-server
    rules:
      - alert: GpuwardenServerDown
        expr: absent(up{job="gpuwarden-server"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gpuwarden server is up, so nobody is being paged about GPUs.
          description: Read its log. On Kubernetes, check that its node is up and its volume is attached.
      - alert: GpuwardenServerBehind
        expr: max without (instance, pod) (gpuwarden_fleet_caught_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server has not caught up with Kafka or Prometheus, so it sends no alerts and reclaims nothing.
          description: The server's /readyz gives the reason, which is usually a problem with Kafka.
      - alert: GpuwardenNoLeader
        expr: |
          max without (instance, pod) (gpuwarden_server_leader) == 0
          and max without (instance, pod) (gpuwarden_fleet_caught_up) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server leads, so nobody is being paged about GPUs.
          description: Read the servers' logs, and check Kafka's group coordinator with `gpuwarden doctor`.
      - alert: GpuwardenStateUnshared
        expr: max without (instance, pod) (gpuwarden_server_unshared) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The server pages from its own file, so no standby can take over from it.
          description: Kafka lacks or denies the server topic or group. `gpuwarden doctor` says which.
      - alert: GpuwardenStateDamaged
        expr: gpuwarden_damaged_files > 0
        labels: {severity: warning}
        annotations:
          summary: A damaged file in state_dir was set aside on {{ $labels.instance }}.
          description: The server's log says what was lost. Check the disk, then delete the damaged copy.
      - alert: GpuwardenTelemetryStopped
        # A fleet that was scaled down to zero nodes has nothing to send.
        expr: |
          min without (instance, pod) (gpuwarden_newest_sample_age_seconds) > 300
          and max without (instance, pod, state) (gpuwarden_nodes) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The newest GPU sample is {{ $value | humanizeDuration }} old.
          description: The workers or all agents have stopped, or cannot reach Kafka or Prometheus. Read their /readyz.
      - alert: GpuwardenAlertsDelayed
        expr: gpuwarden_alert_delay_seconds > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Alerts for {{ $labels.receiver }} are {{ $value | humanizeDuration }} late.
          description: The receiver is failing, or its rate limit is reached. The server's log shows its response.
      - alert: GpuwardenAlertRefused
        expr: increase(gpuwarden_alert_requests_total{result="refused"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.receiver }} rejected an alert, and gpuwarden will not retry it."
          description: The server's log shows the response. Check the routing key or URL.
      - alert: GpuwardenDiskRefusesWrites
        expr: gpuwarden_alerts_unrecorded > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server cannot write to its disk, so it sends only critical alerts and resolutions.
          description: Free up or enlarge the disk that holds state_dir. Do not restart the server first.
      - alert: GpuwardenEventsBehind
        expr: gpuwarden_event_backlog_objects > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The server is behind on writing Kubernetes Events or pod annotations.
          description: The Kubernetes API is unreachable, or an RBAC permission is missing. The server's log says which.
      - alert: GpuwardenQuarantineBreakerTripped
        expr: max without (instance, pod) (gpuwarden_quarantine_breaker_tripped) > 0
        labels: {severity: warning}
        annotations:
          summary: So many nodes have failed that gpuwarden takes no more out of service.
          description: Check `gpuwarden quarantine list`, then run `gpuwarden quarantine reset-breaker`.
      - alert: GpuwardenServerPartFailing
        expr: increase(gpuwarden_server_part_failures_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.part }} part of the server keeps failing and restarting.
          description: The rest of the server keeps running. The server's log has the error.
      - alert: GpuwardenServerSkipsRecords
        expr: increase(gpuwarden_server_skipped_records_total[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The server keeps skipping Kafka records that it cannot use.
          description: Run the same version as the workers, or find out what else is writing to its topics.

  - name: gpuwarden-pipeline
    rules:
      - alert: GpuwardenProcessDown
        # An agent that is down becomes a node_silent finding.
        expr: up{job=~"gpuwarden-server|gpuwarden-worker|gpuwarden-cluster-agent"} == 0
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
          summary: A worker's consumer lag is over two minutes, so its findings are that late.
          description: Give it more CPU, or add workers, up to one for each partition.
      - alert: GpuwardenTelemetryExpired
        expr: increase(gpuwarden_stream_expired_messages_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Kafka deleted telemetry before a worker read it, so history has a gap.
          description: Make the telemetry topic's retention longer than your longest outage.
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
          description: If the reason is buffer_full, Kafka has been unreachable for hours. Otherwise, read the agent's log.
      - alert: GpuwardenGpusUnreadable
        # Each agent must have failed for 15 minutes by itself. Otherwise a steady flow of new nodes,
        # each briefly waiting for its driver, would fire this.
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
          summary: The cluster agent cannot read from Kubernetes or Slurm.
          description: Owners, prices and waiting requests are going stale. Its /readyz gives the reason.
      - alert: GpuwardenPricesStale
        expr: gpuwarden_karpenter_prices_up == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Karpenter's prices cannot be read, so the last known prices are being used.
          description: Check prices.karpenter_url or prices.prometheus_url.
