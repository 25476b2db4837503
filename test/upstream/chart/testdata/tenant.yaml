apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: files}
spec: {storageClassName: files, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: tenant}
spec:
  schedulerName: berth-scheduler
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  securityContext: {fsGroup: 2000}
  volumes:
    - {name: files, persistentVolumeClaim: {claimName: files}}
  containers:
    - name: main
      image: localhost/berth-example:1
      command: [sh, -ec]
      args:
        - |
          bindfs /files /mnt
          echo run >> /mnt/runs
          echo "$(wc -l < /files/runs) run(s), group $(stat -c %g /files), through $(grep ' /mnt ' /proc/mounts | cut -d ' ' -f 3)."
          umount /mnt
          echo "The disk has $(blockdev --getsize64 "$BERTH_DISKS") bytes, $(head -c 512 "$BERTH_DISKS" | tr -d '\0' | wc -c) used."
          echo secret | dd of="$BERTH_DISKS" conv=fsync status=none
          echo "The device gives $(head -c 3 /dev/nothing | wc -c) bytes."
          while sleep 5; do echo tick >> /files/ticks; sync /files/ticks; echo tick; done
      resources:
        limits: {berth.io/fuse: 1, disk.berth.io/raw: 1, squat.ai/zero: 1}
      securityContext:
        capabilities: {add: [SYS_ADMIN]}
        appArmorProfile: {type: Unconfined}
      volumeMounts:
        - {name: files, mountPath: /files}
