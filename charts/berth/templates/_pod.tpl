{{/* The labels of a component's workload and pods. Takes (list $ COMPONENT). */}}
{{- define "berth.labels" -}}
{{ include "berth.selector" (index . 1) }}
app.kubernetes.io/instance: {{ (index . 0).Release.Name | quote }}
app.kubernetes.io/version: {{ (index . 0).Chart.AppVersion | quote }}
{{- end }}

{{/* The labels that never change. Takes the component. */}}
{{- define "berth.selector" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* A workload, down to what the specs of all pods share. Takes (list $ COMPONENT). */}}
{{- define "berth.workload" -}}
{{- $ := index . 0 }}
{{- $component := index . 1 }}
{{- $own := get $.Values $component -}}
metadata:
  name: berth-{{ $component }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "berth.labels" . | nindent 4 }}
spec:
  {{- if eq $component "agent" }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson $own.maxUnavailable }} }
  {{- else }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "berth.selector" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "berth.labels" . | nindent 8 }}
      {{- $annotations := deepCopy $own.podAnnotations }}
      {{- if eq $component "scheduler" }}
      {{- $_ := set $annotations "berth.io/config-sum" (include (print $.Template.BasePath "/scheduler-config.yaml") $ | sha256sum) }}
      {{- end }}
      annotations: {{ toJson $annotations }}
    spec:
      serviceAccountName: berth-{{ $component }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      priorityClassName: {{ $own.priorityClassName | quote }}
      nodeSelector: {{ merge (deepCopy $own.nodeSelector) (dict "kubernetes.io/os" "linux") | toJson }}
      tolerations: {{ toJson $own.tolerations }}
{{- end }}

{{/* For the pods that need nothing of their node. Takes the component. */}}
{{- define "berth.unprivilegedPod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "berth.selector" . | nindent 8 }}
{{- end }}

{{- define "berth.unprivilegedContainer" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* What all containers share. Takes $. */}}
{{- define "berth.container" -}}
image: {{ required "image is not set: build one with 'make image', push it, and pass --set image=REGISTRY/berth:TAG" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
