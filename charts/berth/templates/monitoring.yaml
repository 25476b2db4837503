{{- with .Values.monitoring }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: berth-agent
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson .labels }}
spec:
  selector:
    matchLabels: {{- include "berth.selector" "agent" | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # In berth's series, namespace, pod and container are the tenant's, or else absent.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {action: labeldrop, regex: namespace|pod|container}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: berth-controller
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson .labels }}
spec:
  selector:
    matchLabels: {{- include "berth.selector" "controller" | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      honorLabels: true
      relabelings:
        - {action: labeldrop, regex: namespace|pod|container}
{{- end }}
{{- if .alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: berth
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{ toJson .labels }}
spec: {{- $.Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-dashboard
  namespace: {{ $.Release.Namespace | quote }}
  labels: {grafana_dashboard: "1"}
data:
  berth.json: {{ $.Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
{{- end }}
