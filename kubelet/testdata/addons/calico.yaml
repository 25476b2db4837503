# Every field that Calico's manifests put in the pods of its node agent and its controllers.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: node}
spec:
  selector: {matchLabels: {part: node}}
  template:
    metadata: {labels: {part: node}}
    spec:
      hostNetwork: true
      terminationGracePeriodSeconds: 0
      priorityClassName: system-node-critical
      serviceAccountName: node
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists, effect: NoExecute}, {operator: Exists, key: CriticalAddonsOnly}]
      securityContext: {seccompProfile: {type: RuntimeDefault}}
      initContainers:
        - name: plugin
          image: &image registry.example/node:1
          args: [install]
          envFrom: &endpoint [{configMapRef: {name: api-endpoint, optional: true}}]
          env:
            - {name: ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
            - {name: NETWORK, valueFrom: {configMapKeyRef: {name: settings, key: network}}}
          securityContext: {privileged: true, runAsUser: 0}
          volumeMounts: [{name: plugins, mountPath: /node/plugins}, {name: networks, mountPath: /node/networks}]
        - name: filesystems
          image: *image
          command: [mount-filesystems]
          securityContext: {privileged: true}
          volumeMounts:
            - {name: sys-fs, mountPath: /sys/fs, mountPropagation: Bidirectional}
            - {name: state, mountPath: /var/run/calico, mountPropagation: Bidirectional}
            - {name: proc, mountPath: /node/proc, readOnly: true}
      containers:
        - name: node
          image: *image
          imagePullPolicy: IfNotPresent
          envFrom: *endpoint
          env:
            - {name: ADDRESS, value: ""}
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          resources: {requests: {cpu: 250m}}
          securityContext: {privileged: true}
          lifecycle: {preStop: {exec: {command: [withdraw-routes]}}}
          livenessProbe: {exec: {command: [alive]}, initialDelaySeconds: 10, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {host: localhost, port: 9099, path: /readiness}}
          volumeMounts:
            - {name: state, mountPath: /var/run/calico, readOnly: false}
            - {name: bpf, mountPath: /sys/fs/bpf}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            - {name: lock, mountPath: /run/xtables.lock}
            - {name: resolvers, mountPath: /etc/resolv.conf}
            - {name: store, mountPath: /store}
      volumes:
        - {name: plugins, hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}}
        - {name: networks, hostPath: {path: /etc/cni/net.d}}
        - {name: state, hostPath: {path: /var/run/calico, type: DirectoryOrCreate}}
        - {name: sys-fs, hostPath: {path: /sys/fs/, type: DirectoryOrCreate}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: proc, hostPath: {path: /proc}}
        - {name: modules, hostPath: {path: /lib/modules}}
        - {name: lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        - {name: resolvers, hostPath: {path: /etc/resolv.conf}}
        - {name: store, secret: {secretName: store, defaultMode: 0400}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: controllers}
spec:
  selector: {matchLabels: {part: controllers}}
  template:
    metadata: {labels: {part: controllers}}
    spec:
      priorityClassName: system-cluster-critical
      serviceAccountName: controllers
      securityContext: {seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: controllers
          image: registry.example/controllers:1
          securityContext: {runAsNonRoot: true}
          livenessProbe: {exec: {command: [alive]}}
          readinessProbe: {exec: {command: [ready]}}
