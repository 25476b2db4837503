{{- if .Values.drainWebhook }}
{{- $controller := printf "system:serviceaccount:%s:berth-controller" .Release.Namespace }}
# Each replica of the controller adds its own certificate to caBundle, which the chart therefore leaves out.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: berth-drain
webhooks:
  - name: drain.berth.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 5
    sideEffects: NoneOnDryRun
    clientConfig:
      service: {name: berth-drain, namespace: {{ .Release.Namespace | quote }}, port: 9814, path: /evictions}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction], scope: Namespaced}
    matchConditions:
      - name: not-berth
        expression: request.userInfo.username != "{{ $controller }}"
---
apiVersion: v1
kind: Service
metadata:
  name: berth-drain
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector: {{- include "berth.selector" "controller" | nindent 4 }}
  ports:
    - {name: https, port: 9814, targetPort: drain-webhook}
{{- if gt (int .Values.controller.replicas) 1 }}
---
# Without it, a drain could evict every replica, and then all its other pods unchecked.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-controller
  namespace: {{ .Release.Namespace | quote }}
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "berth.selector" "controller" | nindent 6 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-drain
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations], resourceNames: [berth-drain], verbs: [list, watch, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-drain
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-drain}
subjects:
  - {kind: ServiceAccount, name: berth-controller, namespace: {{ .Release.Namespace | quote }} }
---
# Whoever may rewrite a webhook can have any object sent anywhere, Secrets too. This leaves the controller only caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-drain
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [validatingwebhookconfigurations]}
  matchConditions:
    - name: controller
      expression: request.userInfo.username == "{{ $controller }}"
  validations:
    - expression: >-
        has(object.webhooks) && size(object.webhooks) == 1 && size(oldObject.webhooks) == 1
        {{- range list "name" "rules" "clientConfig.?service" "clientConfig.?url" "failurePolicy" "timeoutSeconds" "sideEffects" "matchPolicy" "matchConditions" "namespaceSelector" "objectSelector" "admissionReviewVersions" }}
        && object.webhooks[0].?{{ . }} == oldObject.webhooks[0].?{{ . }}
        {{- end }}
      message: berth's controller may change only the caBundle of its webhook
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: berth-drain
spec:
  policyName: berth-drain
  validationActions: [Deny]
{{- end }}
