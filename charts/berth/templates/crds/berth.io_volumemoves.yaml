---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    controller-gen.kubebuilder.io/version: v0.23.0
    helm.sh/resource-policy: keep
  name: volumemoves.berth.io
spec:
  group: berth.io
  names:
    categories:
    - berth
    kind: VolumeMove
    listKind: VolumeMoveList
    plural: volumemoves
    shortNames:
    - bmove
    singular: volumemove
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.claimNamespace
      name: Namespace
      type: string
    - jsonPath: .spec.claimName
      name: Claim
      type: string
    - jsonPath: .status.sourceNode
      name: From
      type: string
    - jsonPath: .status.node
      name: To
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.progress
      name: Progress
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          VolumeMove takes a claim's volume to another node or pool. The data is copied while its pod runs, and the
          pod is evicted only for the last changes. Deleting the object cancels a move that is not committed yet.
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
            description: VolumeMoveSpec names a claim, or else a Volume.
            properties:
              bytesPerSecond:
                description: BytesPerSecond limits the copy until its pods are evicted.
                  It can be changed at any time. Zero is no limit.
                format: int64
                minimum: 0
                type: integer
              cancelled:
                description: Cancelled undoes the move, unless it is committed.
                type: boolean
              claimName:
                maxLength: 253
                minLength: 1
                type: string
              claimNamespace:
                description: ClaimNamespace and ClaimName name the claim. On the way
                  to another node, the other claims of its pods go with it.
                maxLength: 63
                minLength: 1
                type: string
              force:
                description: Force lets the move evict a pod that has no controller
                  to make it again.
                type: boolean
              node:
                description: |-
                  Node is the name or ID of the node to move to. Unset, it is the volume's own node if that
                  has the Pool and the volume is in another. Otherwise it is the emptiest node that will do.
                maxLength: 253
                type: string
              pool:
                description: Pool is the Pool to move to. The default is the one that
                  the volume is in.
                maxLength: 63
                type: string
              promote:
                description: Promote copies nothing, and makes the volumes' standbys
                  the volumes.
                properties:
                  sourceIsOff:
                    description: SourceIsOff is an operator's word that the volumes'
                      node is off. Without it, that Node must have the taint node.kubernetes.io/out-of-service.
                    type: boolean
                type: object
              volume:
                description: Volume names a snapshot, or a volume that has no claim.
                maxLength: 253
                minLength: 1
                type: string
            type: object
            x-kubernetes-validations:
            - message: set either claimNamespace and claimName, or volume
              rule: has(self.claimName) == has(self.claimNamespace) && has(self.claimName)
                != has(self.volume)
            - message: 'what moves cannot change: make another VolumeMove'
              rule: has(self.claimNamespace) == has(oldSelf.claimNamespace) && (!has(self.claimNamespace)
                || self.claimNamespace == oldSelf.claimNamespace) && has(self.claimName)
                == has(oldSelf.claimName) && (!has(self.claimName) || self.claimName
                == oldSelf.claimName) && has(self.volume) == has(oldSelf.volume) &&
                (!has(self.volume) || self.volume == oldSelf.volume)
            - message: 'where it moves to cannot change: make another VolumeMove'
              rule: has(self.node) == has(oldSelf.node) && (!has(self.node) || self.node
                == oldSelf.node) && has(self.pool) == has(oldSelf.pool) && (!has(self.pool)
                || self.pool == oldSelf.pool)
            - message: a cancelled move stays cancelled
              rule: self.?cancelled.orValue(false) || !oldSelf.?cancelled.orValue(false)
            - message: 'promote cannot be added or removed: make another VolumeMove'
              rule: has(self.promote) == has(oldSelf.promote)
            - message: 'a standby is promoted in its own pool: unset pool'
              rule: '!has(self.promote) || !has(self.pool)'
          status:
            description: VolumeMoveStatus is the controller's record of a move.
            properties:
              conditions:
                description: Conditions has Complete or Failed, once the move has
                  ended.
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
              cutoverTime:
                description: CutoverTime is when it began to evict, and OutcomeTime
                  when its outcome was decided.
                format: date-time
                type: string
              doneBytes:
                description: DoneBytes of TotalBytes have been read, and SentBytes
                  of those had to be sent. Progress is that as a percentage.
                format: int64
                type: integer
              message:
                description: Message says what the move waits for, or why it has failed.
                type: string
              node:
                type: string
              notes:
                description: Notes say which snapshots stay behind and why, and what
                  makes the pause longer.
                items:
                  type: string
                type: array
              outcome:
                description: Outcome is set once. A move that is Committed and has
                  Failed has moved its volumes, and kept an old copy that the Message
                  explains.
                enum:
                - Committed
                - Aborted
                type: string
              outcomeTime:
                format: date-time
                type: string
              phase:
                description: MovePhase is how far a move has come.
                enum:
                - Pending
                - Copying
                - CuttingOver
                - Finishing
                - Undoing
                - Succeeded
                - Failed
                type: string
              pods:
                description: Pods are those that used the volumes when the move was
                  planned, or when it evicted them.
                items:
                  description: MovingPod is a pod that a move evicts.
                  properties:
                    name:
                      type: string
                    namespace:
                      type: string
                    uid:
                      description: |-
                        UID is a type that holds unique ID values, including UUIDs.  Because we
                        don't ONLY use UUIDs, this is an alias to string.  Being a type captures
                        intent and helps make sure that UIDs and names do not get conflated.
                      type: string
                  required:
                  - name
                  - namespace
                  - uid
                  type: object
                type: array
              progress:
                type: string
              sentBytes:
                format: int64
                type: integer
              sourceNode:
                description: SourceNode and Node are the IDs of the nodes that it
                  moves from and to.
                type: string
              totalBytes:
                format: int64
                type: integer
              volumes:
                description: Volumes are all that move together.
                items:
                  description: MovingVolume is one volume or snapshot of a move.
                  properties:
                    claimName:
                      type: string
                    claimNamespace:
                      description: ClaimNamespace, ClaimName and ClaimUID are unset
                        unless a claim is bound to it.
                      type: string
                    claimUID:
                      description: |-
                        UID is a type that holds unique ID values, including UUIDs.  Because we
                        don't ONLY use UUIDs, this is an alias to string.  Being a type captures
                        intent and helps make sure that UIDs and names do not get conflated.
                      type: string
                    digest:
                      type: string
                    epoch:
                      format: int64
                      type: integer
                    moment:
                      format: date-time
                      type: string
                    name:
                      type: string
                    persistentVolumes:
                      description: PersistentVolumes are the names of those that refer
                        to it.
                      items:
                        type: string
                      type: array
                    pool:
                      description: Pool and Epoch are what it has once it has moved.
                      type: string
                    replacing:
                      description: Replacing is the JSON of a PersistentVolume that
                        is being deleted and made again, since its node cannot be
                        edited.
                      type: string
                    sizeBytes:
                      format: int64
                      type: integer
                    snapshot:
                      type: boolean
                    standby:
                      description: Standby is the ID of the copy that is promoted,
                        and Moment when the volume was as that is.
                      type: string
                    switched:
                      description: Switched says that its new node has made the new
                        copy the volume, so that the old one can go.
                      type: boolean
                    transfer:
                      description: Transfer is the ID of its TransferOrders, and Digest
                        sums up what was copied.
                      type: string
                  required:
                  - epoch
                  - name
                  - pool
                  - sizeBytes
                  - transfer
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
            type: object
            x-kubernetes-validations:
            - message: the outcome of a move cannot change
              rule: '!has(oldSelf.outcome) || has(self.outcome) && self.outcome ==
                oldSelf.outcome'
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
