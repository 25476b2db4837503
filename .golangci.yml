version: "2"

run:
  timeout: 20m
  build-tags: [vm, soak]
  allow-parallel-runners: true

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [berth.io/berth]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - forbidigo
    - gocognit
    - gocritic
    - misspell
    - modernize
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  exclusions:
    presets: [std-error-handling]
    rules:
      - {path: _test\.go, linters: [gocognit]}
      # A receive that only waits. staticcheck refuses the assignment that errcheck wants.
      - {linters: [errcheck], text: "^Error return value is not checked$", source: "(case|;) <-"}
  settings:
    gocognit:
      min-complexity: 25
    forbidigo:
      analyze-types: true
      forbid:
        - {pattern: '^testing\.(T|TB|B|F)\.Skip', msg: a missing prerequisite fails the test}
    nolintlint:
      require-explanation: true
      require-specific: true
    usetesting:
      context-background: false
    depguard:
      rules:
        placement-does-no-io:
          files: ["**/internal/placement/*.go", "!$test"]
          list-mode: strict
          allow:
            - berth.io/berth/api
            - berth.io/berth/internal/units
            - k8s.io/api/
            - k8s.io/apimachinery/pkg/api/resource
            - k8s.io/apimachinery/pkg/types
            - cmp
            - errors
            - fmt
            - hash/crc32
            - iter
            - maps
            - math
            - slices
            - strconv
            - strings
        the-csi-door-stands-alone:
          files: ["**/internal/csi/**", "!$test"]
          deny:
            - {pkg: berth.io/berth/deviceplugin, desc: doors never import each other}
            - {pkg: berth.io/berth/internal/inventory, desc: doors reach a disk only through the ledger}
        the-device-plugin-door-stands-alone:
          files: ["**/deviceplugin/**", "!$test"]
          deny:
            - {pkg: berth.io/berth/internal/csi, desc: doors never import each other}
        the-dra-door-stands-alone:
          files: ["**/dra/**", "!**/kubelet/**", "!**/test/**", "!$test"]
          deny:
            - {pkg: berth.io/berth/deviceplugin, desc: doors never import each other}
            - {pkg: berth.io/berth/internal/csi, desc: doors never import each other}
        the-kubelet-imports-no-door:
          files: ["**/kubelet/**", "!$test"]
          deny:
            - {pkg: berth.io/berth/deviceplugin, desc: the kubelet meets doors over their sockets}
            - {pkg: berth.io/berth/internal/csi, desc: the kubelet meets doors over their sockets}
            - {pkg: berth.io/berth/internal/dra, desc: the kubelet meets doors over their sockets}
            - {pkg: berth.io/berth/internal/agent, desc: the kubelet meets doors over their sockets}
            - {pkg: berth.io/berth/internal/ledger, desc: only the agent opens the ledger}
        the-agent-core-knows-no-api-server:
          files: ["**/internal/agent/*.go", "**/internal/storage/**", "**/internal/ledger/**", "**/internal/pool/**", "**/internal/inventory/**"]
          deny:
            - {pkg: k8s.io/client-go, desc: the agent's core works without an API server}
        the-product-stays-light:
          files: ["!$test", "!**/test/**", "!**/internal/testbed/**", "!**/cmd/berth-scheduler/**"]
          deny:
            - {pkg: k8s.io/kubernetes, desc: only berth-scheduler and test modules may import it}
            - {pkg: berth.io/berth/internal/testbed, desc: it is for tests}
        programs-have-one-entry-point:
          files: ["!$test", "!**/test/**", "!**/internal/testbed/**", "!**/internal/program/**", "!**/internal/containerd/**"]
          deny:
            - {pkg: os/exec, desc: run programs through internal/program}
