apiVersion: 1
providers:
  - {name: gpuwarden, type: file, options: {path: /etc/grafana/dashboards}}
