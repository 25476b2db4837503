version: "2"

run:
  timeout: 20m
  build-tags: [root, vm, soak]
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
      # In storage, only the pools know their kinds, beside the ledger's format and the files that wire them.
      - {linters: [forbidigo], text: a pool answers, path-except: internal/storage/}
      - {linters: [forbidigo], text: a pool answers, path: '_test\.go|internal/storage/(pool/|ledger/state|storage\.go|look\.go)'}
      # A receive that only waits. staticcheck refuses the assignment that errcheck wants.
      - {linters: [errcheck], text: "^Error return value is not checked$", source: "(case|;) <-"}
  settings:
    misspell:
      ignore-rules: [exportfs]
    gocognit:
      min-complexity: 25
    forbidigo:
      analyze-types: true
      forbid:
        - {pattern: '^testing\.(T|TB|B|F)\.Skip', msg: a missing prerequisite fails the test}
        - {pattern: '^(placement\.(File|LVM|Whole)|v1alpha1\.PoolSpec\.(File|LVM|Whole))$', msg: a pool answers for its kind}
    nolintlint:
      require-explanation: true
      require-specific: true
    usetesting:
      context-background: false
    depguard:
      # One stanza for each layer, from the bottom up. Each lists the parts of berth that it may import.
      rules:
        base:
          files: ["**/internal/base/**", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/internal/base]
          deny: [{pkg: berth.io/berth, desc: base knows nothing of berth}]
        model:
          files: ["**/internal/model/**", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base/units, berth.io/berth/internal/model]
          deny:
            - {pkg: berth.io/berth, desc: model has only types and decisions}
            - {pkg: os, desc: model does no I/O}
            - {pkg: net/http, desc: model does no I/O}
            - {pkg: golang.org/x/sys, desc: model does no I/O}
        host:
          files: ["**/internal/host/**", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model, berth.io/berth/internal/host]
          deny: [{pkg: berth.io/berth, desc: host knows the machine and nothing above it}]
        kube:
          files: ["**/internal/kube/**", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model, berth.io/berth/internal/kube]
          deny: [{pkg: berth.io/berth, desc: kube knows the API server and nothing above it}]
        storage:
          files: ["**/internal/storage/**", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model, berth.io/berth/internal/host, berth.io/berth/internal/storage]
          deny: [{pkg: berth.io/berth, desc: storage knows no driver and no API server}]
        driver:
          files: ["**/internal/driver/**", "**/deviceplugin/*.go", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model, berth.io/berth/internal/host, berth.io/berth/internal/kube, berth.io/berth/internal/storage, berth.io/berth/internal/driver]
          deny: [{pkg: berth.io/berth, desc: a driver knows no node and no control plane}]
        node:
          files: ["**/internal/node/**", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model, berth.io/berth/internal/host, berth.io/berth/internal/kube, berth.io/berth/internal/storage, berth.io/berth/internal/driver, berth.io/berth/internal/node, berth.io/berth/deviceplugin, berth.io/berth/kubelet, berth.io/berth/podresources]
          deny: [{pkg: berth.io/berth, desc: node knows neither control plane}]
        cluster:
          files: ["**/internal/cluster/**", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model, berth.io/berth/internal/host, berth.io/berth/internal/kube, berth.io/berth/internal/storage, berth.io/berth/internal/driver, berth.io/berth/internal/node, berth.io/berth/internal/cluster, berth.io/berth/dra, berth.io/berth/kubelet]
          deny: [{pkg: berth.io/berth, desc: the control planes do not import each other}]
        standalone:
          files: ["**/internal/standalone/**", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model, berth.io/berth/internal/host, berth.io/berth/internal/kube, berth.io/berth/internal/storage, berth.io/berth/internal/driver, berth.io/berth/internal/node, berth.io/berth/internal/standalone, berth.io/berth/kubelet]
          deny: [{pkg: berth.io/berth, desc: the control planes do not import each other}]
        scheduler:
          files: ["${config-path}/scheduler/*.go", "!$test"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model]
          deny: [{pkg: berth.io/berth, desc: the scheduler needs only model}]
        kubelet-dra-and-podresources:
          files: ["${config-path}/kubelet/**", "${config-path}/dra/*.go", "${config-path}/podresources/*.go", "!$test", "!**/internal/testbed/**"]
          list-mode: lax
          allow: [berth.io/berth/api, berth.io/berth/internal/base, berth.io/berth/internal/model, berth.io/berth/internal/host, berth.io/berth/internal/kube, berth.io/berth/kubelet, berth.io/berth/podresources]
          deny: [{pkg: berth.io/berth, desc: these meet storage and its drivers over sockets or the API}]
        csi-imports-no-other-driver:
          files: ["**/internal/driver/csi/**", "!$test"]
          deny: [{pkg: berth.io/berth/internal/driver/d, desc: drivers meet only in the ledger}]
        the-product-stays-light:
          files: ["!$test", "!**/test/**", "!**/internal/testbed/**", "!**/cmd/berth-scheduler/**"]
          deny:
            - {pkg: k8s.io/kubernetes, desc: only berth-scheduler and test modules may import it}
            - {pkg: berth.io/berth/internal/testbed, desc: it is for tests}
        programs-have-one-entry-point:
          files: ["!$test", "!**/test/**", "!**/internal/testbed/**", "!**/internal/base/command/**", "!**/internal/host/containerd/**"]
          deny:
            - {pkg: os/exec, desc: run programs through internal/base/command}
