{{- /* Helm refuses a release with an object whose kind the cluster does not serve yet. */}}
{{- if or .Values.snapshots.assumeInstalled (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1") }}
{{- range .Values.snapshotClasses }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ required "each of snapshotClasses needs a name" .name | quote }}
  {{- if .default }}
  annotations:
    snapshot.storage.kubernetes.io/is-default-class: "true"
  {{- end }}
driver: csi.berth.io
deletionPolicy: {{ .deletionPolicy | default "Delete" | quote }}
{{- with .pool }}
parameters:
  pool: {{ quote . }}
{{- end }}
{{- if $.Capabilities.APIVersions.Has "groupsnapshot.storage.k8s.io/v1" }}
---
apiVersion: groupsnapshot.storage.k8s.io/v1
kind: VolumeGroupSnapshotClass
metadata:
  name: {{ quote .name }}
  {{- if .default }}
  annotations:
    groupsnapshot.storage.kubernetes.io/is-default-class: "true"
  {{- end }}
driver: csi.berth.io
deletionPolicy: {{ .deletionPolicy | default "Delete" | quote }}
{{- with .pool }}
parameters:
  pool: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
