apiVersion: berth.io/v1alpha1
kind: Pool
metadata:
  name: fast
spec:
  file:
    directory: /srv/pool
    size: 20Gi
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: fast
provisioner: csi.berth.io
parameters:
  pool: fast
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  greeting: grüß dich
  start.sh: |
    echo one
    ---
    echo two
---
apiVersion: v1
kind: Secret
metadata:
  name: login
stringData:
  password: hunter2
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  selector:
    matchLabels:
      app: db
  template:
    metadata:
      labels:
        app: db
    spec:
      containers:
        - name: db
          image: postgres:17
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef:
                  name: login
                  key: password
          volumeMounts:
            - name: data
              mountPath: /data
            - name: settings
              mountPath: /etc/db
              readOnly: true
      volumes:
        - name: settings
          configMap:
            name: settings
            defaultMode: 0555
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        storageClassName: fast
        resources:
          requests:
            storage: 1Gi
