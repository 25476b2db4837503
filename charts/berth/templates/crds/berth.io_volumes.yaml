---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    controller-gen.kubebuilder.io/version: v0.23.0
    helm.sh/resource-policy: keep
  name: volumes.berth.io
spec:
  group: berth.io
  names:
    categories:
    - berth
    kind: Volume
    listKind: VolumeList
    plural: volumes
    shortNames:
    - bvol
    singular: volume
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .spec.pool
      name: Pool
      type: string
    - jsonPath: .status.size
      name: Size
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .spec.claimNamespace
      name: Namespace
      type: string
    - jsonPath: .spec.claimName
      name: Claim
      type: string
    - jsonPath: .status.disk
      name: Disk
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          Volume is one volume or snapshot on one node, named by its CSI handle. The
          controller writes the spec, and the node's agent the status. Deleting the
          object erases nothing.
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
            description: VolumeSpec is what was asked for.
            properties:
              boundBy:
                description: |-
                  BoundBy is set once the claim, or the VolumeSnapshot, has been brought up to
                  date with another object. Only then does the node's record follow it.
                properties:
                  name:
                    description: Name is that of a PersistentVolume, or for a snapshot
                      a VolumeSnapshotContent.
                    type: string
                  volumeUID:
                    description: VolumeUID is the UID of the Volume, so that a copy
                      restored from a backup changes no record.
                    type: string
                required:
                - name
                - volumeUID
                type: object
              bytes:
                description: Bytes is the least size that it is made with, before
                  rounding.
                format: int64
                minimum: 0
                type: integer
                x-kubernetes-validations:
                - message: a volume cannot change size
                  rule: self == oldSelf
              cancelled:
                description: |-
                  Cancelled means that this snapshot, clone or restore is not to be made. It has no effect on one that is finished,
                  and unsetting it does not bring back one that has been refused.
                type: boolean
              claimName:
                type: string
              claimNamespace:
                type: string
              class:
                type: string
              encrypted:
                description: Encrypted puts LUKS beneath the filesystem or raw device.
                type: boolean
              epoch:
                description: Epoch counts the times that it has moved. A node's copy
                  with an earlier one is not the volume.
                format: int64
                type: integer
              erase:
                description: Erase tells the agent to destroy the data. Nothing else
                  does.
                type: boolean
              forgotten:
                description: |-
                  Forgotten means that an operator has given the volume up with its hardware.
                  If that returns, its data is set aside.
                type: boolean
              fsType:
                description: FSType is unset for a raw block volume.
                enum:
                - ext4
                - xfs
                - btrfs
                type: string
              group:
                description: Group ties together the Volumes of one pod, which get
                  space all or none, or the snapshots that are taken at one moment.
                properties:
                  id:
                    type: string
                  size:
                    description: Size is how many they are.
                    minimum: 1
                    type: integer
                required:
                - id
                - size
                type: object
              growBytes:
                description: |-
                  GrowBytes asks the agent for at least that size. It is unset again once
                  the status has the answer.
                format: int64
                minimum: 0
                type: integer
              limitBytes:
                description: LimitBytes is the greatest size, if there is one.
                format: int64
                minimum: 0
                type: integer
              limits:
                description: IOLimits caps what all pods together do to one volume.
                  Zero is no limit.
                properties:
                  readBytesPerSecond:
                    format: int64
                    type: integer
                  readIOPS:
                    format: int64
                    type: integer
                  writeBytesPerSecond:
                    format: int64
                    type: integer
                  writeIOPS:
                    format: int64
                    type: integer
                type: object
              move:
                description: Move is the UID of the VolumeMove that has it. It is
                  not erased or grown meanwhile.
                type: string
              node:
                description: Node is the ID of the node that holds the volume.
                maxLength: 253
                minLength: 1
                type: string
              pool:
                maxLength: 63
                minLength: 1
                type: string
              published:
                description: |-
                  Published means that Kubernetes has been told of the volume, so it may hold
                  data. It is then never made afresh, and never collected as a leftover.
                type: boolean
              rollback:
                description: Rollback takes it back to one of its snapshots, once.
                properties:
                  epoch:
                    format: int64
                    type: integer
                  force:
                    description: Force lets it evict a pod that has no controller
                      to make it again.
                    type: boolean
                  graceSeconds:
                    description: GraceSeconds is how long the pods may take to stop.
                      Five minutes after that, the rollback fails.
                    format: int32
                    minimum: 0
                    type: integer
                  id:
                    maxLength: 32
                    pattern: ^[a-z0-9]{8,32}$
                    type: string
                  keepAs:
                    description: KeepAs names the VolumeSnapshot that gets the present
                      state, in the claim's namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  keepIn:
                    description: KeepIn is that one's Pool. The default is the volume's
                      if it fits there, and otherwise the snapshot's.
                    maxLength: 63
                    type: string
                  kept:
                    description: Kept is set by the controller, once KeepAs is ready
                      to use. Until then, nothing is overwritten.
                    type: boolean
                  snapshot:
                    description: Snapshot is the Volume to go back to. It is on the
                      same node.
                    maxLength: 253
                    minLength: 1
                    type: string
                  volumeUID:
                    description: VolumeUID and Epoch are the Volume's, so that neither
                      a copy restored from a backup nor another node does it again.
                    type: string
                required:
                - id
                - keepAs
                - snapshot
                - volumeUID
                type: object
                x-kubernetes-validations:
                - message: 'a rollback cannot change its snapshots: give it another
                    id'
                  rule: self.id != oldSelf.id || self.snapshot == oldSelf.snapshot
                    && self.keepAs == oldSelf.keepAs
              sectorBytes:
                description: SectorBytes is the sector size that the content of a
                  raw or encrypted backup counts in.
                format: int32
                type: integer
              snapshot:
                description: Snapshot is set if it is only kept to restore from.
                properties:
                  name:
                    type: string
                  namespace:
                    type: string
                type: object
              source:
                description: Source is the Volume that it starts as a copy of, or
                  backup:POLICY:ID:CLAIM. SourceNode is set if that was on another
                  node.
                type: string
              sourceNode:
                type: string
              spread:
                description: Spread is equal in the Volumes that must not share a
                  disk.
                pattern: ^[0-9a-f]{8}$
                type: string
              standby:
                description: Standby is set if its claim or class asks for a copy
                  on another node.
                properties:
                  id:
                    description: ID names the copy. It is unset, as are the Node and
                      the pools, until it has a place.
                    pattern: ^[0-9a-f]{16}$
                    type: string
                  intervalSeconds:
                    description: IntervalSeconds is the time from the start of one
                      refresh to that of the next.
                    format: int64
                    minimum: 0
                    type: integer
                  invalid:
                    description: Invalid says why what the claim asks for is not followed.
                      A copy that exists is kept.
                    type: string
                  journalPool:
                    type: string
                  node:
                    type: string
                  pool:
                    description: Pool has the copy, and JournalPool the changes of
                      a refresh until they are all there.
                    type: string
                  problem:
                    description: Problem says why it has no place, or not the one
                      that it should have.
                    type: string
                  promoted:
                    description: Promoted means that the copy is to become the volume.
                    type: boolean
                  set:
                    description: Set is equal in the Volumes whose standbys show one
                      moment, which are those of one pod.
                    type: string
                type: object
            required:
            - bytes
            - node
            - pool
            type: object
            x-kubernetes-validations:
            - message: fsType cannot change
              rule: has(self.fsType) == has(oldSelf.fsType) && (!has(self.fsType)
                || self.fsType == oldSelf.fsType)
            - message: a volume cannot change its source, or whether it is a snapshot
              rule: has(self.source) == has(oldSelf.source) && (!has(self.source)
                || self.source == oldSelf.source) && has(self.snapshot) == has(oldSelf.snapshot)
            - message: encrypted cannot change
              rule: self.?encrypted == oldSelf.?encrypted
            - message: a published volume stays published
              rule: self.?published.orValue(false) || !oldSelf.?published.orValue(false)
            - message: erase cannot be withdrawn
              rule: self.?erase.orValue(false) || !oldSelf.?erase.orValue(false)
            - message: a volume cannot change node, but by a VolumeMove
              rule: self.node == oldSelf.node || self.?epoch != oldSelf.?epoch
            - message: a volume cannot change pool, but by a VolumeMove
              rule: self.pool == oldSelf.pool || self.?epoch != oldSelf.?epoch
            - message: only a VolumeMove changes the epoch
              rule: self.?epoch == oldSelf.?epoch || has(oldSelf.move) && self.?epoch.orValue(0)
                == oldSelf.?epoch.orValue(0) + 1
          status:
            description: VolumeStatus is what the node's agent has done.
            properties:
              claim:
                description: |-
                  Claim is whom the node's own record names, as namespace/name: a claim, or for a
                  snapshot a VolumeSnapshot. It has no name while the node knows only the namespace.
                type: string
              conditions:
                description: Conditions holds Ready, and RolledBack.
                items:
                  description: Condition contains details for one aspect of the current
                    state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: |-
                        lastTransitionTime is the last time the condition transitioned from one status to another.
                        This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: |-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: |-
                        observedGeneration represents the .metadata.generation that the condition was set based upon.
                        For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date
                        with respect to the current state of the instance.
                      format: int64
                      minimum: 0
                      type: integer
                    reason:
                      description: |-
                        reason contains a programmatic identifier indicating the reason for the condition's last transition.
                        Producers of specific condition types may define expected values and meanings for this field,
                        and whether the values are considered a guaranteed API.
                        The value should be a CamelCase string.
                        This field may not be empty.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      maxLength: 316
                      pattern: ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              disk:
                description: Disk is the identity of its disk, if it lies on just
                  one.
                type: string
              disks:
                description: Disks are the identities of its disks, if it lies on
                  several.
                items:
                  type: string
                type: array
              epoch:
                description: Epoch is that of the copy which this status describes.
                format: int64
                type: integer
              filledBytes:
                description: FilledBytes is the size that its filesystem is known
                  to have been grown to.
                format: int64
                type: integer
              growth:
                description: Growth is an agent's answer to GrowBytes.
                properties:
                  deferred:
                    description: Deferred says why its filesystem grows only when
                      it is next mounted.
                    type: string
                  failure:
                    description: Failure says why the volume has not grown.
                    type: string
                  generation:
                    description: Generation is that of the spec which it answers.
                    format: int64
                    type: integer
                  refused:
                    description: Refused says that it cannot have that size, and that
                      nothing changed.
                    type: boolean
                required:
                - generation
                type: object
              heldBytes:
                description: HeldBytes is what a snapshot takes of a file pool, unless
                  that is its size.
                format: int64
                type: integer
              phase:
                description: VolumePhase is how far a volume's life has come.
                enum:
                - Pending
                - Ready
                - Refused
                - Lost
                - Erased
                - SetAside
                type: string
              rollbackID:
                description: RollbackID names the rollback that the condition RolledBack
                  is about.
                type: string
              size:
                anyOf:
                - type: integer
                - type: string
                description: Size is the size that the volume has.
                pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                x-kubernetes-int-or-string: true
              snapshotTime:
                description: SnapshotTime is when a snapshot was taken.
                format: date-time
                type: string
              unitBytes:
                description: UnitBytes is what an lvm pool rounded that up to a multiple
                  of.
                format: int64
                type: integer
              usedBytes:
                description: UsedBytes is how much of a filesystem is used. It is
                  brought up to date rarely.
                format: int64
                type: integer
            type: object
        required:
        - spec
        type: object
    selectableFields:
    - jsonPath: .spec.node
    - jsonPath: .spec.pool
    served: true
    storage: true
    subresources:
      status: {}
