{{- if .Values.scheduler.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-scheduler
  namespace: {{ .Release.Namespace | quote }}
data:
  config.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    clientConnection:
      qps: {{ .Values.scheduler.qps | int }}
      burst: {{ mul 2 .Values.scheduler.qps }}
    leaderElection:
      resourceNamespace: {{ .Release.Namespace | quote }}
    profiles:
      - schedulerName: berth-scheduler
        pluginConfig:
          - name: Berth
            args: {strategy: {{ .Values.scheduler.strategy | quote }} }
{{- end }}
