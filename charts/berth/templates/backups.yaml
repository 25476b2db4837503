apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-backups
rules:
  - {apiGroups: [berth.io], resources: [backuppolicies], verbs: [list, watch]}
  - {apiGroups: [berth.io], resources: [backups], verbs: [list, watch, create, delete]}
  - {apiGroups: [berth.io], resources: [backuppolicies/status, backups/status], verbs: [update]}
  {{- if .Values.backups.hooks }}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-backups
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-backups}
subjects:
  - {kind: ServiceAccount, name: berth-controller, namespace: {{ .Release.Namespace | quote }} }
{{- with .Values.backups.secrets }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-backups
  namespace: {{ $.Release.Namespace | quote }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson . }}, verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-backups
  namespace: {{ $.Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-backups}
subjects:
  - {kind: ServiceAccount, name: berth-controller, namespace: {{ $.Release.Namespace | quote }} }
{{- end }}
---
# Whoever can view a namespace sees its Backups, and can name one in a claim.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-backups-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [berth.io], resources: [backups], verbs: [get, list, watch]}
---
# A policy's hooks run with the controller's rights, so its writer must have them too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-backup-hooks
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [berth.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [backuppolicies]}
  matchConditions:
    - name: hooks
      expression: size(object.spec.?hooks.orValue([])) > 0 && (oldObject == null || object.spec != oldObject.spec)
  variables:
    - name: namespaces
      expression: object.spec.?claims.?namespaces.orValue([])
  validations:
    - expression: >-
        authorizer.group("").resource("pods").subresource("exec")
          .namespace(size(variables.namespaces) == 1 ? variables.namespaces[0] : "").check("create").allowed()
      message: a BackupPolicy with hooks needs the right to exec in pods, in its one namespace or else in all
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: berth-backup-hooks
spec:
  policyName: berth-backup-hooks
  validationActions: [Deny]
