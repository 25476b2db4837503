# For --config. This is generic-device-plugin's format, not a manifest.
domain: example.com
devices:
  - name: random
    groups:
      - count: 10
        paths:
          - path: /dev/urandom
            mountPath: /dev/dice
            permissions: r
