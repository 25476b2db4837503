# Every field that the chart of NVIDIA's device plugin can put in its pod. With a ConfigMap
# it adds a sidecar, which signals the plugin and so shares its PID namespace.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: plugin}
spec:
  selector: {matchLabels: {part: plugin}}
  template:
    metadata: {labels: {part: plugin}}
    spec:
      runtimeClassName: nvidia
      priorityClassName: system-node-critical
      serviceAccountName: plugin
      securityContext: {}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]}]
      containers:
        - name: plugin
          image: registry.example/gpu-plugin:1
          command: [plugin]
          env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: sockets, mountPath: /var/lib/kubelet/device-plugins}
            - {name: driver, mountPath: /driver, readOnly: true}
            - {name: memory, mountPath: /dev/shm}
            - {name: specs, mountPath: /var/run/cdi}
      volumes:
        - {name: sockets, hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}}
        - {name: driver, hostPath: {path: /, type: Directory}}
        - {name: memory, hostPath: {path: /run/nvidia/mps/shm}}
        - {name: specs, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: configured-plugin}
spec:
  selector: {matchLabels: {part: configured-plugin}}
  template:
    metadata: {labels: {part: configured-plugin}}
    spec:
      runtimeClassName: nvidia
      shareProcessNamespace: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      imagePullSecrets: [{name: registry}]
      initContainers:
        - name: choose
          image: &image registry.example/gpu-plugin:1
          command: [choose-settings]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          volumeMounts: &settings [{name: choices, mountPath: /choices}, {name: chosen, mountPath: /chosen}]
      containers:
        - {name: reload, image: *image, volumeMounts: *settings, securityContext: {capabilities: {add: [SYS_ADMIN]}}}
        - {name: plugin, image: *image, volumeMounts: *settings, securityContext: {privileged: true}, resources: {limits: {memory: 256Mi}}}
      volumes: [{name: choices, configMap: {name: choices}}, {name: chosen, emptyDir: {}}]
