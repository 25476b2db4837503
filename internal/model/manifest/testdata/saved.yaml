apiVersion: v1
items:
- apiVersion: v1
  kind: Pod
  metadata:
    creationTimestamp: "2026-03-01T10:00:00Z"
    generateName: web-5d9c-
    generation: 1
    managedFields:
    - apiVersion: v1
      fieldsType: FieldsV1
      fieldsV1:
        f:metadata:
          f:generateName: {}
      manager: kube-controller-manager
      operation: Update
    name: web-5d9c-x7k2p
    namespace: shop
    ownerReferences:
    - {apiVersion: apps/v1, controller: true, kind: ReplicaSet, name: web-5d9c, uid: 7a1f}
    resourceVersion: "4711"
    uid: 0b9e6f0c-1d0a-4d55-8f3e-2a6c1c7f9d10
  spec:
    containers:
    - image: nginx:1.27
      name: web
      resources: {}
      volumeMounts:
      - {mountPath: /var/run/secrets/kubernetes.io/serviceaccount, name: kube-api-access-9zq4m, readOnly: true}
    nodeName: worker-3
    preemptionPolicy: PreemptLowerPriority
    priority: 0
    serviceAccount: default
    serviceAccountName: default
    tolerations:
    - {effect: NoExecute, key: node.kubernetes.io/not-ready, operator: Exists, tolerationSeconds: 300}
    volumes:
    - name: kube-api-access-9zq4m
      projected:
        defaultMode: 420
        sources:
        - serviceAccountToken: {expirationSeconds: 3607, path: token}
        - configMap: {name: kube-root-ca.crt}
  status:
    phase: Running
    fieldOfANewerServer: true
- apiVersion: v1
  kind: PersistentVolumeClaim
  metadata:
    annotations:
      kubectl.kubernetes.io/last-applied-configuration: '{"kind":"PersistentVolumeClaim"}'
      pv.kubernetes.io/bound-by-controller: "yes"
    finalizers: [kubernetes.io/pvc-protection]
    name: data
    namespace: shop
    uid: 5c2d
  spec:
    accessModes: [ReadWriteOnce]
    resources: {requests: {storage: 1Gi}}
    volumeName: pvc-5c2d
  status:
    phase: Bound
kind: List
metadata:
  resourceVersion: ""
