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
  {{- $onDrain := get (.parameters | default dict) "onDrain" }}
  {{- if and .onDrain $onDrain }}
  {{- fail (print "storageClasses: " .name " has onDrain both beside parameters and in them") }}
  {{- end }}
  {{- if and (eq (.onDrain | default $onDrain) "Move") (not $.Values.drainWebhook) }}
  {{- fail (print "storageClasses: " .name " has onDrain: Move, which needs drainWebhook: true") }}
  {{- end }}
  {{- with .onDrain }}
  onDrain: {{ quote . }}
  {{- end }}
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
