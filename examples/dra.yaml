# A pod that chooses its disks with CEL. Make three loop disks first:
#
#   mkdir -p /tmp/berth-example && cd /tmp/berth-example
#   for d in a:32M b:32M c:128M; do
#     truncate -s ${d#*:} ${d%:*}.img; ln -s "$(losetup --find --show ${d%:*}.img)" disk-${d%:*}
#   done
#
# While it runs, "berth who" shows the claim. Remove the links before you detach the disks.
apiVersion: berth.io/v1alpha1
kind: Pool
metadata:
  name: raw
spec:
  disks:
    paths: ["/tmp/berth-example/disk-*"]
  whole:
    via: [CSI, DevicePlugin, DRA]
    afterUse: Wipe
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: scratch
spec:
  devices:
    requests:
      - name: large
        exactly:
          deviceClassName: disk.berth.io
          selectors:
            - cel:
                expression: device.capacity["dra.berth.io"].size.compareTo(quantity("100Mi")) >= 0
      - name: pair
        exactly:
          deviceClassName: disk.berth.io
          count: 2
    constraints:
      - requests: [pair]
        matchAttribute: dra.berth.io/numaNode
    config:
      - requests: [large]
        opaque:
          driver: dra.berth.io
          parameters:
            apiVersion: berth.io/v1alpha1
            kind: DeviceParameters
            fsType: ext4
            mountPath: /scratch
---
apiVersion: v1
kind: Pod
metadata:
  name: chooser
spec:
  restartPolicy: Never
  resourceClaims:
    - name: disks
      resourceClaimName: scratch
  containers:
    - name: main
      image: localhost/berth-example:1
      imagePullPolicy: Never
      command: [sh, -ec]
      args:
        - |
          # These disks are wiped when the pod ends. Keep lasting data in a PersistentVolumeClaim.
          for disk in $(echo "$BERTH_DISKS_PAIR" | tr , ' '); do
            echo raw | dd of="$disk" conv=fsync status=none
            echo "$disk has $(blockdev --getsize64 "$disk") bytes"
          done
          echo formatted > /scratch/note
          echo "/scratch/note says $(cat /scratch/note)"
          trap exit TERM
          sleep 20 & wait
      resources:
        claims:
          - name: disks
