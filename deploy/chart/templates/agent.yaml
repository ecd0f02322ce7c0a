{{- define "gpuwarden.gpuNodes" -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
      # Node Feature Discovery's label has the PCI class too, unless it is told to leave that out.
      {{- range list "10de" "0300_10de" "0302_10de" }}
      - matchExpressions: [{key: feature.node.kubernetes.io/pci-{{ . }}.present, operator: In, values: ["true"]}]
      {{- end }}
      - matchExpressions: [{key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}]
      - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
{{- end -}}

{{/*
An agent keeps the driver open, so it must leave a node while the GPU Operator upgrades the driver
or changes MIG. From 26.7 the operator pauses the label gpu.deploy.client, and waits for the pods
that have it in their nodeSelector. A nodeSelector would exclude every node without that label, so
those nodes have a DaemonSet of their own, which leaves when the operator pauses its own pods.
*/}}
{{- define "gpuwarden.withoutClientLabel" -}}
- {key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}
{{- range list "dcgm-exporter" "dcgm-exporter-dra" "device-plugin" }}
- {key: nvidia.com/gpu.deploy.{{ . }}, operator: NotIn, values: [paused-for-driver-upgrade, paused-for-mig-change]}
{{- end }}
{{- end -}}

{{- define "gpuwarden.agent" -}}
{{- $values := deepCopy .Values.agent -}}
{{- if not (or $values.nodeSelector $values.affinity) -}}
{{- $_ := set $values "affinity" (include "gpuwarden.gpuNodes" . | fromYaml) -}}
{{- end -}}
{{- if not $values.runtimeClassName -}}
{{- /* The GPU Operator's NRI plugin reads this. Everything else ignores it. */ -}}
{{- $devices := dict "nvidia.cdi.k8s.io/container.agent" "management.nvidia.com/gpu=all" -}}
{{- $_ := set $values "podAnnotations" (merge ($values.podAnnotations | default dict) $devices) -}}
{{- end -}}
{{- $socket := dig "agent" "kubelet_socket" "/var/lib/kubelet/pod-resources/kubelet.sock" .Values.settings -}}
{{- $exporter := printf "http://%s:9400/metrics" (.Values.ipv6 | ternary "[$(HOST_IP)]" "$(HOST_IP)") -}}
component: agent
command: agent
port: 9471
values: {{ toJson $values }}
secretsOf: [kafka]
file: agent.toml
security:
  # Only root may open the kubelet's socket.
  runAsNonRoot: false
  runAsUser: 0
  {{- if $values.sysAdmin }}
  allowPrivilegeEscalation: true  # Kubernetes allows it anyway with SYS_ADMIN.
  {{- end }}
  {{- if $values.kernelLog }}
  privileged: true
  {{- end }}
  {{- if $values.sysAdmin }}
  capabilities: {drop: [ALL], add: [SYS_ADMIN]}
  {{- end }}
env:
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
  - name: GPUWARDEN_SOURCES__EXPORTER_URL
    value: {{ dig "sources" "exporter_url" $exporter .Values.settings | toJson }}
  # The agent has no ServiceAccount token, so `gpuwarden doctor` should not try the API.
  - {name: KUBERNETES_SERVICE_HOST, value: ""}
  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
  - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
  {{- if $values.sysAdmin }}
  # The runtime refuses to start a container that asks for this without the capability.
  - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
  {{- end }}
# Mount the folder and not the socket, because the kubelet makes a new socket when it restarts.
mounts:
  - {name: pod-resources, mountPath: {{ dir $socket | toJson }}, readOnly: true}
  {{- if $values.kernelLog }}
  - {name: kernel-log, mountPath: /dev/kmsg, readOnly: true}
  {{- end }}
volumes:
  - {name: pod-resources, hostPath: {path: {{ dir $socket | toJson }}, type: Directory}}
  {{- if $values.kernelLog }}
  - {name: kernel-log, hostPath: {path: /dev/kmsg, type: CharDevice}}
  {{- end }}
{{- end -}}

{{- range $name := empty (include "gpuwarden.follows" .) | ternary (list "agent" "agent-operator") (list) }}
{{- $pod := include "gpuwarden.agent" $ | fromYaml }}
{{- $values := $pod.values }}
{{- $selector := include "gpuwarden.selector" (list $ "agent") | fromYaml }}
{{- if eq $name "agent-operator" }}
  {{- $_ := set $values "nodeSelector" (merge (dict "nvidia.com/gpu.deploy.client" "true") ($values.nodeSelector | default dict)) }}
  {{- $_ = set $selector "gpuwarden.io/operator-client" "true" }}
  {{- $_ = set $values "podLabels" (merge (dict) $selector ($values.podLabels | default dict)) }}
{{- else }}
  {{- $affinity := $values.affinity | default dict }}
  {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list (dict)) $affinity }}
  {{- range $terms }}
    {{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) (include "gpuwarden.withoutClientLabel" $ | fromYamlArray)) }}
  {{- end }}
  {{- $_ := set $values "affinity" (mergeOverwrite $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms)))) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuwarden.metadata" (list $ $name) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    {{- include "gpuwarden.pod" (set $pod "root" $) | nindent 4 }}
{{- end }}
