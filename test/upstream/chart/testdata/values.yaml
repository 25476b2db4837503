imagePullPolicy: Never
kubeletDir: /var/lib/k0s/kubelet
fuse: 4
devices: [{name: zero, groups: [{paths: [{path: /dev/zero, mountPath: /dev/nothing}]}]}]
pools:
  - {name: files, spec: {file: {directory: /state/files}}}
  - {name: raw, spec: {disks: {serial: raw}, whole: {via: [DevicePlugin], afterUse: Wipe}}}
storageClasses:
  - {name: files, pool: files}
