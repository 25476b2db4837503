# PostgreSQL as a non-root user, on a claim that outlives its pod.
# "make bin/postgres.tar" builds the image from Debian's packages:
#
#   berth node --image-archive bin/postgres.tar &
#   berth apply --wait -f examples/postgres.yaml
#   berth exec -it db-0 -- psql postgres
apiVersion: v1
kind: Secret
metadata:
  name: db
stringData:
  password: change-me
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  serviceName: db
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 999, runAsGroup: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      initContainers:
        - name: initdb
          image: localhost/berth-postgres:1
          # The rename keeps an interrupted initdb from passing for a database.
          command: [sh, -ec]
          args:
            - |
              test -d "$PGDATA" && exit
              busybox rm -rf "$PGDATA.new"
              initdb --data-checksums --auth=scram-sha-256 --pwfile=/secret/password "$PGDATA.new"
              busybox mv "$PGDATA.new" "$PGDATA"
          env:
            - {name: PGDATA, value: /data/pg}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secret, mountPath: /secret}
      containers:
        - name: postgres
          image: localhost/berth-postgres:1
          command: [postgres, -c, unix_socket_directories=/tmp]
          env:
            - {name: PGDATA, value: /data/pg}
            - {name: PGHOST, value: /tmp}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: db, key: password}
          readinessProbe:
            exec:
              command: [pg_isready]
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: secret
          secret: {secretName: db}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 200Mi
