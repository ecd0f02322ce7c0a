{{- define "gpuwarden.gpuNodes" -}}
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
      - matchExpressions: [{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}]
      - matchExpressions: [{key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}]
{{- end -}}

{{- define "gpuwarden.agent" -}}
{{- $values := deepCopy .Values.agent -}}
{{- if not (or $values.nodeSelector $values.affinity) -}}
{{- $_ := set $values "affinity" (include "gpuwarden.gpuNodes" . | fromYaml) -}}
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
  {{- if or $values.sysAdmin $values.kernelLog }}
  allowPrivilegeEscalation: true  # Kubernetes allows it anyway with either of these.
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

apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuwarden.metadata" (list . "agent") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpuwarden.selector" (list . "agent") | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    {{- include "gpuwarden.pod" (set (include "gpuwarden.agent" . | fromYaml) "root" .) | nindent 4 }}
