# A pod that gets two whole disks by limit, and one by claim. Make three loop disks first:
#
#   mkdir -p /tmp/berth-example && cd /tmp/berth-example
#   for d in a b c; do truncate -s 64M $d.img; ln -s "$(losetup --find --show $d.img)" disk-$d; done
#
# While it runs, "berth who" names them. Remove the links before you detach the disks.
apiVersion: berth.io/v1alpha1
kind: Pool
metadata:
  name: raw
spec:
  disks:
    paths: ["/tmp/berth-example/disk-*"]
  whole:
    via: [CSI, DevicePlugin]
    afterUse: Wipe
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: raw
provisioner: csi.berth.io
volumeBindingMode: WaitForFirstConsumer
parameters:
  pool: raw
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lasting
spec:
  storageClassName: raw
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 32Mi
---
apiVersion: v1
kind: Pod
metadata:
  name: disks
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: localhost/berth-example:1
      imagePullPolicy: Never
      command: [sh, -ec]
      args:
        - |
          # Disks by limit are scratch space: they are wiped when this pod goes.
          for disk in $(echo "$BERTH_DISKS" | tr , ' '); do
            echo scratch | dd of="$disk" conv=fsync status=none
            echo "$disk has $(blockdev --getsize64 "$disk") bytes"
          done
          # The claim's disk outlives the pod.
          date >> /data/runs
          echo "the claim has seen $(wc -l < /data/runs) run(s)"
          trap exit TERM
          sleep 20 & wait
      resources:
        limits:
          disk.berth.io/raw: 2
      volumeMounts:
        - name: data
          mountPath: /data
  volumes:
    - name: data
      persistentVolumeClaim:
        claimName: lasting
