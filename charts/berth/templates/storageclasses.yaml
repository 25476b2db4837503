{{- range .Values.storageClasses }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ required "each of storageClasses needs a name" .name | quote }}
  {{- if .default }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: csi.berth.io
parameters:
  pool: {{ required "each of storageClasses needs a pool" .pool | quote }}
  csi.storage.k8s.io/fstype: {{ .fsType | default "ext4" | quote }}
  {{- range $key, $value := .parameters }}
  {{- if has $key (list "pool" "csi.storage.k8s.io/fstype") }}
  {{- fail (print "storageClasses: set pool and fsType beside parameters, not " $key " in them") }}
  {{- end }}
  {{ quote $key }}: {{ quote $value }}
  {{- end }}
allowVolumeExpansion: true
reclaimPolicy: {{ .reclaimPolicy | default "Delete" | quote }}
volumeBindingMode: {{ .volumeBindingMode | default "WaitForFirstConsumer" | quote }}
{{- with .mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- end }}
