apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.berth.io
spec:
  attachRequired: false
  fsGroupPolicy: File
  # So that a node learns of a rebound volume before its new tenant writes to it.
  podInfoOnMount: true
  # Each volume is a filesystem of its own, so a mount option can label it.
  seLinuxMount: true
  storageCapacity: {{ .Values.capacityTracking }}
  volumeLifecycleModes: [Persistent]
---
# Its inline volumes share a FUSE mount among a pod's containers.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: fuse.berth.io
spec:
  attachRequired: false
  # A kubelet would otherwise walk through the mounts to change their owners.
  fsGroupPolicy: None
  volumeLifecycleModes: [Ephemeral]
