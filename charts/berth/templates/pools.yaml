{{- /*
Helm looks up every kind before it creates anything, so a first install cannot
hold both a CRD and its objects. There a Pool is a hook, marked as the release's
so that the next upgrade adopts it.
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
    meta.helm.sh/release-name: {{ $.Release.Name | quote }}
    meta.helm.sh/release-namespace: {{ $.Release.Namespace | quote }}
    {{- if not ($.Capabilities.APIVersions.Has "berth.io/v1alpha1/Pool") }}
    helm.sh/hook: post-install,post-upgrade
    {{- end }}
spec: {{ required "each of pools needs a spec" .spec | toJson }}
{{- end }}
