# Every field that Fluent Bit's chart can put in its pod.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: shipper}
spec:
  selector: {matchLabels: {part: shipper}}
  template:
    metadata: {labels: {part: shipper}}
    spec:
      hostNetwork: false
      dnsPolicy: ClusterFirst
      dnsConfig: {nameservers: [192.0.2.53], searches: [logs.example], options: [{name: ndots, value: "2"}, {name: edns0}]}
      hostAliases: [{ip: 192.0.2.9, hostnames: [store.logs.example]}]
      terminationGracePeriodSeconds: 30
      serviceAccountName: shipper
      automountServiceAccountToken: true
      tolerations: [{operator: Exists, effect: NoSchedule}]
      securityContext: {fsGroup: 2000, seLinuxOptions: {type: container_logreader_t}}
      containers:
        - name: shipper
          image: registry.example/shipper:1
          imagePullPolicy: Always
          command: [ship]
          args: [--settings=/settings/main.conf]
          envFrom: [{secretRef: {name: store}}]
          ports: [{name: http, containerPort: 2020, protocol: TCP}]
          livenessProbe: {httpGet: {port: http, path: /}}
          readinessProbe: {httpGet: {port: http, path: /health}}
          lifecycle: {preStop: {exec: {command: [sleep, "20"]}}}
          resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 128Mi}}
          securityContext: {runAsUser: 0, runAsNonRoot: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /settings/main.conf, subPath: main.conf}
            - {name: logs, mountPath: /var/log}
            - {name: machine, mountPath: /etc/machine-id, readOnly: true}
            - {name: positions, mountPath: /positions}
        - name: reload
          image: registry.example/reload:1
          volumeMounts: [{name: settings, mountPath: /watched}]
      volumes:
        - {name: settings, configMap: {name: settings}}
        - {name: logs, hostPath: {path: /var/log}}
        - {name: machine, hostPath: {path: /etc/machine-id, type: File}}
        - {name: positions, emptyDir: {sizeLimit: 64Mi}}
