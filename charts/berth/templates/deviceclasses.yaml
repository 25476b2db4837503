{{- range $kind := list "disk" "device" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $kind }}.berth.io
spec:
  selectors:
    - cel:
        expression: device.driver == "dra.berth.io" && device.attributes["dra.berth.io"].kind == "{{ $kind }}"
{{- end }}
