# Every field that Cilium's chart can put in the pods of its agent, its Envoy and its operator.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {part: agent}}
  template:
    metadata:
      labels: {part: agent}
      annotations:
        container.apparmor.security.beta.kubernetes.io/agent: unconfined
        container.apparmor.security.beta.kubernetes.io/cgroup-root: unconfined
    spec:
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      hostAliases: [{ip: 192.0.2.7, hostnames: [other.mesh.example]}]
      restartPolicy: Always
      terminationGracePeriodSeconds: 1
      priorityClassName: system-node-critical
      serviceAccountName: agent
      automountServiceAccountToken: true
      imagePullSecrets: [{name: registry}]
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {part: agent}}}
      securityContext:
        appArmorProfile: {type: Unconfined}
        seccompProfile: {type: Unconfined}
      initContainers:
        - name: settings
          image: &image registry.example/agent:1
          command: [write-settings]
          env: &identity
            - {name: NODE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}}
            - {name: NAMESPACE, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.namespace}}}
          volumeMounts: [{name: scratch, mountPath: /tmp}]
          terminationMessagePolicy: FallbackToLogsOnError
        - name: cgroup-root
          image: *image
          command: [nsenter, --cgroup=/node/proc/1/ns/cgroup, --mount=/node/proc/1/ns/mnt, mount-cgroups]
          securityContext:
            seLinuxOptions: &superPrivileged {type: spc_t, level: s0}
            capabilities: {drop: [ALL], add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE]}
          volumeMounts: [{name: proc, mountPath: /node/proc}, {name: plugins, mountPath: /node/plugins}]
        - name: bpf-filesystem
          image: *image
          command: [mount]
          args: [-t, bpf, bpf, /sys/fs/bpf]
          securityContext: {privileged: true}
          volumeMounts: [{name: bpf, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}]
        - name: reset
          image: *image
          env: [{name: RESET, valueFrom: {configMapKeyRef: {name: settings, key: reset, optional: true}}}]
          securityContext:
            seLinuxOptions: *superPrivileged
            capabilities: {drop: [ALL], add: [NET_ADMIN, SYS_ADMIN, SYS_MODULE, SYS_RESOURCE]}
          volumeMounts: [{name: cgroups, mountPath: /run/cilium/cgroupv2, mountPropagation: HostToContainer}]
        - name: plugin
          image: *image
          resources: {requests: {cpu: 100m, memory: 10Mi}}
          securityContext: {seLinuxOptions: *superPrivileged, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: plugins, mountPath: /node/plugins}]
      containers:
        - name: agent
          image: *image
          imagePullPolicy: IfNotPresent
          command: [agent]
          args: [--settings=/tmp/settings]
          env:
            - {name: MESH, value: /mesh}
            - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: "1"}}}
          ports: [{name: peers, containerPort: 4244, hostPort: 4244, protocol: TCP}]
          startupProbe:
            httpGet: &health {host: 127.0.0.1, port: 9879, path: /healthz, scheme: HTTP, httpHeaders: [{name: brief, value: "true"}]}
            initialDelaySeconds: 5
            periodSeconds: 2
            successThreshold: 1
            failureThreshold: 100
          livenessProbe: {httpGet: *health, timeoutSeconds: 5}
          readinessProbe: {exec: {command: [status]}}
          lifecycle:
            postStart: {exec: {command: [tidy-rules]}}
            preStop: {exec: {command: [remove-plugin]}}
          securityContext:
            seLinuxOptions: *superPrivileged
            capabilities:
              drop: [ALL]
              add: [BPF, CHOWN, DAC_OVERRIDE, FOWNER, IPC_LOCK, KILL, NET_ADMIN, NET_RAW, PERFMON, SETGID, SETUID, SYS_ADMIN, SYS_MODULE, SYS_RESOURCE, SYSLOG]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: state, mountPath: /var/run/cilium, readOnly: false}
            - {name: namespaces, mountPath: /var/run/cilium/netns, mountPropagation: HostToContainer}
            - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: sysctls, mountPath: /node/proc/sys/net}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: lock, mountPath: /run/xtables.lock}
            - {name: store, mountPath: /store, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: mesh, mountPath: /mesh, readOnly: true}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: state, hostPath: {path: /var/run/cilium, type: DirectoryOrCreate}}
        - {name: namespaces, hostPath: {path: /var/run/netns, type: DirectoryOrCreate}}
        - {name: cgroups, hostPath: {path: /run/cilium/cgroupv2, type: DirectoryOrCreate}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: DirectoryOrCreate}}
        - {name: plugins, hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}}
        - {name: proc, hostPath: {path: /proc, type: Directory}}
        - {name: sysctls, hostPath: {path: /proc/sys/net, type: Directory}}
        - {name: modules, hostPath: {path: /lib/modules}}
        - {name: lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        - {name: store, configMap: {name: settings, optional: true, defaultMode: 0400, items: [{key: store, path: store.yaml}]}}
        - {name: keys, secret: {secretName: keys, optional: true, defaultMode: 0400}}
        - name: mesh
          projected:
            defaultMode: 0400
            sources:
              - secret: {name: peers, optional: true}
              - secret: {name: client, optional: true, items: [{key: tls.key, path: client.key}]}
              - configMap: {name: authority, optional: false, items: [{key: ca.crt, path: authority.crt}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: envoy}
spec:
  selector: {matchLabels: {part: envoy}}
  template:
    metadata:
      labels: {part: envoy}
      annotations: {container.apparmor.security.beta.kubernetes.io/envoy: unconfined}
    spec:
      hostNetwork: true
      terminationGracePeriodSeconds: 1
      priorityClassName: system-node-critical
      serviceAccount: envoy
      serviceAccountName: envoy
      tolerations: [{operator: Exists}]
      securityContext: {appArmorProfile: {type: Unconfined}}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: example.com/no-proxy, operator: NotIn, values: ["true"]}]}]
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {part: agent}}}
      containers:
        - name: envoy
          image: registry.example/envoy:1
          command: [envoy]
          args: [--base-id 0]
          ports: [{name: metrics, containerPort: 9964, hostPort: 9964}]
          startupProbe: {httpGet: &health {host: localhost, port: 9878, path: /healthz}}
          livenessProbe: {httpGet: *health}
          readinessProbe: {httpGet: *health}
          securityContext:
            seLinuxOptions: {type: spc_t, level: s0}
            capabilities: {drop: [ALL], add: [NET_ADMIN, SYS_ADMIN]}
          volumeMounts:
            - {name: sockets, mountPath: /var/run/cilium/envoy/sockets}
            - {name: settings, mountPath: /var/run/cilium/envoy/, readOnly: true}
            - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
      volumes:
        - {name: sockets, hostPath: {path: /var/run/cilium/envoy/sockets, type: DirectoryOrCreate}}
        - {name: settings, configMap: {name: envoy, defaultMode: 0400, items: [{key: start.json, path: start.json}]}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: DirectoryOrCreate}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: operator}
spec:
  selector: {matchLabels: {part: operator}}
  template:
    metadata: {labels: {part: operator}}
    spec:
      hostNetwork: true
      priorityClassName: system-cluster-critical
      serviceAccountName: operator
      securityContext: {seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {part: operator}}}
      containers:
        - name: operator
          image: registry.example/operator:1
          args: [--debug=$(DEBUG)]
          env:
            - {name: DEBUG, valueFrom: {configMapKeyRef: {name: settings, key: debug, optional: true}}}
            - {name: CLOUD_KEY, valueFrom: {secretKeyRef: {name: cloud, key: key, optional: true}}}
          livenessProbe: {httpGet: {host: "::1", port: 9234, path: /healthz}, initialDelaySeconds: 60}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: settings, mountPath: /settings, readOnly: true}]
      volumes: [{name: settings, configMap: {name: settings}}]
