{{- $name := printf "%s-server" (include "gpuwarden.name" .) }}
{{- $volume := .Values.server.volume }}
{{- $pod := dict "root" . "component" "server" "values" .Values.server "command" "serve" "port" 9470 }}
{{- $pod = merge $pod (dict "secretsOf" (list "kafka" "http" "alerts") "callsKubernetes" true) }}
{{- if not .Values.settings.kafka.bootstrap }}
{{- $_ := set $pod "command" "run" }}
{{- $_ = set $pod "secretsOf" (concat (without $pod.secretsOf "kafka") (list "prometheus" "prices")) }}
{{- end }}
{{- $_ := set $pod "mounts" (list (dict "name" "state" "mountPath" "/var/lib/gpuwarden")) }}
{{- $two := eq (int .Values.server.replicas) 2 }}
{{- if $two }}
{{- if not .Values.settings.kafka.bootstrap }}
{{- fail "Two servers share their state through Kafka. Set settings.kafka.bootstrap, or server.replicas: 1." }}
{{- end }}
{{- if not (dig "http" "token" "" .Values.settings) }}
{{- fail "Two servers must accept the same token. Set settings.http.token to a Secret." }}
{{- end }}
{{- $selector := dict "matchLabels" (include "gpuwarden.selector" (list . "server") | fromYaml) }}
{{- $apart := dict "labelSelector" $selector "topologyKey" "kubernetes.io/hostname" }}
{{- $rule := dict "requiredDuringSchedulingIgnoredDuringExecution" (list $apart) }}
{{- $values := deepCopy .Values.server }}
{{- $_ := set $values "affinity" (merge ($values.affinity | default dict) (dict "podAntiAffinity" $rule)) }}
{{- $_ = set $pod "values" $values }}
{{- end }}
apiVersion: v1
kind: Service
metadata: {{- include "gpuwarden.metadata" (list . "server") | nindent 2 }}
spec:
  {{- with .Values.server.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  # While Kafka is down, people still need the dashboard, history and undo. With two servers, that
  # would also send half of the requests to one whose node has died.
  publishNotReadyAddresses: {{ not $two }}
  selector: {{- include "gpuwarden.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: http, port: 9470, targetPort: http}
{{- /* Each server is a StatefulSet of its own, because one that exists cannot gain volumeClaimTemplates. */}}
{{- range $each := $two | ternary (list "server" "second") (list "server") }}
{{- $own := dict "name" (printf "%s-%s" (include "gpuwarden.name" $) $each) }}
{{- $metadata := merge $own (include "gpuwarden.metadata" (list $ "server") | fromYaml) }}
{{- $existing := eq $each "server" | ternary $volume.existingClaim "" }}
{{- $claim := dict "claimName" ($existing | default $metadata.name) }}
{{- $_ := set $pod "volumes" (list (dict "name" "state" "persistentVolumeClaim" $claim)) }}
---
# Unlike a Deployment, a StatefulSet never starts a new pod on a volume until the old one is gone.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  # With OrderedReady, an upgrade would wait for ever on the unready pod that it is meant to fix.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "gpuwarden.selector" (list $ "server") | nindent 6 }}
  template: {{- include "gpuwarden.pod" $pod | nindent 4 }}
{{- if not $existing }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- toYaml $metadata | nindent 2 }}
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
{{- end }}
