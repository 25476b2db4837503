imagePullPolicy: Never
kubeletDir: /var/lib/k0s/kubelet
fuse: 4
devices: [{name: zero, groups: [{paths: [{path: /dev/zero, mountPath: /dev/nothing}]}]}]
pools:
  - {name: files, spec: {file: {directory: /state/files}}}
  - {name: raw, spec: {disks: {serial: raw}, whole: {via: [DevicePlugin], afterUse: Wipe}}}
  - {name: thin, spec: {disks: {serial: 'thin-*'}, lvm: {thin: {}}}}
storageClasses:
  - {name: thin, pool: thin}
  - {name: files, pool: files}
