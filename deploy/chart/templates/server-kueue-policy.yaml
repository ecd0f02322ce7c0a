{{- $who := list . "server" }}
{{- if eq (dig "reclaim" "mode" "inform" .Values.settings) "enforce" -}}
{{- $name := printf "kueue.%s" (include "gpuwarden.globalName" $who) -}}
# RBAC cannot limit `patch` to one field, so it would also let the server change the queue and the
# priority of a Kueue Workload. This policy forbids that.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "gpuwarden.globalMetadata" $who | fromYaml | merge (dict "name" $name) | toYaml | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [workloads]}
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
    - message: gpuwarden may change nothing of a Workload but spec.active and its gpuwarden.io/ annotations.
      reason: Forbidden
      expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        variables.both.all(side, side.metadata.?annotations.orValue({}).all(key,
          key.startsWith('gpuwarden.io/') ||
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])) &&
        variables.both.all(side, side.spec.all(key,
          key == 'active' || variables.before.spec[?key] == variables.after.spec[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "gpuwarden.globalMetadata" $who | fromYaml | merge (dict "name" $name) | toYaml | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
