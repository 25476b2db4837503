# The image that "make image" builds, where you pushed it: NAME:TAG or NAME@DIGEST. Required.
image: ""
imagePullPolicy: IfNotPresent
# Secrets in berth's namespace, each as {name: NAME}.
imagePullSecrets: []

# The kubelet's --root-dir. k0s and MicroK8s have their own.
kubeletDir: /var/lib/kubelet
# Upstream's kubelet keeps this one here, whatever its --root-dir.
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
#     parameters: {}
#     default: false
storageClasses: []

# How many containers of a node may have berth.io/fuse at once. 0 offers it to none.
fuse: 5000

# Devices by path or USB id, in generic-device-plugin's format, offered as DOMAIN/NAME:
#   - name: kvm
#     groups:
#       - count: 100
#         paths: [{path: /dev/kvm}]
devices: []
deviceDomain: squat.ai

monitoring:
  # A PodMonitor for the agents, and a PrometheusRule. Both need the Prometheus Operator's CRDs.
  podMonitor: false
  alerts: false
  # The labels by which your Prometheus selects those two.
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
  maxUnavailable: 1
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  priorityClassName: system-node-critical
  nodeSelector: {}
  tolerations: [{operator: Exists}]
  podAnnotations: {}

controller:
  # One leads, and the others stand by.
  replicas: 2
  # Calls a second to the API server, for each sidecar.
  qps: 50
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  sidecarResources:
    requests: {cpu: 10m, memory: 32Mi}
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

# berth-scheduler, for the pods that set "schedulerName: berth-scheduler".
scheduler:
  enabled: true
  # Spread prefers the emptiest node that has room, and Pack the fullest.
  strategy: Spread
  # Calls a second to the API server. Each pod with one claim takes about three.
  qps: 50
  replicas: 2
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}

dra:
  # Lets the agents and the controller read any ConfigMap that DeviceParameters name.
  configMaps: true
