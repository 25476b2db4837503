# Placed by the stock scheduler.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: thin}
spec: {storageClassName: thin, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: tenant}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  volumes:
    - {name: thin, persistentVolumeClaim: {claimName: thin}}
  containers:
    - name: main
      image: localhost/berth-example:1
      command: [sh, -ec]
      args:
        - |
          echo data | dd of=/thin/file conv=fsync status=none
          echo "Written to $(cat /sys/dev/block/$(grep ' /thin ' /proc/self/mountinfo | cut -d ' ' -f 3)/dm/uuid)"
          while sleep 3; do
            echo "Read $(dd if=/thin/file iflag=direct bs=4096 status=none)."
            echo more | dd of=/thin/other conv=fsync status=none
          done
      volumeMounts:
        - {name: thin, mountPath: /thin}
