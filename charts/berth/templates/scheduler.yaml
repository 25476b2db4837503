{{- if .Values.scheduler.enabled -}}
apiVersion: apps/v1
kind: Deployment
{{ include "berth.workload" (list . "scheduler") }}
      {{- include "berth.unprivilegedPod" "scheduler" | nindent 6 }}
      volumes:
        - {name: config, configMap: {name: berth-scheduler} }
      containers:
        - name: scheduler
          {{- include "berth.container" . | nindent 10 }}
          {{- include "berth.unprivilegedContainer" . | nindent 10 }}
          command: [berth-scheduler]
          args:
            - --config=/etc/berth/config.yaml
            # Scrapers present tokens, so it needs no right to read kube-system's client CA.
            - --authentication-skip-lookup
            {{- /* A scheduler may not be newer than its API server. */}}
            {{- $minor := regexFind "^[0-9]+" .Capabilities.KubeVersion.Minor | int }}
            {{- if and (ge $minor 34) (lt $minor 37) }}
            - --emulated-version=1.{{ $minor }}
            {{- end }}
            {{- range .Values.scheduler.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: https, containerPort: 10259}
          startupProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            timeoutSeconds: 15
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            timeoutSeconds: 15
            failureThreshold: 8
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 15
          resources: {{ toJson .Values.scheduler.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/berth, readOnly: true}
{{- end }}
