{{- if .Values.monitoring.enabled }}
{{- $who := list . "metrics" }}
{{- $metadata := merge (include "gpuwarden.metadata" $who | fromYaml) (dict "labels" .Values.monitoring.labels) -}}
apiVersion: v1
kind: Service
metadata: {{- include "gpuwarden.metadata" $who | nindent 2 }}
spec:
  clusterIP: None
  # Scrape pods that are not ready too, because their metrics show what is wrong.
  publishNotReadyAddresses: true
  selector:
    {{- omit (include "gpuwarden.selector" $who | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 4 }}
  ports:
    - {name: http, port: 9470, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpuwarden.selector" $who | nindent 6 }}
  endpoints:
    - port: http
      interval: 30s
      # Otherwise a workload's `namespace` label would be replaced by gpuwarden's own.
      honorLabels: true
      relabelings:
        # The alert rules select the components by these job names.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          replacement: gpuwarden-$1
          targetLabel: job
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
