{{- if .Values.settings.kafka.bootstrap -}}
{{- $pod := dict "root" . "component" "worker" "values" .Values.worker "command" "stream" "port" 9472 "secretsOf" (list "kafka") -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuwarden.metadata" (list . "worker") | nindent 2 }}
spec:
  replicas: {{ int .Values.worker.replicas }}
  selector:
    matchLabels: {{- include "gpuwarden.selector" (list . "worker") | nindent 6 }}
  template: {{- include "gpuwarden.pod" $pod | nindent 4 }}
{{- end }}
