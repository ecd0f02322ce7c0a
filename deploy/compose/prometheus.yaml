global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# The alert rules select the components by these job names.
scrape_configs:
  - job_name: gpuwarden-server
    honor_labels: true
    static_configs: [{targets: ["server:9470"]}]
  - job_name: gpuwarden-worker
    static_configs: [{targets: ["worker:9472"]}]
  - job_name: gpuwarden-agent
    static_configs: [{targets: ["fleet:9471"]}]
