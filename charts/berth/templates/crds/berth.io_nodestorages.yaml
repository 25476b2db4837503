---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    controller-gen.kubebuilder.io/version: v0.23.0
    helm.sh/resource-policy: keep
  name: nodestorages.berth.io
spec:
  group: berth.io
  names:
    categories:
    - berth
    kind: NodeStorage
    listKind: NodeStorageList
    plural: nodestorages
    singular: nodestorage
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.summary
      name: Free
      type: string
    - jsonPath: .status.nodeName
      name: Node
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          NodeStorage is one node's disks and space. Its name is the node's ID: the
          node's label berth.io/node-id, or else its name.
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
            description: NodeStorageSpec holds requests to the agent.
            properties:
              allocated:
                description: |-
                  Allocated names the devices that ResourceClaims have been allocated, which
                  the other doors then leave alone. The controller writes it.
                items:
                  type: string
                type: array
              backups:
                description: Backups are the node's work on backups and restores.
                  The controller writes it.
                items:
                  description: BackupOrder is one piece of a node's work on a namespace's
                    repository. It has one of Take, Find, Forget and Restore.
                  properties:
                    access:
                      description: Access is the repository's address and credentials,
                        encrypted to AgentKey.
                      format: byte
                      type: string
                    agentKey:
                      format: byte
                      type: string
                    claim:
                      description: BackupClaim is one claim of a backup, with all
                        that making it again takes. The repository has it too.
                      properties:
                        accessModes:
                          items:
                            type: string
                          type: array
                        addedBytes:
                          format: int64
                          type: integer
                        annotations:
                          additionalProperties:
                            type: string
                          type: object
                        class:
                          type: string
                        encrypted:
                          type: boolean
                        fsType:
                          type: string
                        labels:
                          additionalProperties:
                            type: string
                          type: object
                        name:
                          type: string
                        requestBytes:
                          description: RequestBytes is what the claim asked for, and
                            SizeBytes what its volume had.
                          format: int64
                          type: integer
                        sectorBytes:
                          description: SectorBytes is that of a raw or encrypted volume,
                            which is stored as its image.
                          format: int32
                          type: integer
                        sizeBytes:
                          format: int64
                          type: integer
                        snapshot:
                          description: Snapshot is restic's ID for it.
                          type: string
                        unformatted:
                          type: boolean
                        unused:
                          description: Unused says that no pod had mounted it yet,
                            and Unformatted that it is encrypted and had never been
                            given its key.
                          type: boolean
                        usedBytes:
                          description: UsedBytes is the space that its files take,
                            and AddedBytes what the repository has grown by.
                          format: int64
                          type: integer
                        volume:
                          type: string
                      required:
                      - name
                      - volume
                      type: object
                    find:
                      description: Find is the ID of a backup to describe.
                      type: string
                    forget:
                      description: Forget has the IDs of backups to remove. One is
                        kept unless each of its volumes has a later one.
                      items:
                        type: string
                      type: array
                    id:
                      description: ID is that of the backup, for Take.
                      pattern: ^[0-9a-f]{16}$
                      type: string
                    namespace:
                      type: string
                    refusal:
                      description: Refusal says why there is no Access.
                      type: string
                    restore:
                      description: Restore is the volume that is being made from a
                        backup, and Claim what that backup has, unless its object
                        is gone.
                      type: string
                    take:
                      description: BackupTake describes a new backup.
                      properties:
                        claims:
                          items:
                            description: BackupClaim is one claim of a backup, with
                              all that making it again takes. The repository has it
                              too.
                            properties:
                              accessModes:
                                items:
                                  type: string
                                type: array
                              addedBytes:
                                format: int64
                                type: integer
                              annotations:
                                additionalProperties:
                                  type: string
                                type: object
                              class:
                                type: string
                              encrypted:
                                type: boolean
                              fsType:
                                type: string
                              labels:
                                additionalProperties:
                                  type: string
                                type: object
                              name:
                                type: string
                              requestBytes:
                                description: RequestBytes is what the claim asked
                                  for, and SizeBytes what its volume had.
                                format: int64
                                type: integer
                              sectorBytes:
                                description: SectorBytes is that of a raw or encrypted
                                  volume, which is stored as its image.
                                format: int32
                                type: integer
                              sizeBytes:
                                format: int64
                                type: integer
                              snapshot:
                                description: Snapshot is restic's ID for it.
                                type: string
                              unformatted:
                                type: boolean
                              unused:
                                description: Unused says that no pod had mounted it
                                  yet, and Unformatted that it is encrypted and had
                                  never been given its key.
                                type: boolean
                              usedBytes:
                                description: UsedBytes is the space that its files
                                  take, and AddedBytes what the repository has grown
                                  by.
                                format: int64
                                type: integer
                              volume:
                                type: string
                            required:
                            - name
                            - volume
                            type: object
                          type: array
                        exists:
                          description: Exists says that the namespace's repository
                            has had backups, and IndexExists that any namespace's
                            has. What is missing is then not made afresh.
                          type: boolean
                        holdSeconds:
                          description: HoldSeconds, until it is unset, keeps the node
                            from capturing its moment. After that long, the backup
                            fails.
                          format: int32
                          type: integer
                        indexExists:
                          type: boolean
                        name:
                          type: string
                        policy:
                          type: string
                        snapshotPool:
                          type: string
                      required:
                      - claims
                      - name
                      - policy
                      type: object
                  required:
                  - agentKey
                  - id
                  - namespace
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - id
                x-kubernetes-list-type: map
              cleared:
                description: |-
                  Cleared are the identities of the selected disks that no other node selects.
                  The node's Pools take no others. The controller writes it.
                items:
                  type: string
                type: array
              contested:
                description: |-
                  Contested are the disks that other nodes' Pools select too, and that no
                  Pool may therefore take. The controller writes it.
                items:
                  description: ContestedDisk is a disk that several nodes can reach.
                  properties:
                    disk:
                      description: Disk is the disk's identity.
                      type: string
                    node:
                      description: Node is the ID of another node that selects it.
                      type: string
                  required:
                  - disk
                  - node
                  type: object
                type: array
              drains:
                description: Drains are the disks to empty. Each request is tried
                  once.
                items:
                  description: DrainRequest asks for a disk of an lvm pool to be emptied,
                    taken out of the pool and zeroed.
                  properties:
                    cancel:
                      description: |-
                        Cancel asks instead for a drain to stop, and for the disk to take volumes again.
                        Such a request stays once it is accepted, until the next request for that disk replaces it.
                      type: boolean
                    disk:
                      description: Disk is the disk's identity. With Cancel it may
                        be the ID of a drain's job, which means all of its disks.
                      minLength: 1
                      type: string
                    id:
                      description: ID tells this request from all others.
                      maxLength: 64
                      minLength: 1
                      type: string
                    storageUID:
                      description: StorageUID is the UID of the NodeStorage, so that
                        a copy restored from a backup drains nothing.
                      type: string
                  required:
                  - disk
                  - id
                  - storageUID
                  type: object
                maxItems: 256
                type: array
                x-kubernetes-list-map-keys:
                - id
                x-kubernetes-list-type: map
              standbys:
                description: Standbys are the node's parts in standby copies. The
                  controller writes it.
                items:
                  description: StandbyOrder is one node's part in a standby.
                  properties:
                    id:
                      description: ID is the same on both nodes.
                      pattern: ^[0-9a-f]{16}$
                      type: string
                    intervalSeconds:
                      format: int64
                      type: integer
                    journalPool:
                      type: string
                    peerAddress:
                      type: string
                    peerKey:
                      description: PeerKey is the only key that the other node may
                        have, and PeerAddress where it receives.
                      type: string
                    problem:
                      type: string
                    set:
                      description: Set and Problem are the Volume's, for the node
                        that sends.
                      type: string
                    step:
                      description: StandbyStep is what a node is to do about a standby.
                      enum:
                      - Send
                      - Keep
                      - Promote
                      - Erase
                      type: string
                    storageUID:
                      description: StorageUID is the UID of the NodeStorage, so that
                        a copy restored from a backup orders nothing.
                      type: string
                    target:
                      description: Target describes the copy, to keep or promote it.
                      properties:
                        claimName:
                          type: string
                        claimNamespace:
                          type: string
                        class:
                          type: string
                        copyOf:
                          type: string
                        dataBytes:
                          description: DataBytes is the space that a snapshot is given
                            in a file pool, until it is known to need less.
                          format: int64
                          type: integer
                        encrypted:
                          type: boolean
                        epoch:
                          description: Epoch is zero for a new claim.
                          format: int64
                          type: integer
                        fsType:
                          type: string
                        limits:
                          description: IOLimits caps what all pods together do to
                            one volume. Zero is no limit.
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
                        pool:
                          type: string
                        snapshot:
                          type: boolean
                        sourceBytes:
                          format: int64
                          type: integer
                        spread:
                          type: string
                        volume:
                          description: Volume is the one that it is to become.
                          type: string
                      required:
                      - volume
                      type: object
                    volume:
                      type: string
                  required:
                  - id
                  - step
                  - storageUID
                  - volume
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - id
                x-kubernetes-list-type: map
              transfers:
                description: Transfers are the node's parts in moves, and in copies
                  between nodes. The controller writes it.
                items:
                  description: |-
                    TransferOrder is one node's part in moving a volume, or in copying one to a new claim on another node. A node
                    that has both Source and Target copies between its own pools. It talks to no peer that it has no order for.
                  properties:
                    bytesPerSecond:
                      format: int64
                      type: integer
                    digest:
                      description: Digest is what the old copy must have to be erased.
                      type: string
                    id:
                      description: ID is the same on both nodes.
                      pattern: ^[0-9a-f]{16}$
                      type: string
                    move:
                      description: Move is the UID of the VolumeMove, if it is part
                        of one. All of its transfers share BytesPerSecond.
                      type: string
                    peerAddress:
                      type: string
                    peerKey:
                      description: PeerKey is the only key that the other node may
                        have, and PeerAddress where it receives.
                      type: string
                    reason:
                      description: Reason says what a copy to a new claim waits for,
                        or why it is undone.
                      type: string
                    source:
                      description: Source is the volume that this node sends.
                      type: string
                    step:
                      description: TransferStep is what a node is to do about a transfer.
                      enum:
                      - Copy
                      - Seal
                      - Commit
                      - Release
                      - Undo
                      type: string
                    storageUID:
                      description: StorageUID is the UID of the NodeStorage, so that
                        a copy restored from a backup orders nothing.
                      type: string
                    target:
                      description: Target is the copy that this node receives.
                      properties:
                        claimName:
                          type: string
                        claimNamespace:
                          type: string
                        class:
                          type: string
                        copyOf:
                          type: string
                        dataBytes:
                          description: DataBytes is the space that a snapshot is given
                            in a file pool, until it is known to need less.
                          format: int64
                          type: integer
                        encrypted:
                          type: boolean
                        epoch:
                          description: Epoch is zero for a new claim.
                          format: int64
                          type: integer
                        fsType:
                          type: string
                        limits:
                          description: IOLimits caps what all pods together do to
                            one volume. Zero is no limit.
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
                        pool:
                          type: string
                        snapshot:
                          type: boolean
                        sourceBytes:
                          format: int64
                          type: integer
                        spread:
                          type: string
                        volume:
                          description: Volume is the one that it is to become.
                          type: string
                      required:
                      - volume
                      type: object
                  required:
                  - id
                  - step
                  - storageUID
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - id
                x-kubernetes-list-type: map
              wipes:
                description: Wipes are the disks to erase. Each request is tried once.
                items:
                  description: WipeRequest asks for a disk that nobody holds to be
                    zeroed.
                  properties:
                    disk:
                      description: Disk is the disk's identity.
                      minLength: 1
                      type: string
                    id:
                      description: ID tells this request from all others.
                      maxLength: 64
                      minLength: 1
                      type: string
                    storageUID:
                      description: StorageUID is the UID of the NodeStorage, so that
                        a copy restored from a backup wipes nothing.
                      type: string
                  required:
                  - disk
                  - id
                  - storageUID
                  type: object
                maxItems: 256
                type: array
                x-kubernetes-list-map-keys:
                - id
                x-kubernetes-list-type: map
            type: object
          status:
            description: NodeStorageStatus is what the agent last reported.
            properties:
              agentKey:
                format: byte
                type: string
              backups:
                description: Backups answers the orders in the spec, whose credentials
                  are encrypted to AgentKey. That is new at each start of the agent.
                items:
                  description: BackupReport answers a BackupOrder.
                  properties:
                    claims:
                      items:
                        description: BackupClaim is one claim of a backup, with all
                          that making it again takes. The repository has it too.
                        properties:
                          accessModes:
                            items:
                              type: string
                            type: array
                          addedBytes:
                            format: int64
                            type: integer
                          annotations:
                            additionalProperties:
                              type: string
                            type: object
                          class:
                            type: string
                          encrypted:
                            type: boolean
                          fsType:
                            type: string
                          labels:
                            additionalProperties:
                              type: string
                            type: object
                          name:
                            type: string
                          requestBytes:
                            description: RequestBytes is what the claim asked for,
                              and SizeBytes what its volume had.
                            format: int64
                            type: integer
                          sectorBytes:
                            description: SectorBytes is that of a raw or encrypted
                              volume, which is stored as its image.
                            format: int32
                            type: integer
                          sizeBytes:
                            format: int64
                            type: integer
                          snapshot:
                            description: Snapshot is restic's ID for it.
                            type: string
                          unformatted:
                            type: boolean
                          unused:
                            description: Unused says that no pod had mounted it yet,
                              and Unformatted that it is encrypted and had never been
                              given its key.
                            type: boolean
                          usedBytes:
                            description: UsedBytes is the space that its files take,
                              and AddedBytes what the repository has grown by.
                            format: int64
                            type: integer
                          volume:
                            type: string
                        required:
                        - name
                        - volume
                        type: object
                      type: array
                    id:
                      type: string
                    reason:
                      type: string
                    stage:
                      description: BackupStage is how far a node has come with an
                        order.
                      enum:
                      - Preparing
                      - Holding
                      - Storing
                      - Done
                      - Failed
                      type: string
                    time:
                      description: Time and Claims describe the backup that has been
                        taken or found.
                      format: date-time
                      type: string
                  required:
                  - id
                  - stage
                  type: object
                type: array
              bootID:
                description: BootID names the running kernel, which nodes in containers
                  share.
                type: string
              conditions:
                description: Conditions are Ready and PoolsAccepted. A node that is
                  not Ready has no space.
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
              counted:
                description: |-
                  Counted says which volumes Pools already allows for: the first eight bytes
                  of the SHA-256 of each one's name, sorted.
                format: byte
                type: string
              disks:
                description: Disks are the node's disks.
                items:
                  description: DiskStatus is one disk of a node.
                  properties:
                    door:
                      description: Door is the one through which the disk is held.
                      enum:
                      - CSI
                      - DevicePlugin
                      - DRA
                      type: string
                    failing:
                      description: Failing says that it takes nothing new. Reason
                        says why.
                      type: boolean
                    holderUID:
                      description: HolderUID is the holder behind any other door,
                        once it is known.
                      type: string
                    id:
                      type: string
                    model:
                      type: string
                    path:
                      description: Path is empty for a disk that is not attached.
                      type: string
                    pool:
                      type: string
                    reason:
                      type: string
                    serial:
                      type: string
                    sizeBytes:
                      format: int64
                      type: integer
                    state:
                      description: State is as "berth disks" shows it.
                      type: string
                    type:
                      description: DiskType is a kind of medium.
                      enum:
                      - NVMe
                      - SSD
                      - HDD
                      type: string
                    volume:
                      description: Volume is the holder behind the CSI door.
                      type: string
                    worldwide:
                      description: |-
                        Worldwide says that the ID means the same disk on any machine. Otherwise it
                        does only among the nodes that have one BootID.
                      type: boolean
                  required:
                  - id
                  - sizeBytes
                  - state
                  type: object
                type: array
              drains:
                description: Drains answers the requests in the spec.
                items:
                  description: DrainStatus answers the DrainRequest with that ID.
                    The disk's own state shows how far its drain has come.
                  properties:
                    id:
                      type: string
                    refusal:
                      description: Refusal says why nothing was changed. It is empty
                        if the request was accepted.
                      type: string
                  required:
                  - id
                  type: object
                type: array
              findings:
                description: Findings are the first of the things that "berth check"
                  finds on the node.
                items:
                  description: Finding is one thing on a node that an operator should
                    look at.
                  properties:
                    problem:
                      type: string
                    subject:
                      description: Subject is such as "volume pvc-1", "disk wwid:naa.5"
                        or "pool fast".
                      type: string
                  required:
                  - problem
                  - subject
                  type: object
                type: array
              jobs:
                description: Jobs are the node's long work, as "berth jobs" shows
                  it. Their progress is brought up to date every few seconds.
                items:
                  description: JobStatus is a copy, wipe, drain, zeroing or read that
                    has not ended.
                  properties:
                    bytesPerSecond:
                      format: int64
                      type: integer
                    cancellable:
                      type: boolean
                    doneBytes:
                      description: DoneBytes of TotalBytes are done, lately at BytesPerSecond.
                        Each is unset while it is unknown.
                      format: int64
                      type: integer
                    id:
                      type: string
                    kind:
                      description: Kind is Snapshot, Clone, Restore, Move, Send, Verify,
                        Wipe, Drain, Zero or Read.
                      type: string
                    reason:
                      type: string
                    started:
                      format: date-time
                      type: string
                    state:
                      description: State is Queued, Running, Retrying or Unknown.
                        Reason explains the last two.
                      type: string
                    subject:
                      description: Subject is what it works on, such as "claim default/data".
                      type: string
                    totalBytes:
                      format: int64
                      type: integer
                  required:
                  - id
                  - kind
                  - started
                  - state
                  - subject
                  type: object
                type: array
              nodeName:
                description: NodeName is the node on which the agent runs.
                type: string
              orphans:
                description: Orphans are the volumes that have lost their Volume.
                  "berth check --repair" makes it again.
                items:
                  description: Orphan is a volume or snapshot that a node has, and
                    no Volume describes.
                  properties:
                    claimName:
                      type: string
                    claimNamespace:
                      type: string
                    class:
                      type: string
                    encrypted:
                      type: boolean
                    epoch:
                      description: Epoch counts the times that it has moved.
                      format: int64
                      type: integer
                    fsType:
                      description: FSType is unset for a raw block volume.
                      type: string
                    limits:
                      description: IOLimits caps what all pods together do to one
                        volume. Zero is no limit.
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
                    name:
                      type: string
                    pool:
                      type: string
                    sizeBytes:
                      format: int64
                      type: integer
                    snapshotTime:
                      description: SnapshotTime is set only in a snapshot, whose ClaimName
                        is its VolumeSnapshot's.
                      format: date-time
                      type: string
                    source:
                      description: Source is what it began as a copy of.
                      type: string
                  required:
                  - name
                  - pool
                  - sizeBytes
                  type: object
                type: array
              owners:
                description: |-
                  Owners is the agent's record of who has each whole disk, from which it
                  rebuilds a lost ledger.
                type: string
              pools:
                description: Pools is the space in each Pool.
                items:
                  description: PoolRoom is the space in one Pool on one node.
                  properties:
                    beneath:
                      description: Beneath lists, separated by spaces, the disks that
                        a file pool's filesystem lies on.
                      type: string
                    capacityBytes:
                      description: CapacityBytes is what the pool would have free
                        with no volumes.
                      format: int64
                      type: integer
                    disks:
                      description: Disks are a whole pool's free disks, or the space
                        on each of an lvm pool's.
                      items:
                        description: FreeDisk is a disk that a whole pool can give,
                          or the space on one of an lvm pool.
                        properties:
                          bytes:
                            format: int64
                            type: integer
                          id:
                            type: string
                          kept:
                            description: Kept means that it holds its last tenant's
                              data, so no claim gets it.
                            type: boolean
                          spread:
                            description: Spread lists, separated by spaces, the keys
                              of the spread claims that are on it.
                            type: string
                        required:
                        - bytes
                        - id
                        type: object
                      type: array
                    filesystem:
                      description: Filesystem is equal in the file pools that draw
                        on one filesystem.
                      type: string
                    filesystemBytes:
                      description: FilesystemBytes is what those pools have left between
                        them.
                      format: int64
                      type: integer
                    kind:
                      description: Kind is "file", "whole" or "lvm".
                      type: string
                    lvm:
                      description: LVM is set in an lvm pool.
                      properties:
                        span:
                          description: Span lets a volume take what it needs of several
                            disks.
                          type: boolean
                        stripes:
                          description: Stripes is the number of disks that each volume
                            takes an equal part of, or zero.
                          type: integer
                        unitBytes:
                          description: UnitBytes is what every size is rounded up
                            to a multiple of.
                          format: int64
                          type: integer
                      required:
                      - unitBytes
                      type: object
                    name:
                      type: string
                    problem:
                      description: Problem says why the pool can give nothing at all.
                      type: string
                    quotaBytes:
                      description: QuotaBytes is what a file pool's own size still
                        allows.
                      format: int64
                      type: integer
                    via:
                      description: Via lists the doors of a whole pool.
                      items:
                        description: Door is a Kubernetes API through which a pod
                          asks for a disk.
                        enum:
                        - CSI
                        - DevicePlugin
                        - DRA
                        type: string
                      type: array
                    warning:
                      description: Warning says why it gives less than it might.
                      type: string
                    wiping:
                      description: Wiping counts the disks, or deleted volumes, that
                        will be free once they are wiped.
                      type: integer
                  required:
                  - kind
                  - name
                  type: object
                type: array
              poolsDigest:
                description: PoolsDigest sums up the versions of all the cluster's
                  Pools that Disks allows for.
                type: string
              standbys:
                description: Standbys answers the orders in the spec.
                items:
                  description: StandbyStatus is what a node has of a standby. It lists
                    a copy that has no order too.
                  properties:
                    address:
                      type: string
                    damaged:
                      description: Damaged says that the copy has been found to differ
                        from what was sent. The next refresh repairs it.
                      type: boolean
                    epoch:
                      format: int64
                      type: integer
                    erased:
                      description: Erased answers an order to erase.
                      type: boolean
                    id:
                      type: string
                    journalPool:
                      type: string
                    key:
                      description: Key is this node's public key, Address where it
                        receives, and PeerKey the key that it lets in.
                      type: string
                    moment:
                      description: Moment is when the volume was as the copy is, by
                        the clock of the volume's node. It is unset until the first
                        refresh has ended.
                      format: date-time
                      type: string
                    peerKey:
                      type: string
                    pool:
                      description: Pool, JournalPool, SizeBytes and Epoch describe
                        the copy, on a node that has it.
                      type: string
                    reason:
                      description: Reason says why the node's last try has failed.
                        Refused says that the node has no room for the copy.
                      type: string
                    records:
                      description: Records is how many of the node's volumes the copy
                        and its journal are.
                      type: integer
                    refused:
                      type: boolean
                    sizeBytes:
                      format: int64
                      type: integer
                    volume:
                      type: string
                  required:
                  - id
                  type: object
                type: array
              summary:
                description: Summary is Pools in one line, for people.
                type: string
              transfers:
                description: Transfers answers the orders in the spec.
                items:
                  description: TransferStatus is what a node has of a transfer. It
                    lists a copy that has no order too.
                  properties:
                    address:
                      type: string
                    cancelled:
                      description: Cancelled says that it has Failed because an operator
                        has cancelled its job.
                      type: boolean
                    digest:
                      type: string
                    done:
                      description: Done is the step of its order, once that is a Commit,
                        Release or Undo which has been carried out.
                      enum:
                      - Copy
                      - Seal
                      - Commit
                      - Release
                      - Undo
                      type: string
                    doneBytes:
                      format: int64
                      type: integer
                    failed:
                      type: boolean
                    id:
                      type: string
                    key:
                      description: Key is this node's public key for the transfer,
                        and Address where it receives.
                      type: string
                    new:
                      description: TransferCopyStatus is a copy of a volume that a
                        transfer has made, sealed or left behind.
                      properties:
                        epoch:
                          format: int64
                          type: integer
                        kept:
                          description: Kept says why an old copy is not erased.
                          type: string
                        name:
                          description: Name is what the node calls it.
                          type: string
                        pool:
                          type: string
                        role:
                          description: Role is Incoming or Received for a new copy,
                            and Sealed or Retired for an old one.
                          type: string
                        volume:
                          type: string
                      required:
                      - name
                      - pool
                      - role
                      - volume
                      type: object
                    old:
                      description: Old and New are the copies that the node has, and
                        that cannot be staged.
                      properties:
                        epoch:
                          format: int64
                          type: integer
                        kept:
                          description: Kept says why an old copy is not erased.
                          type: string
                        name:
                          description: Name is what the node calls it.
                          type: string
                        pool:
                          type: string
                        role:
                          description: Role is Incoming or Received for a new copy,
                            and Sealed or Retired for an old one.
                          type: string
                        volume:
                          type: string
                      required:
                      - name
                      - pool
                      - role
                      - volume
                      type: object
                    open:
                      description: Open says that the new copy has its room, and can
                        be written.
                      type: boolean
                    peerKey:
                      description: PeerKey is the key that a receiving node lets in.
                      type: string
                    reason:
                      description: Reason says what the node waits for. With Retrying
                        it is a failure that is tried again, and with Failed one that
                        is final.
                      type: string
                    retrying:
                      type: boolean
                    sentBytes:
                      format: int64
                      type: integer
                    slow:
                      description: Slow says why the last pass may be long, or was.
                      type: string
                    stage:
                      description: Stage is Copying, CaughtUp, Sent or Failed, on
                        a node that sends.
                      type: string
                    totalBytes:
                      format: int64
                      type: integer
                  required:
                  - id
                  type: object
                type: array
              wipes:
                description: Wipes answers the requests in the spec.
                items:
                  description: WipeStatus answers the WipeRequest with that ID.
                  properties:
                    id:
                      type: string
                    message:
                      type: string
                    state:
                      description: WipeState is how far a WipeRequest has come.
                      type: string
                  required:
                  - id
                  - state
                  type: object
                type: array
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
