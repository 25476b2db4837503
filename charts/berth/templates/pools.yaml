{{- /*
Helm looks up every kind before it creates anything, so a first install cannot
hold both a CRD and its objects. There a Pool is a hook, marked as the release's
so that the next upgrade adopts it. That revision's manifest then has no Pools, so
a rollback to it would delete them, were they not kept. Its hook puts their specs back.
*/}}
{{- range .Values.pools }}
---
apiVersion: berth.io/v1alpha1
kind: Pool
metadata:
  name: {{ required "each of pools needs a name" .name | quote }}
  labels:
    app.kubernetes.io/managed-by: {{ $.Release.Service | quote }}
  annotations:
    helm.sh/resource-policy: keep
    meta.helm.sh/release-name: {{ $.Release.Name | quote }}
    meta.helm.sh/release-namespace: {{ $.Release.Namespace | quote }}
    {{- if not ($.Capabilities.APIVersions.Has "berth.io/v1alpha1/Pool") }}
    helm.sh/hook: post-install,post-upgrade,post-rollback
    {{- end }}
spec: {{ required "each of pools needs a spec" .spec | toJson }}
{{- end }}
