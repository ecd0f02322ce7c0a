{{- if .Values.monitoring.enabled }}
{{- $who := list . "metrics" }}
{{- $metadata := merge (include "gpuwarden.metadata" $who | fromYaml) (dict "labels" .Values.monitoring.labels) -}}
apiVersion: v1
kind: Service
metadata: {{- include "gpuwarden.metadata" $who | nindent 2 }}
spec:
  clusterIP: None
  # A process that is not ready has the most to tell.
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
      # Or a workload's `namespace` would be replaced by gpuwarden's own.
      honorLabels: true
      relabelings:
        # The alert rules know the components by these jobs.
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
