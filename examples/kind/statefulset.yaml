# Two pods that each count their starts on a volume. berth's image lends its shell.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: counter
spec:
  replicas: 2
  selector:
    matchLabels: {app: counter}
  template:
    metadata:
      labels: {app: counter}
    spec:
      schedulerName: berth-scheduler
      containers:
        - name: counter
          image: localhost/berth:dev
          imagePullPolicy: Never
          command: [sh, -ec]
          args:
            - |
              date >> /data/starts
              echo "start $(wc -l < /data/starts)"
              trap exit TERM
              sleep infinity & wait
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        storageClassName: berth
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 256Mi}
