apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.berth.io
spec:
  attachRequired: false
  fsGroupPolicy: File
  storageCapacity: {{ .Values.capacityTracking }}
  volumeLifecycleModes: [Persistent]
