{{- $who := list . "server" }}
{{- $settings := .Values.settings }}
{{- $informs := dig "events" "enabled" true $settings }}
{{- $annotates := and $informs (dig "events" "annotate_pods" true $settings) }}
{{- $marks := dig "quarantine" "condition" false $settings }}
{{- $cordons := dig "quarantine" "cordon" false $settings }}
{{- $drains := dig "quarantine" "drain" false $settings }}
{{- $quarantines := or $marks $cordons }}
{{- $reclaims := eq (dig "reclaim" "mode" "inform" $settings) "enforce" -}}
{{ include "gpuwarden.account" $who }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpuwarden.globalMetadata" $who | nindent 2 }}
rules:
{{- if or $informs $reclaims }}
{{- include "gpuwarden.rules" (list "events.events.k8s.io" "create") }}
{{- end }}
{{- if $informs }}
{{- include "gpuwarden.rules" (list "pods nodes" "get") }}
{{- end }}
{{- if or $annotates $reclaims }}
{{- include "gpuwarden.rules" (list "pods" "patch") }}
{{- end }}
{{- if $quarantines }}
{{- include "gpuwarden.rules" (list "nodes" (ternary "get, patch" "get" $cordons)) }}
{{- end }}
{{- if $marks }}
{{- include "gpuwarden.rules" (list "nodes/status" "patch") }}
{{- end }}
{{- if $drains }}
{{- include "gpuwarden.rules" (list "pods" "get") }}
{{- include "gpuwarden.rules" (list "pods/eviction" "create") }}
{{- end }}
{{- if $reclaims }}
{{- include "gpuwarden.rules" (list "pods" "get, list") }}
{{- include "gpuwarden.rules" (list "pods/eviction" "create") }}
{{- include "gpuwarden.rules" (list "poddisruptionbudgets.policy" "list") }}
{{- include "gpuwarden.rules" (list (include "gpuwarden.stoppable" .) "get, patch") }}
{{- include "gpuwarden.rules" (list "workloads.kueue.x-k8s.io" "get, list, patch") }}
{{- include "gpuwarden.rules" (list (include "gpuwarden.readable" .) "get") }}
{{- end }}
{{- if or $reclaims $quarantines }}
{{- $leaseNamespace := dig "reclaim" "lease_namespace" "kube-system" $settings | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuwarden.globalMetadata" $who | nindent 2 }}
  namespace: {{ $leaseNamespace }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      {{- if $reclaims }}
      - gpuwarden-reclaim
      {{- end }}
      {{- if $quarantines }}
      - gpuwarden-quarantine
      {{- end }}
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpuwarden.globalMetadata" $who | nindent 2 }}
  namespace: {{ $leaseNamespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "gpuwarden.globalName" $who }}
subjects: {{- include "gpuwarden.subjects" $who | nindent 2 }}
{{- end }}
{{- if or $annotates $reclaims }}
---
# RBAC cannot limit `patch` to annotations, so it would also let the server change a pod's image and
# labels. This policy forbids that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuwarden.globalMetadata" $who | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: only-the-server
      expression: >-
        request.userInfo.username ==
        'system:serviceaccount:{{ .Release.Namespace }}:{{ include "gpuwarden.name" . }}-server'
  variables:
    - {name: after, expression: "object.metadata.?annotations.orValue({})"}
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - message: gpuwarden may change nothing of a pod but its gpuwarden.io/ annotations.
      reason: Forbidden
      expression: >-
        object.spec == oldObject.spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        [variables.before, variables.after].all(side, side.all(key,
          key.startsWith('gpuwarden.io/') || variables.before[?key] == variables.after[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "gpuwarden.globalMetadata" $who | nindent 2 }}
spec:
  policyName: {{ include "gpuwarden.globalName" $who }}
  validationActions: [Deny]
{{- end }}
