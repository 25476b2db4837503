# Copies the claim data-old to the empty claim data, while nothing else uses either.
# Any image with a shell, cp, find and sha256sum will do.
apiVersion: v1
kind: Pod
metadata:
  name: copy
spec:
  restartPolicy: Never
  containers:
    - name: copy
      image: localhost/berth-example:1
      command: [sh, -ec]
      args:
        - |
          if ls -A /new | grep -qvx lost+found; then echo "the new claim is not empty" >&2; exit 1; fi
          cp -a /old/. /new
          sync
          cd /old && find . -type f -exec sha256sum {} + > /tmp/sums
          cd /new && { [ ! -s /tmp/sums ] || sha256sum -c /tmp/sums > /dev/null; }
          echo "copied $(wc -l < /tmp/sums) files"
      volumeMounts:
        - {name: old, mountPath: /old, readOnly: true}
        - {name: new, mountPath: /new}
  volumes:
    - name: old
      persistentVolumeClaim: {claimName: data-old}
    - name: new
      persistentVolumeClaim: {claimName: data}
