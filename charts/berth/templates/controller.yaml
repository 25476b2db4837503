apiVersion: apps/v1
kind: Deployment
{{ include "berth.workload" (list . "controller") }}
      {{- include "berth.unprivilegedPod" "controller" | nindent 6 }}
      volumes:
        - {name: socket, emptyDir: {medium: Memory, sizeLimit: 1Mi} }
      containers:
        - name: controller
          {{- include "berth.controllerContainer" . | nindent 10 }}
          command: [berth, controller]
          args:
            - --csi-address=/run/csi/socket
            - --namespace={{ .Release.Namespace }}
            - --capacity={{ .Values.capacityTracking }}
            - --listen=:9812
            {{- if .Values.drainWebhook }}
            - --drain-webhook=:9814
            {{- end }}
            {{- range .Values.controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: health, containerPort: 9812}
          {{- if .Values.drainWebhook }}
            - {name: drain-webhook, containerPort: 9814}
          # An eviction that reaches no webhook goes through, so a replica serves for as long as its Service may name it.
          readinessProbe:
            httpGet: {path: /readyz, port: drain-webhook, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: {sleep: {seconds: 5} }
          {{- end }}
          # No probe asks whether it leads: a standby is as it should be.
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.controller.resources }}
        {{- include "berth.sidecar" (list . "provisioner" 9809) | nindent 8 }}
            - --extra-create-metadata
            - --strict-topology
            - --immediate-topology=false
            - --default-fstype=ext4
        {{- include "berth.sidecar" (list . "resizer" 9810) | nindent 8 }}
            - --handle-volume-inuse-error=false
        {{- if include "berth.snapshots" . }}
        {{- include "berth.sidecar" (list . "snapshotter" 9811) | nindent 8 }}
            - --extra-create-metadata
        {{- end }}
        {{- if .Values.snapshots.install }}
        - name: snapshot-controller
          {{- include "berth.controllerContainer" . | nindent 10 }}
          resources: {{ toJson .Values.controller.sidecarResources }}
          command: [snapshot-controller]
          args:
            - --leader-election
            - --leader-election-namespace={{ .Release.Namespace }}
        {{- end }}

{{- define "berth.controllerContainer" -}}
{{ include "berth.container" . }}
{{ include "berth.unprivilegedContainer" . }}
volumeMounts:
  - {name: socket, mountPath: /run/csi}
{{- end }}

{{- /*
One of upstream's sidecars, down to its common arguments. It waits until the controller
beside it leads, so it holds no election. Takes (list $ NAME PORT).
*/}}
{{- define "berth.sidecar" -}}
{{- $ := index . 0 -}}
- name: {{ index . 1 }}
  {{- include "berth.controllerContainer" $ | nindent 2 }}
  resources: {{ toJson $.Values.controller.sidecarResources }}
  ports:
    - {name: {{ index . 1 }}, containerPort: {{ index . 2 }} }
  command: [csi-{{ index . 1 }}]
  args:
    - --csi-address=/run/csi/socket
    - --http-endpoint=:{{ index . 2 }}
    - --timeout=5m
    - --retry-interval-max=30s
    - --kube-api-qps={{ int $.Values.controller.qps }}
    - --kube-api-burst={{ mul 2 $.Values.controller.qps }}
{{- end }}
