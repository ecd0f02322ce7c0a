{{- $name := printf "%s-server" (include "gpuwarden.name" .) }}
{{- $volume := .Values.server.volume }}
{{- $pod := dict "root" . "component" "server" "values" .Values.server "command" "serve" "port" 9470 }}
{{- $pod = merge $pod (dict "secretsOf" (list "kafka" "http" "alerts") "callsKubernetes" true) }}
{{- if not .Values.settings.kafka.bootstrap }}
{{- $_ := set $pod "command" "run" }}
{{- $_ = set $pod "secretsOf" (concat (without $pod.secretsOf "kafka") (list "prometheus" "prices")) }}
{{- end }}
{{- $_ := set $pod "mounts" (list (dict "name" "state" "mountPath" "/var/lib/gpuwarden")) }}
{{- $claim := dict "claimName" ($volume.existingClaim | default $name) }}
{{- $_ = set $pod "volumes" (list (dict "name" "state" "persistentVolumeClaim" $claim)) -}}
# Two servers would page twice. Unlike a Deployment, a StatefulSet never starts a new pod until the
# old one is gone, even after an eviction or when its node is unreachable.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "gpuwarden.metadata" (list . "server") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  # With OrderedReady, an upgrade would wait for ever on the unready pod that it is meant to fix.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "gpuwarden.selector" (list . "server") | nindent 6 }}
  template: {{- include "gpuwarden.pod" $pod | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "gpuwarden.metadata" (list . "server") | nindent 2 }}
spec:
  {{- with .Values.server.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  # While Kafka is down, people still need the dashboard, history and undo.
  publishNotReadyAddresses: true
  selector: {{- include "gpuwarden.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: http, port: 9470, targetPort: http}
{{- if not $volume.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "gpuwarden.metadata" (list . "server") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $volume.size }}
{{- end }}
