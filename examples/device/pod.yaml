# A pod that gets a device by path:
#
#   berth run --config examples/device/devices.yaml --image-archive bin/example.tar examples/device/pod.yaml
apiVersion: v1
kind: Pod
metadata:
  name: device
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: localhost/berth-example:1
      imagePullPolicy: Never
      command: [sh, -ec]
      args:
        - |
          ls -l /dev/dice
          echo "read $(head -c 16 /dev/dice | wc -c) bytes"
      resources:
        limits:
          example.com/random: 1
