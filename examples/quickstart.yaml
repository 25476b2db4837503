# A pod that mounts a FUSE filesystem, and writes through it to a claim.
# Each run adds a line, and shows those of the runs before it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: quickstart
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 64Mi
---
apiVersion: v1
kind: Pod
metadata:
  name: quickstart
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: localhost/berth-example:1
      imagePullPolicy: Never
      command: [sh, -ec]
      args:
        - |
          bindfs /data /mnt
          grep ' /mnt ' /proc/mounts
          touch /mnt/runs
          echo "run $(( $(wc -l < /mnt/runs) + 1 )) at $(date)" >> /mnt/runs
          fusermount -u /mnt
          cat /data/runs
          df -h /data
      resources:
        limits:
          berth.io/fuse: 1
      # The limit is all that mounting needs.
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: quickstart
