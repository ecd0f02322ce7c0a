{{/*
The pod template of every component. It takes:
  root, component, values   The chart, the component's name, and its part of the values.
  command, port, flags      What it runs.
  secretsOf                 The tables of the settings whose Secrets it gets.
  file                      Its settings file, unless that is gpuwarden.toml.
  callsKubernetes           Whether it has a ServiceAccount of its own, and a token.
  security                  Changes to the container's security context.
  env, mounts, volumes      Additions.
*/}}
{{- define "gpuwarden.pod" -}}
{{- $root := .root -}}
{{- $image := $root.Values.image -}}
{{- $name := include "gpuwarden.name" $root -}}
{{- $resolved := dict -}}
{{- include "gpuwarden.resolve" (dict "root" $root "out" $resolved) -}}
{{- $secrets := dict -}}
{{- range .secretsOf }}{{ $secrets = merge $secrets (get $resolved.secrets . | default dict) }}{{ end -}}
{{- $file := .file | default "gpuwarden.toml" -}}
{{- $security := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
{{- range $key, $value := .security }}{{ $_ := set $security $key $value }}{{ end -}}
{{- range $key, $value := .values.securityContext }}{{ $_ := set $security $key $value }}{{ end -}}
{{- /* Kubernetes refuses a privileged container that forbids escalation. */ -}}
{{- if $security.privileged }}{{ $_ := set $security "allowPrivilegeEscalation" true }}{{ end -}}
metadata:
  labels:
    {{- merge (include "gpuwarden.labels" (list $root .component) | fromYaml) (.values.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/settings" (get $resolved.files $file | sha256sum)) (.values.podAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- if .callsKubernetes }}
  serviceAccountName: {{ $name }}-{{ .component }}
  {{- end }}
  automountServiceAccountToken: {{ .callsKubernetes | default false }}
  enableServiceLinks: false
  terminationGracePeriodSeconds: 60
  securityContext:
    {{- with .values.podSecurityContext }}{{ toYaml . | nindent 4 }}{{ else }}
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
    {{- end }}
  {{- with $image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $key, $value := pick .values "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" }}
  {{- if $value }}
  {{- dict $key $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ .component }}
      {{- $repository := required "Set image.repository. No image is published: build deploy/Dockerfile and push it to your registry." $image.repository }}
      image: {{ printf "%s:%s" $repository ($image.tag | default $root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $image.pullPolicy }}
      args: [{{ .command }}, --listen, "{{ $root.Values.ipv6 | ternary "[::]" "0.0.0.0" }}:{{ .port }}"{{ range .flags }}, {{ quote . }}{{ end }}]
      {{- $config := dict "name" "GPUWARDEN_CONFIG" "value" (printf "/etc/gpuwarden/%s" $file) }}
      env: {{- concat (list $config) (.env | default list) (.values.env | default list) | toYaml | nindent 8 }}
      ports:
        - {name: http, containerPort: {{ .port }}}
      # Only the readiness probe depends on Kafka. If liveness did, a restart during an outage would
      # lose the buffered messages.
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 2
        failureThreshold: 150
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 20
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http}
        timeoutSeconds: 5
      terminationMessagePolicy: FallbackToLogsOnError
      resources: {{- toYaml .values.resources | nindent 8 }}
      securityContext: {{- toYaml $security | nindent 8 }}
      volumeMounts:
        - {name: settings, mountPath: /etc/gpuwarden, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        {{- if $secrets }}
        - {name: secrets, mountPath: /var/run/secrets/gpuwarden, readOnly: true}
        {{- end }}
        {{- with .mounts }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- with .values.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
  volumes:
    - name: settings
      configMap: {name: {{ $name }}-settings}
    - name: tmp
      emptyDir: {}
    {{- with $secrets }}
    - name: secrets
      projected:
        defaultMode: 288  # 0440
        sources:
          {{- range $path, $source := . }}
          - secret:
              name: {{ quote $source.secret }}
              items: [{key: {{ quote $source.key }}, path: {{ quote $path }}}]
          {{- end }}
    {{- end }}
    {{- with .volumes }}{{ toYaml . | nindent 4 }}{{ end }}
    {{- with .values.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end -}}
