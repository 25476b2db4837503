---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    controller-gen.kubebuilder.io/version: v0.23.0
    helm.sh/resource-policy: keep
  name: pools.berth.io
spec:
  group: berth.io
  names:
    categories:
    - berth
    kind: Pool
    listKind: PoolList
    plural: pools
    singular: pool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.file.directory
      name: Directory
      type: string
    - jsonPath: .spec.file.size
      name: Size
      type: string
    - jsonPath: .spec.disks
      name: Disks
      type: string
    - jsonPath: .spec.whole.via
      name: Via
      type: string
    - jsonPath: .spec.nodeSelector
      name: Nodes
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          Pool says which storage berth may use, and how it is handed out.
          A StorageClass names one with the parameter "pool".
        properties:
          apiVersion:
            description: |-
              APIVersion defines the versioned schema of this representation of an object.
              Servers should convert recognized schemas to the latest internal value, and
              may reject unrecognized values.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#resources
            type: string
          kind:
            description: |-
              Kind is a string value representing the REST resource this object represents.
              Servers may infer this from the endpoint the client submits requests to.
              Cannot be updated.
              In CamelCase.
              More info: https://git.k8s.io/community/contributors/devel/sig-architecture/api-conventions.md#types-kinds
            type: string
          metadata:
            type: object
          spec:
            description: PoolSpec sets exactly one of File, Whole and LVM.
            properties:
              disks:
                description: Disks selects the disks of a whole or lvm pool.
                properties:
                  allowUnrecognizedData:
                    description: |-
                      AllowUnrecognizedData takes a disk whose first or last MiB is not zeros,
                      as wipefs leaves it. A disk with a known signature is still left alone.
                    type: boolean
                  maxSize:
                    anyOf:
                    - type: integer
                    - type: string
                    description: MaxSize is the largest disk that matches.
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be greater than zero
                      rule: quantity(string(self)).isGreaterThan(quantity('0'))
                  minSize:
                    anyOf:
                    - type: integer
                    - type: string
                    description: MinSize is the smallest disk that matches.
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be greater than zero
                      rule: quantity(string(self)).isGreaterThan(quantity('0'))
                  model:
                    description: Model is a glob over the model that the disk reports.
                    pattern: ^([^\\\[]|\\[\s\S]|\[(\^([^\\\]-]|\\[\s\S])|([^\\\]^-]|\\[\s\S]))(-([^\\\]-]|\\[\s\S]))?(([^\\\]-]|\\[\s\S])(-([^\\\]-]|\\[\s\S]))?)*\])*$
                    type: string
                  paths:
                    description: |-
                      Paths are globs over device nodes and their links. Loop devices,
                      partitions and fabric-attached disks match only by path. A cloud's or a
                      hypervisor's disks match only by path or serial.
                    items:
                      maxLength: 3072
                      pattern: ^([^\\\[]|\\[\s\S]|\[(\^([^\\\]-]|\\[\s\S])|([^\\\]^-]|\\[\s\S]))(-([^\\\]-]|\\[\s\S]))?(([^\\\]-]|\\[\s\S])(-([^\\\]-]|\\[\s\S]))?)*\])*$
                      type: string
                      x-kubernetes-validations:
                      - message: must be an absolute path
                        rule: self.startsWith('/')
                      - message: must not contain '..'
                        rule: '!self.contains(''/../'') && !self.endsWith(''/..'')'
                      - message: must not contain a line break or NUL
                        rule: '!self.contains(''\n'') && !self.contains(''\x00'')'
                    maxItems: 1024
                    type: array
                  serial:
                    description: Serial is a glob over the serial number that the
                      disk reports.
                    pattern: ^([^\\\[]|\\[\s\S]|\[(\^([^\\\]-]|\\[\s\S])|([^\\\]^-]|\\[\s\S]))(-([^\\\]-]|\\[\s\S]))?(([^\\\]-]|\\[\s\S])(-([^\\\]-]|\\[\s\S]))?)*\])*$
                    type: string
                  type:
                    description: Type is the kind of medium.
                    enum:
                    - NVMe
                    - SSD
                    - HDD
                    type: string
                type: object
                x-kubernetes-validations:
                - message: select disks by paths, type, minSize, maxSize, model or
                    serial
                  rule: has(self.paths) && size(self.paths) > 0 || has(self.type)
                    || has(self.minSize) || has(self.maxSize) || self.?model.orValue("")
                    != "" || self.?serial.orValue("") != ""
                - message: maxSize must not be below minSize
                  rule: '!has(self.minSize) || !has(self.maxSize) || !quantity(string(self.minSize)).isGreaterThan(quantity(string(self.maxSize)))'
              file:
                description: File allocates volumes out of a directory, as loop-backed
                  files.
                properties:
                  allowUnguaranteedSpace:
                    description: |-
                      AllowUnguaranteedSpace makes volumes on a filesystem that cannot set space
                      aside for them, such as btrfs or ZFS. Their writes fail if it fills.
                    type: boolean
                  directory:
                    description: Directory is the absolute path that holds the files.
                    maxLength: 3072
                    type: string
                    x-kubernetes-validations:
                    - message: must be an absolute path
                      rule: self.startsWith('/')
                    - message: must not contain '..'
                      rule: '!(self + ''/'').contains(''/../'')'
                    - message: must not contain a line break or NUL
                      rule: '!self.matches(r''[\x00\n]'')'
                    - message: 'cannot change, because it holds the volumes: add another
                        Pool'
                      rule: self.split('/').filter(s, s != '' && s != '.') == oldSelf.split('/').filter(s,
                        s != '' && s != '.')
                  reserve:
                    anyOf:
                    - type: integer
                    - type: string
                    description: |-
                      Reserve is how much of that filesystem volumes leave free. Unset, it is the
                      kubelet's eviction threshold on a filesystem that the kubelet watches, and
                      zero on any other.
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must not be negative
                      rule: '!quantity(string(self)).isLessThan(quantity(''0''))'
                  size:
                    anyOf:
                    - type: integer
                    - type: string
                    description: |-
                      Size caps the sum of the volumes. Unset, only the free space of the
                      filesystem under Directory does.
                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be greater than zero
                      rule: quantity(string(self)).isGreaterThan(quantity('0'))
                required:
                - directory
                type: object
              lvm:
                description: LVM allocates volumes out of the disks, or of an existing
                  volume group.
                properties:
                  span:
                    description: Span lets a volume go on from one disk to the next.
                    type: boolean
                  stripes:
                    description: Stripes spreads each volume evenly over that many
                      disks.
                    maximum: 64
                    minimum: 2
                    type: integer
                  thin:
                    description: Thin gives volumes their blocks as they are written,
                      and makes snapshots instant.
                    properties:
                      fillLimit:
                        default: 85
                        description: |-
                          FillLimit is the percentage of written blocks at which an overcommitted
                          disk takes no new volume, and its volumes are reported. The default is 85.
                        maximum: 100
                        minimum: 1
                        type: integer
                      overcommit:
                        anyOf:
                        - type: integer
                        - type: string
                        default: "1"
                        description: |-
                          Overcommit is how many times its disks' size the volumes and snapshots may
                          add up to, from 1 to 100. The default is 1. Quote a fraction: "1.5".
                        pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: must be from 1 to 100
                          rule: '!quantity(string(self)).isLessThan(quantity(''1''))
                            && !quantity(string(self)).isGreaterThan(quantity(''100''))'
                    type: object
                  volumeGroup:
                    description: |-
                      VolumeGroup names an existing group to use in place of disks. berth never
                      extends or removes it, and leaves its other volumes alone.
                    maxLength: 32
                    pattern: ^[a-zA-Z0-9+_][a-zA-Z0-9+_.-]*$
                    type: string
                type: object
                x-kubernetes-validations:
                - message: set at most one of span and stripes
                  rule: '!has(self.stripes) || !self.?span.orValue(false)'
                - message: 'only thin.overcommit and thin.fillLimit can change: add
                    another Pool'
                  rule: has(self.volumeGroup) == has(oldSelf.volumeGroup) && (!has(self.volumeGroup)
                    || self.volumeGroup == oldSelf.volumeGroup) && has(self.thin)
                    == has(oldSelf.thin) && self.?stripes.orValue(0) == oldSelf.?stripes.orValue(0)
                    && self.?span.orValue(false) == oldSelf.?span.orValue(false)
              nodeSelector:
                description: NodeSelector limits the Pool to matching nodes. Unset,
                  it applies to all.
                properties:
                  matchExpressions:
                    description: matchExpressions is a list of label selector requirements.
                      The requirements are ANDed.
                    items:
                      description: |-
                        A label selector requirement is a selector that contains values, a key, and an operator that
                        relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies
                            to.
                          type: string
                        operator:
                          description: |-
                            operator represents a key's relationship to a set of values.
                            Valid operators are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: |-
                            values is an array of string values. If the operator is In or NotIn,
                            the values array must be non-empty. If the operator is Exists or DoesNotExist,
                            the values array must be empty. This array is replaced during a strategic
                            merge patch.
                          items:
                            type: string
                          type: array
                          x-kubernetes-list-type: atomic
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                    x-kubernetes-list-type: atomic
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: |-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the matchLabels
                      map is equivalent to an element of matchExpressions, whose key field is "key", the
                      operator is "In", and the values array contains only "value". The requirements are ANDed.
                    type: object
                type: object
                x-kubernetes-map-type: atomic
                x-kubernetes-validations:
                - message: the operators are In and NotIn, with values, and Exists
                    and DoesNotExist, without
                  rule: '!has(self.matchExpressions) || self.matchExpressions.all(e,
                    has(e.values) && size(e.values) > 0 ? e.operator in [''In'', ''NotIn'']
                    : e.operator in [''Exists'', ''DoesNotExist''])'
              whole:
                description: Whole hands out each disk undivided.
                properties:
                  afterUse:
                    description: |-
                      AfterUse says what happens to a disk between two pods that asked by
                      resource limit or ResourceClaim. It is required unless Via is just CSI. The
                      disk of a deleted PersistentVolumeClaim is always wiped.
                    enum:
                    - Wipe
                    - Keep
                    type: string
                  via:
                    default:
                    - CSI
                    description: Via lists the APIs through which pods may ask. The
                      default is [CSI].
                    items:
                      description: Door is a Kubernetes API through which a pod asks
                        for a disk.
                      enum:
                      - CSI
                      - DevicePlugin
                      - DRA
                      type: string
                    maxItems: 8
                    type: array
                    x-kubernetes-list-type: set
                type: object
                x-kubernetes-validations:
                - message: afterUse must say whether a disk is erased between pods
                    (Wipe) or not (Keep)
                  rule: has(self.afterUse) || self.via.all(door, door == 'CSI')
            type: object
            x-kubernetes-validations:
            - message: set exactly one of file, whole and lvm
              rule: '[has(self.file), has(self.whole), has(self.lvm)].exists_one(set,
                set)'
            - message: a file pool uses a directory, not disks
              rule: '!has(self.file) || !has(self.disks)'
            - message: select disks by paths, type, minSize, maxSize, model or serial
              rule: '!has(self.whole) || has(self.disks)'
            - message: set exactly one of disks and lvm.volumeGroup
              rule: '!has(self.lvm) || has(self.disks) != has(self.lvm.volumeGroup)'
            - message: 'a Pool cannot change between file, whole and lvm: add another
                Pool'
              rule: has(self.file) == has(oldSelf.file) && has(self.lvm) == has(oldSelf.lvm)
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: metadata.name must be at most 63 lower-case letters, digits and
            '-'
          rule: size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')
    served: true
    storage: true
    subresources: {}
