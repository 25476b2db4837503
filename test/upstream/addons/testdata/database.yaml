apiVersion: v1
kind: Service
metadata: {name: db}
spec:
  selector: {app: db}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector:
    matchLabels: {app: db}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {storageClassName: lvm, accessModes: [ReadWriteOnce], resources: {requests: {storage: 256Mi}}}
  template:
    metadata:
      labels: {app: db}
    spec:
      # An emulated boot can outlast the five minutes after which a pod is evicted.
      tolerations: [{operator: Exists, effect: NoExecute}]
      terminationGracePeriodSeconds: 300
      securityContext: {runAsNonRoot: true, runAsUser: 999, runAsGroup: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      initContainers:
        - name: initdb
          image: localhost/berth-postgres:1
          command: [sh, -ec]
          args:
            - |
              test -d /data/pg && exit
              initdb --auth=trust /data/pg
              echo 'host all all 10.244.0.0/16 trust' >>/data/pg/pg_hba.conf
          volumeMounts: [{name: data, mountPath: /data}]
      containers:
        - name: postgres
          image: localhost/berth-postgres:1
          command: [postgres, -D, /data/pg, -k, /tmp, -h, '*']
          readinessProbe:
            exec: {command: [pg_isready, -h, /tmp]}
            timeoutSeconds: 30
          volumeMounts: [{name: data, mountPath: /data}]
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  tolerations: [{operator: Exists, effect: NoExecute}]
  terminationGracePeriodSeconds: 1
  securityContext: {runAsNonRoot: true, runAsUser: 999}
  containers:
    - {name: client, image: 'localhost/berth-postgres:1', command: [busybox, sleep, '86400']}
