# berth on kind, with a file pool. A kind node sees the disks of the machine that
# runs it, so give it no Pool that selects disks.
image: localhost/berth:dev
imagePullPolicy: Never
pools:
  - name: default
    spec:
      file: {directory: /var/lib/berth/pool, size: 2Gi}
storageClasses:
  - {name: berth, pool: default}
controller: {replicas: 1}
scheduler: {replicas: 1}
