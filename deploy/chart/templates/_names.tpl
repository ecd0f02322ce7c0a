{{- define "gpuwarden.name" -}}
{{- $name := contains "gpuwarden" .Release.Name | ternary .Release.Name (printf "%s-gpuwarden" .Release.Name) -}}
{{- /* Leaves room for the component, and for the hash in a StatefulSet's revision label. */ -}}
{{- $name | trunc 45 | trimSuffix "-" -}}
{{- end -}}

{{/* The helpers below take (list $ COMPONENT). */}}

{{- define "gpuwarden.selector" -}}
app.kubernetes.io/name: gpuwarden
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "gpuwarden.labels" -}}
{{- $root := first . -}}
{{ include "gpuwarden.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{- define "gpuwarden.metadata" -}}
name: {{ include "gpuwarden.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "gpuwarden.labels" . | nindent 2 }}
{{- end -}}

{{/* For objects outside the release's namespace, where two releases must not collide. */}}
{{- define "gpuwarden.globalName" -}}
{{ include "gpuwarden.name" (first .) }}-{{ last . }}.{{ (first .).Release.Namespace }}
{{- end -}}

{{- define "gpuwarden.globalMetadata" -}}
name: {{ include "gpuwarden.globalName" . }}
labels: {{- include "gpuwarden.labels" . | nindent 2 }}
{{- end -}}
