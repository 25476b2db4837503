{{- /*
Helm looks up every kind before it creates anything, so a first install cannot
hold both a CRD and its objects. Hooks are looked up when they run.
*/}}
{{- range .Values.pools }}
---
apiVersion: berth.io/v1alpha1
kind: Pool
metadata:
  name: {{ required "each of pools needs a name" .name | quote }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
spec: {{ required "each of pools needs a spec" .spec | toJson }}
{{- end }}
