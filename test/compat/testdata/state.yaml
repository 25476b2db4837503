# What a state fixture is made from: one pod that uses every door.
apiVersion: berth.io/v1alpha1
kind: Pool
metadata: {name: raw}
spec:
  disks: {paths: ["/run/berth-state/disk-*"]}
  whole: {via: [CSI, DevicePlugin, DRA], afterUse: Wipe}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: raw}, provisioner: csi.berth.io, parameters: {pool: raw}}
---
{apiVersion: v1, kind: Secret, metadata: {name: secret}, stringData: {word: in a Secret}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {word: in a ConfigMap}}
---
{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {selector: {app: db}, ports: [{port: 5432}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: file}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: raw}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}, volumeMode: Block}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: scratch}
spec:
  devices:
    requests: [{name: disk, exactly: {deviceClassName: disk.berth.io}}]
    config:
      - opaque:
          driver: dra.berth.io
          parameters: {apiVersion: berth.io/v1alpha1, kind: DeviceParameters, mountPath: /scratch}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  selector: {matchLabels: {app: db}}
  volumeClaimTemplates:
    - metadata: {name: whole}
      spec: {storageClassName: raw, accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}
  template:
    metadata: {labels: {app: db}}
    spec:
      resourceClaims: [{name: scratch, resourceClaimName: scratch}]
      volumes:
        - {name: file, persistentVolumeClaim: {claimName: file}}
        - {name: raw, persistentVolumeClaim: {claimName: raw}}
        - {name: secret, secret: {secretName: secret}}
        - {name: settings, configMap: {name: settings}}
        - {name: empty, emptyDir: {}}
      containers:
        - name: main
          image: localhost/berth-example:1
          command: [sh, -c, "trap exit TERM; sleep 9999 & wait"]
          resources:
            limits: {berth.io/fuse: 1, disk.berth.io/raw: 1}
            claims: [{name: scratch}]
          volumeDevices: [{name: raw, devicePath: /dev/raw}]
          volumeMounts:
            - {name: file, mountPath: /file}
            - {name: whole, mountPath: /whole}
            - {name: secret, mountPath: /secret}
            - {name: settings, mountPath: /settings}
            - {name: empty, mountPath: /empty}
