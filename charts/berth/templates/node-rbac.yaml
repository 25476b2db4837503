# For the agent within "berth node". The policy berth-agent narrows these writes to
# its own node, and the Node authorizer gives it the rest.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-node
rules:
  - {apiGroups: [berth.io], resources: [pools, volumes], verbs: [list, watch]}
  - {apiGroups: [berth.io], resources: [nodestorages], verbs: [get, list, watch, create]}
  - {apiGroups: [berth.io], resources: [nodestorages/status, volumes/status], verbs: [update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-node}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
