# Publish CSIStorageCapacity, by which the stock scheduler avoids full nodes.
# Turn it off only if every pod with a berth claim uses berth-scheduler.
capacityTracking: true

# Pools, each a name and a spec:
#   - name: fast
#     spec:
#       disks: {type: NVMe}
#       whole: {}
pools: []

# StorageClasses. Only name and pool are required:
#   - name: fast
#     pool: fast
#     fsType: ext4
#     reclaimPolicy: Delete
#     volumeBindingMode: WaitForFirstConsumer
#     mountOptions: []
#     default: false
storageClasses: []

# berth-scheduler, for the pods that set "schedulerName: berth-scheduler".
scheduler:
  enabled: true
  # Spread prefers the emptiest node that has room, and Pack the fullest.
  strategy: Spread
  # Calls a second to the API server. Each pod with one claim takes about three.
  qps: 50
