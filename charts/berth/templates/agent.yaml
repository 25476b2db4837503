{{- /* Chart.yaml's kubeVersion would also refuse a server built from source, which reports 0.0.0. */}}
{{- $minor := regexFind "^[0-9]+" .Capabilities.KubeVersion.Minor | int }}
{{- if and (gt $minor 0) (lt $minor 34) }}
{{- fail (print "berth needs Kubernetes 1.34 or later, not " .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- $root := clean .Values.agent.root }}
{{- $kubelet := clean .Values.kubeletDir }}
{{- $plugins := clean .Values.devicePluginDir }}
{{- if or (hasPrefix (print $root "/") (print $kubelet "/")) (hasPrefix (print $kubelet "/") (print $root "/")) }}
{{- fail "agent.root and kubeletDir must not lie one within the other" }}
{{- end }}

{{- /* The host's other directories, each once, and none that a mount holds already. */}}
{{- $wanted := append .Values.agent.directories $plugins }}
{{- range .Values.pools }}
{{- with dig "spec" "file" "directory" "" . }}{{ $wanted = append $wanted . }}{{ end }}
{{- end }}
{{- $directories := list }}
{{- range sortAlpha $wanted }}
{{- $directory := clean . }}
{{- $held := false }}
{{- range concat (list $root $kubelet "/dev") $directories }}
{{- $held = or $held (hasPrefix (print . "/") (print $directory "/")) }}
{{- end }}
{{- if not $held }}{{ $directories = append $directories $directory }}{{ end }}
{{- end -}}

apiVersion: apps/v1
kind: DaemonSet
{{ include "berth.workload" (list . "agent") }}
      # A node that runs "berth node" has its agent already.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: berth.io/builtin-agent, operator: DoesNotExist}]
      # To see who has a disk open before erasing it, and which container asks for a FUSE mount.
      hostPID: true
      containers:
        - name: agent
          {{- include "berth.container" . | nindent 10 }}
          command: [berth, agent]
          args:
            - --cluster
            - --node-name=$(NODE_NAME)
            - --namespace={{ .Release.Namespace }}
            - {{ print "--root=" $root | quote }}
            - {{ print "--kubelet-dir=" $kubelet | quote }}
            - {{ print "--plugin-directory=" $plugins | quote }}
            - --fuse={{ int .Values.fuse }}
            - --fuse-helper={{ .Values.fuseHelper }}
            - --listen=:{{ int .Values.agent.port }}
            - "--move-address=[$(POD_IP)]:9813"
            {{- if .Values.devices }}
            - --config=/etc/berth/devices.yaml
            {{- end }}
            {{- range .Values.agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName} } }
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP} } }
            # For "kubectl exec ... berth check".
            - {name: BERTH_ROOT, value: {{ quote $root }} }
          ports:
            - {name: metrics, containerPort: {{ int .Values.agent.port }} }
            # Open only while a volume is on its way here.
            - {name: moves, containerPort: 9813}
          # It listens only once the API server has answered and interrupted work is finished.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            privileged: true
            # A file pool in a directory that is not the host's then fails,
            # where it would have lost its volumes with the container.
            readOnlyRootFilesystem: true
          # The default would leave a file in the host's /dev.
          terminationMessagePath: /run/termination-log
          # The kubelet and the runtime follow the agent's paths, so each is the host's own.
          volumeMounts:
            - {name: run, mountPath: /run}
            - {name: root, mountPath: {{ quote $root }}, mountPropagation: HostToContainer}
            - {name: kubelet, mountPath: {{ quote $kubelet }}, mountPropagation: Bidirectional}
            - {name: dev, mountPath: /dev}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: lvm-locks, mountPath: /run/lock/lvm}
            - {name: cdi, mountPath: /var/run/cdi}
            {{- range $i, $directory := $directories }}
            - {name: directory-{{ $i }}, mountPath: {{ quote $directory }}, mountPropagation: HostToContainer}
            {{- end }}
            {{- if .Values.devices }}
            - {name: devices, mountPath: /etc/berth, readOnly: true}
            {{- end }}
      volumes:
        - {name: run, emptyDir: {medium: Memory, sizeLimit: 16Mi} }
        - {name: root, hostPath: {path: {{ quote $root }}, type: DirectoryOrCreate} }
        - {name: kubelet, hostPath: {path: {{ quote $kubelet }}, type: Directory} }
        - {name: dev, hostPath: {path: /dev, type: Directory} }
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory} }
        - {name: modules, hostPath: {path: /lib/modules} }
        - {name: lvm-locks, hostPath: {path: /run/lock/lvm, type: DirectoryOrCreate} }
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate} }
        {{- range $i, $directory := $directories }}
        - {name: directory-{{ $i }}, hostPath: {path: {{ quote $directory }}, type: DirectoryOrCreate} }
        {{- end }}
        {{- with .Values.devices }}
        - {name: devices, configMap: {name: berth-devices} }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-devices
  namespace: {{ $.Release.Namespace | quote }}
data:
  devices.yaml: {{ dict "domain" $.Values.deviceDomain "devices" . | toYaml | toJson }}
{{- end }}
