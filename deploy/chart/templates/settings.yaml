{{- $resolved := dict }}
{{- include "gpuwarden.resolve" (dict "root" . "out" $resolved) -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpuwarden.metadata" (list . "settings") | nindent 2 }}
data:
  {{- range $name, $text := $resolved.files }}
  {{ $name }}: | {{- trim $text | nindent 4 }}
  {{- end }}
  {{- with .Values.priceFile }}
  prices.toml: {{ toJson . }}
  {{- end }}
