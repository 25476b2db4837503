---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    controller-gen.kubebuilder.io/version: v0.23.0
    helm.sh/resource-policy: keep
  name: backups.berth.io
spec:
  group: berth.io
  names:
    categories:
    - berth
    kind: Backup
    listKind: BackupList
    plural: backups
    shortNames:
    - bbackup
    singular: backup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.claimName
      name: Claim
      type: string
    - jsonPath: .status.policy
      name: Policy
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.time
      name: Taken
      type: date
    - jsonPath: .status.id
      name: ID
      priority: 1
      type: string
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: |-
          Backup is one backup of a pod's claims. A claim restores from it by naming it in
          its dataSourceRef. Deleting the object cancels one that is under way, and erases none.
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
            description: BackupSpec asks for a new backup, or names one that the repository
              has.
            properties:
              claimName:
                description: ClaimName is the claim to back up now. Those of its pods'
                  other claims that the policy selects go with it.
                maxLength: 253
                minLength: 1
                type: string
              id:
                description: ID is that of a backup in this namespace's repository,
                  as berth backup list shows it.
                pattern: ^[0-9a-f]{16}$
                type: string
              policy:
                description: Policy is the BackupPolicy. It may be left out if only
                  one would do.
                maxLength: 253
                type: string
            type: object
            x-kubernetes-validations:
            - message: 'a Backup cannot change: make another'
              rule: self == oldSelf
            - message: set either claimName or id
              rule: has(self.claimName) != has(self.id)
          status:
            description: BackupStatus is the record of a backup.
            properties:
              agentKey:
                format: byte
                type: string
              claims:
                items:
                  description: BackupClaim is one claim of a backup, with all that
                    making it again takes. The repository has it too.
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
                      description: RequestBytes is what the claim asked for, and SizeBytes
                        what its volume had.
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
                      description: Unused says that no pod had mounted it yet, and
                        Unformatted that it is encrypted and had never been given
                        its key.
                      type: boolean
                    usedBytes:
                      description: UsedBytes is the space that its files take, and
                        AddedBytes what the repository has grown by.
                      format: int64
                      type: integer
                    volume:
                      type: string
                  required:
                  - name
                  - volume
                  type: object
                type: array
              conditions:
                description: Conditions has Complete or Failed, once it has ended.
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
              hooksDue:
                description: HooksDue says that the commands after it have yet to
                  run.
                type: boolean
              id:
                type: string
              message:
                description: Message says what it waits for, or why it has failed.
                type: string
              node:
                description: Node is the ID of the node that does the work, and AgentKey
                  tells that run of its agent from others.
                type: string
              phase:
                description: BackupPhase is how far a backup has come.
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
                - Expired
                type: string
              policy:
                description: Policy and Repository say where it is, and ID what it
                  is called there.
                type: string
              repository:
                type: string
              time:
                description: Time is the moment that it shows.
                format: date-time
                type: string
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
