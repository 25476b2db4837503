# Reads a state fixture's snapshot.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: restored}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 16Mi}}
  dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: nightly}
---
apiVersion: v1
kind: Pod
metadata: {name: restore}
spec:
  restartPolicy: Never
  volumes: [{name: data, persistentVolumeClaim: {claimName: restored}}]
  containers:
    - name: main
      image: localhost/berth-example:1
      command: [sh, -ec, "test ! -e /data/later; cat /data/note"]
      volumeMounts: [{name: data, mountPath: /data}]
