# Every agent has the same service account. The token of a pod names its node,
# and this policy lets it write only that node's objects. The agent within
# "berth node" is known by the node's own name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [berth.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: ["*/*"]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [leases]}
  matchConditions:
    - name: agent
      expression: >-
        request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:berth-agent" ||
        request.resource.group == "berth.io" && "system:nodes" in request.userInfo.groups
  variables:
    - name: node
      expression: >-
        request.userInfo.username.startsWith("system:node:")
          ? request.userInfo.username.substring(size("system:node:"))
          : request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    # A write of the status can change neither the spec nor the annotations.
    - name: owner
      expression: >-
        object.metadata.?annotations[?"berth.io/heir"].orValue(
          request.kind.kind == "Volume" ? object.spec.node : object.metadata.name)
  validations:
    - expression: variables.node != ""
      message: a berth agent needs the token of a pod that is bound to a node
    - expression: >-
        request.kind.kind == "Lease"
          ? object.metadata.name == "agent." + variables.node
          : variables.owner == variables.node
      messageExpression: '"the berth agent of node " + variables.node + " may write only the objects of that node"'
      reason: Forbidden
    - expression: >-
        request.kind.kind != "NodeStorage" || request.operation != "CREATE" ||
        object.metadata.name == variables.node && !object.?spec.?wipes.hasValue()
      message: a berth agent may create only an empty NodeStorage with the name of its node
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: berth-agent
spec:
  policyName: berth-agent
  validationActions: [Deny]
