{{- if and .Values.settings.kafka.bootstrap (include "gpuwarden.follows" .) -}}
{{- /* Like the cluster agent, it is one pod that needs no GPU node, so it shares those values. */ -}}
{{- $pod := dict "root" . "component" "agent" "values" .Values.clusterAgent "command" "agent" "port" 9471 }}
{{- $_ := set $pod "secretsOf" (list "kafka" "prometheus") }}
{{- $_ := set $pod "flags" (list "--prometheus" .Values.settings.prometheus.url) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpuwarden.metadata" (list . "agent") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "gpuwarden.selector" (list . "agent") | nindent 6 }}
  template: {{- include "gpuwarden.pod" $pod | nindent 4 }}
{{- end }}
