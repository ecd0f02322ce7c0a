{{- $who := list . "cluster-agent" -}}
{{- if .Values.settings.kafka.bootstrap -}}
{{ include "gpuwarden.account" $who }}
{{- else -}}
# With no Kafka, the server does the cluster agent's work.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "gpuwarden.globalMetadata" $who | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "gpuwarden.globalName" $who }}
subjects: {{- include "gpuwarden.subjects" (list . "server") | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpuwarden.globalMetadata" $who | nindent 2 }}
rules:
{{- $watched := "pods nodes namespaces poddisruptionbudgets.policy nodepools.karpenter.sh resourceslices.resource.k8s.io" }}
{{- include "gpuwarden.rules" (list $watched "list, watch") }}
{{- include "gpuwarden.rules" (list "resourceclaims.resource.k8s.io workloads.kueue.x-k8s.io" "list, watch") }}
{{- /* A LeaderWorkerSet's leader pod owns the StatefulSet of its workers. */}}
{{- include "gpuwarden.rules" (list "pods" "get") }}
{{- include "gpuwarden.rules" (list (include "gpuwarden.stoppable" .) "get") }}
{{- include "gpuwarden.rules" (list (include "gpuwarden.readable" .) "get") }}
