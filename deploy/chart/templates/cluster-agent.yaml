{{- if .Values.settings.kafka.bootstrap -}}
{{- $pod := dict "root" . "component" "cluster-agent" "values" .Values.clusterAgent "command" "cluster-agent" "port" 9473 }}
{{- $pod = merge $pod (dict "secretsOf" (list "kafka" "prices") "callsKubernetes" true) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuwarden.metadata" (list . "cluster-agent") | nindent 2 }}
spec:
  replicas: 1
  # Never run two at once: they would overwrite each other's reports about each node.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "gpuwarden.selector" (list . "cluster-agent") | nindent 6 }}
  template: {{- include "gpuwarden.pod" $pod | nindent 4 }}
{{- end }}
