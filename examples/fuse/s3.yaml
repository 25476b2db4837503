# An S3 bucket as a directory, in a pod that Pod Security's "restricted" admits.
# The sidecar mounts the bucket, and the app sees it at /data/mnt.
apiVersion: v1
kind: Secret
metadata:
  name: bucket
stringData:
  RCLONE_S3_PROVIDER: Other
  RCLONE_S3_ENDPOINT: https://s3.example.com
  RCLONE_S3_ACCESS_KEY_ID: my-key
  RCLONE_S3_SECRET_ACCESS_KEY: my-secret
---
apiVersion: v1
kind: Pod
metadata:
  name: s3
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: rclone
      image: docker.io/rclone/rclone:1.71
      restartPolicy: Always
      command: [rclone, mount, ":s3:my-bucket", /data/mnt, --allow-other, --config=]
      envFrom:
        - secretRef: {name: bucket}
      # The app starts once the bucket is mounted.
      startupProbe:
        exec:
          command: [grep, -q, " /data/mnt ", /proc/mounts]
        periodSeconds: 1
        failureThreshold: 60
      resources:
        limits:
          berth.io/fuse: 1
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data, mountPropagation: HostToContainer}
  containers:
    - name: app
      image: docker.io/library/busybox:1.37
      command: [sh, -ec]
      args:
        - |
          date > /data/mnt/started
          ls -l /data/mnt
          trap 'exit 0' TERM
          sleep 86400 & wait
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data, mountPropagation: HostToContainer}
  volumes:
    - name: data
      csi:
        driver: fuse.berth.io
