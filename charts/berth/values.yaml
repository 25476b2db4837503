# The image that "make image" builds, where you pushed it: NAME:TAG or NAME@DIGEST. Required.
image: ""
# For every container.
imagePullPolicy: IfNotPresent
# Secrets in berth's namespace, each as {name: NAME}.
imagePullSecrets: []

# The kubelet's --root-dir. k0s and MicroK8s have their own.
kubeletDir: /var/lib/kubelet
# Where the kubelet meets device plugins. Upstream's does so here, whatever its --root-dir.
devicePluginDir: /var/lib/kubelet/device-plugins

# Publish CSIStorageCapacity, by which the stock scheduler avoids full nodes.
# Turn it off only if every pod with a berth claim uses berth-scheduler.
capacityTracking: true

snapshots:
  # Install the VolumeSnapshot CRDs and upstream's snapshot controller. A cluster has one of
  # each, so leave this off if yours has them: berth then finds them when the chart is installed.
  install: false
  # Serve snapshots even if the chart cannot see those CRDs, as under "helm template".
  assumeInstalled: false

# Pools, each a name and a spec. Helm never deletes one. The agent is given file pools' directories:
#   - name: fast
#     spec:
#       disks: {type: NVMe}
#       whole: {}
pools: []

# StorageClasses. Only name and pool are required. They wait for the first consumer, and none
# is the default unasked:
#   - name: fast
#     pool: fast
#     fsType: ext4
#     reclaimPolicy: Delete
#     volumeBindingMode: WaitForFirstConsumer
#     onDrain: Stay
#     mountOptions: []
#     parameters: {}
#     default: false
storageClasses: []

# Have kubectl drain move the volumes of classes with "onDrain: Move", through a webhook for evictions.
drainWebhook: false

# VolumeSnapshotClasses. Only name is required. A class with a pool keeps its snapshots there, which
# those of whole disks need. With snapshots.install, they are made by the first upgrade after that:
#   - name: berth
#     pool: files
#     deletionPolicy: Delete
#     default: false
snapshotClasses: []

backups:
  # The Secrets in berth's namespace that BackupPolicies name. The controller can read no others.
  secrets: [berth-backup]
  # Lets the controller run commands in any pod, which a BackupPolicy's hooks need.
  hooks: false

# How many containers of a node may have berth.io/fuse at once. 0 offers it to none.
fuse: 5000
# Mount FUSE filesystems for those containers, so that they need no privilege.
fuseHelper: true

# Devices by path or USB id, in generic-device-plugin's format, offered as DOMAIN/NAME.
# Agents follow edits of the list without a restart:
#   - name: kvm
#     groups:
#       - count: 100
#         paths: [{path: /dev/kvm}]
devices: []
# The DOMAIN of those devices' resources.
deviceDomain: squat.ai

monitoring:
  # PodMonitors for the agents and the controller. They need the Prometheus Operator's CRDs.
  podMonitor: false
  # A PrometheusRule with berth's alerts. It needs those CRDs too.
  alerts: false
  # The labels by which your Prometheus selects the PodMonitor and the rule.
  labels: {}
  # A ConfigMap that Grafana's dashboard sidecar loads.
  dashboard: false

agent:
  # The directory of the ledger on each node. Changing it leaves the ledger behind.
  root: /var/lib/berth
  # More directories of the node to show the agent: those of file pools that are not in
  # pools, and of devices outside /dev. It sees its root and all below it anyway.
  directories: []
  # Serves /metrics, /healthz and /readyz, at the pod's address.
  port: 9808
  # How many agents an upgrade replaces at once: a number or a percentage.
  maxUnavailable: 1
  # More flags for the program.
  extraArgs: []
  # Its container's requests and limits.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  # As in a pod.
  priorityClassName: system-node-critical
  # As in a pod. It runs only on Linux nodes in any case.
  nodeSelector: {}
  # As in a pod.
  tolerations: [{operator: Exists}]
  # Annotations for its pods.
  podAnnotations: {}

controller:
  # One leads, and the others stand by.
  replicas: 2
  # Calls a second to the API server, for each sidecar.
  qps: 50
  # More flags for the program.
  extraArgs: []
  # Its container's requests and limits.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  # Those of each sidecar.
  sidecarResources:
    requests: {cpu: 10m, memory: 32Mi}
  # As in a pod.
  priorityClassName: system-cluster-critical
  # As in a pod. It runs only on Linux nodes in any case.
  nodeSelector: {}
  # As in a pod.
  tolerations: []
  # Annotations for its pods.
  podAnnotations: {}

scheduler:
  # Run berth-scheduler, for the pods that set "schedulerName: berth-scheduler".
  enabled: true
  # Spread prefers the emptiest node that has space, and Pack the fullest.
  strategy: Spread
  # Calls a second to the API server. Each pod with one claim takes about three.
  qps: 50
  # One leads, and the others stand by.
  replicas: 2
  # More flags for the program.
  extraArgs: []
  # Its container's requests and limits.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  # As in a pod.
  priorityClassName: system-cluster-critical
  # As in a pod. It runs only on Linux nodes in any case.
  nodeSelector: {}
  # As in a pod.
  tolerations: []
  # Annotations for its pods.
  podAnnotations: {}

dra:
  # Lets the agents and the controller read any ConfigMap that DeviceParameters name.
  configMaps: false
