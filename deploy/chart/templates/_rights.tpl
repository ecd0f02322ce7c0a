{{/* The owners that the reclaimer can stop, as RESOURCE.GROUP. */}}
{{- define "gpuwarden.stoppable" -}}
deployments.apps statefulsets.apps replicasets.apps jobs.batch cronjobs.batch
jobsets.jobset.x-k8s.io leaderworkersets.leaderworkerset.x-k8s.io
notebooks.kubeflow.org pytorchjobs.kubeflow.org trainjobs.trainer.kubeflow.org
rayclusters.ray.io rayjobs.ray.io
inferenceservices.serving.kserve.io
{{- range dig "reclaim" "owners" list .Values.settings }} {{ .plural }}.{{ dir .api_version }}{{ end }}
{{- end -}}

{{/* Owners that are only read. Knative's sit between an InferenceService and its pods. */}}
{{- define "gpuwarden.readable" -}}
daemonsets.apps jobs.batch.volcano.sh rayservices.ray.io
revisions.serving.knative.dev configurations.serving.knative.dev services.serving.knative.dev
{{- range .Values.ownerResources }} {{ . }}{{ end }}
{{- end -}}

{{/* Takes (list "RESOURCE.GROUP ..." "VERB, ..."), and gives one rule for each resource. */}}
{{- define "gpuwarden.rules" -}}
{{- $verbs := last . -}}
{{- range regexSplit "\\s+" (first .) -1 | uniq }}
{{- $parts := splitn "." 2 . }}
- {apiGroups: [{{ $parts._1 | default "" | quote }}], resources: [{{ quote $parts._0 }}], verbs: [{{ $verbs }}]}
{{- end }}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "gpuwarden.subjects" -}}
- kind: ServiceAccount
  name: {{ include "gpuwarden.name" (first .) }}-{{ last . }}
  namespace: {{ (first .).Release.Namespace | quote }}
{{- end -}}

{{/* Takes (list $ COMPONENT). The account, and its binding to the ClusterRole of that name. */}}
{{- define "gpuwarden.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuwarden.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "gpuwarden.globalMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "gpuwarden.globalName" . }}
subjects: {{- include "gpuwarden.subjects" . | nindent 2 }}
{{- end -}}
