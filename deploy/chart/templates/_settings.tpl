{{/* Not empty if a Prometheus takes the place of the node agents. Without Kafka, one pod does it all. */}}
{{- define "gpuwarden.follows" -}}
{{ dig "prometheus" "url" "" .Values.settings }}
{{- end -}}

{{/*
Fills `.out` from the values of `.root`: `files`, the settings files by name, and `secrets`, the
keys of Secrets that each table names. Agents read only their part of the settings, so that a new
threshold or receiver does not restart a pod on every node.
*/}}
{{- define "gpuwarden.resolve" -}}
{{- $values := .root.Values -}}
{{- $settings := deepCopy $values.settings -}}
{{- $_ := required "Set settings.kafka.bootstrap to your brokers, as HOST:PORT, or settings.prometheus.url to the Prometheus that scrapes dcgm-exporter." (or $settings.kafka.bootstrap (include "gpuwarden.follows" .root)) -}}
{{- if not $settings.kafka.bootstrap }}{{ $_ = unset $settings "kafka" }}{{ end -}}
{{- $_ = set $settings "state_dir" "/var/lib/gpuwarden" -}}
{{- /* exporter_url differs by node, so the agents get it through their environment. */ -}}
{{- $_ = unset ($settings.sources | default dict) "exporter_url" -}}
{{- $secrets := dict -}}
{{- range $name, $table := $settings -}}
{{- $_ = set $secrets $name dict -}}
{{- include "gpuwarden.rewrite" (dict "node" $table "found" (get $secrets $name)) -}}
{{- end -}}
{{- $ofAgents := pick $settings "cluster" "log_level" "kafka" "agent" "sources" -}}
{{- if $values.priceFile -}}
{{- $file := dict "file" "/etc/gpuwarden/prices.toml" -}}
{{- $_ = set $settings "prices" (merge ($settings.prices | default dict) $file) -}}
{{- $_ = set $ofAgents "prices" $file -}}
{{- end -}}
{{- $_ = set .out "files" (dict "gpuwarden.toml" (toToml $settings) "agent.toml" (toToml $ofAgents)) -}}
{{- $_ = set .out "secrets" $secrets -}}
{{- end -}}

{{/*
Rewrites `.node` in place. Helm reads 12 as 12.0, which an integer setting would refuse, so whole
numbers are turned back into integers. Each {secret, key} is replaced by the path of the mounted
file, and is added to `.found`.
*/}}
{{- define "gpuwarden.rewrite" -}}
{{- $node := .node -}}
{{- $found := .found -}}
{{- if kindIs "slice" $node -}}
  {{- range $node -}}
    {{- include "gpuwarden.rewrite" (dict "node" . "found" $found) -}}
  {{- end -}}
{{- else if kindIs "map" $node -}}
  {{- range $key, $value := $node -}}
    {{- if kindIs "float64" $value -}}
      {{- if eq $value (float64 (int64 $value)) -}}
        {{- $_ := set $node $key (int64 $value) -}}
      {{- end -}}
    {{- else if and (kindIs "map" $value) (ne $key "labels") (kindIs "string" $value.secret) -}}
      {{- $path := printf "%s/%s" $value.secret $value.key -}}
      {{- $file := printf "/var/run/secrets/gpuwarden/%s" $path -}}
      {{- $_ := set $found $path $value -}}
      {{- $_ = set $node $key (hasSuffix "_file" $key | ternary $file (dict "file" $file)) -}}
    {{- else -}}
      {{- include "gpuwarden.rewrite" (dict "node" $value "found" $found) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
