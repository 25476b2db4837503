apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {storageClassName: thin, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: writer}
spec:
  selector: {matchLabels: {app: writer}}
  template:
    metadata: {labels: {app: writer}}
    spec:
      terminationGracePeriodSeconds: 1
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: data}}
        - {name: witness, hostPath: {path: /state/witness, type: DirectoryOrCreate}}
      containers:
        - name: main
          image: localhost/berth-example:1
          command: [sh, -ec]
          args:
            - |
              echo run >> /data/runs
              echo "Run $(wc -l < /data/runs) is on $(basename $(readlink /sys/dev/block/$(grep ' /data ' /proc/self/mountinfo | cut -d ' ' -f 3)))."
              test -s /witness/ticks && test $(wc -l < /data/ticks) -ge $(wc -l < /witness/ticks) && echo "No tick is lost."
              while sleep 1; do echo tick >> /data/ticks; sync /data/ticks; echo tick | tee -a /witness/ticks; done
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: witness, mountPath: /witness}
