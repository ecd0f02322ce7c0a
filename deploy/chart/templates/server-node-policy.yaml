{{- $who := list . "server" }}
{{- $settings := .Values.settings }}
{{- if or (dig "quarantine" "condition" false $settings) (dig "quarantine" "cordon" false $settings) -}}
{{- $name := printf "nodes.%s" (include "gpuwarden.globalName" $who) -}}
# RBAC cannot limit `patch` to a few fields, so it would also let the server change a node's labels,
# taints and readiness. This policy forbids that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuwarden.globalMetadata" $who | fromYaml | merge (dict "name" $name) | toYaml | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: only-the-server
      expression: >-
        request.userInfo.username ==
        'system:serviceaccount:{{ .Release.Namespace }}:{{ include "gpuwarden.name" . }}-server'
  variables:
    - {name: after, expression: "dyn(object)"}
    - {name: before, expression: "dyn(oldObject)"}
    - {name: both, expression: "[variables.before, variables.after]"}
  validations:
    - message: gpuwarden may change no metadata of a node but its gpuwarden.io/quarantine annotation.
      reason: Forbidden
      expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        variables.both.all(side, side.metadata.?annotations.orValue({}).all(key,
          key == 'gpuwarden.io/quarantine' ||
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
    - message: gpuwarden may change nothing in a node's spec but unschedulable.
      reason: Forbidden
      expression: >-
        variables.both.all(side, side.spec.all(key,
          key == 'unschedulable' || variables.before.spec[?key] == variables.after.spec[?key]))
    - message: gpuwarden may change nothing in a node's status but its own condition.
      reason: Forbidden
      expression: >-
        variables.both.all(side, side.status.all(key,
          key == 'conditions' || variables.before.status[?key] == variables.after.status[?key])) &&
        object.status.?conditions.orValue([]).filter(each, each.type != 'GpuwardenGPUFault') ==
        oldObject.status.?conditions.orValue([]).filter(each, each.type != 'GpuwardenGPUFault')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "gpuwarden.globalMetadata" $who | fromYaml | merge (dict "name" $name) | toYaml | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
