---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    controller-gen.kubebuilder.io/version: v0.23.0
    helm.sh/resource-policy: keep
  name: backuppolicies.berth.io
spec:
  group: berth.io
  names:
    categories:
    - berth
    kind: BackupPolicy
    listKind: BackupPolicyList
    plural: backuppolicies
    singular: backuppolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.schedule
      name: Schedule
      type: string
    - jsonPath: .status.claims
      name: Claims
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.repository
      name: Repository
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: BackupPolicy says which claims are backed up, where to and when.
          Deleting it erases no backup.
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
            description: BackupPolicySpec is what an administrator asks for.
            properties:
              claims:
                description: Claims selects the claims. Unset, it selects all.
                properties:
                  namespaces:
                    description: Namespaces are the only ones to look in. Unset, it
                      is all of them.
                    items:
                      maxLength: 63
                      type: string
                    maxItems: 1000
                    type: array
                  selector:
                    description: Selector matches the claims' labels. Unset, it matches
                      all.
                    properties:
                      matchExpressions:
                        description: matchExpressions is a list of label selector
                          requirements. The requirements are ANDed.
                        items:
                          description: |-
                            A label selector requirement is a selector that contains values, a key, and an operator that
                            relates the key and values.
                          properties:
                            key:
                              description: key is the label key that the selector
                                applies to.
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
                type: object
              hooks:
                description: Hooks are commands to run in the claims' pods. Only someone
                  who may exec in those can write a policy that has any.
                items:
                  description: BackupHook runs commands in a running pod, around the
                    moment that its backup shows.
                  properties:
                    after:
                      description: After runs once the moment is captured, or has
                        failed to be. If it fails, so does the Backup.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                    before:
                      description: Before is a program and its arguments. If it fails,
                        no backup is taken.
                      items:
                        type: string
                      maxItems: 256
                      type: array
                    container:
                      description: Container defaults to the first that has one of
                        the claims.
                      maxLength: 63
                      type: string
                    podSelector:
                      description: PodSelector limits it to matching pods. Unset,
                        it runs in each that uses one of the claims.
                      properties:
                        matchExpressions:
                          description: matchExpressions is a list of label selector
                            requirements. The requirements are ANDed.
                          items:
                            description: |-
                              A label selector requirement is a selector that contains values, a key, and an operator that
                              relates the key and values.
                            properties:
                              key:
                                description: key is the label key that the selector
                                  applies to.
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
                    timeoutSeconds:
                      description: TimeoutSeconds is how long each command may take.
                        The default is 60.
                      format: int32
                      maximum: 3600
                      minimum: 0
                      type: integer
                  type: object
                maxItems: 16
                type: array
              keep:
                description: Keep says which of each volume's backups are kept. The
                  default is all.
                properties:
                  daily:
                    description: Daily does the same for days, in the schedule's time
                      zone.
                    format: int32
                    minimum: 0
                    type: integer
                  hourly:
                    description: Hourly keeps the newest of each hour, for that many
                      hours that have one.
                    format: int32
                    minimum: 0
                    type: integer
                  last:
                    description: Last keeps that many of the newest.
                    format: int32
                    minimum: 0
                    type: integer
                  monthly:
                    description: Monthly does the same for months.
                    format: int32
                    minimum: 0
                    type: integer
                  weekly:
                    description: Weekly does the same for weeks, which begin on Monday.
                    format: int32
                    minimum: 0
                    type: integer
                  yearly:
                    description: Yearly does the same for years.
                    format: int32
                    minimum: 0
                    type: integer
                type: object
              repository:
                description: |-
                  Repository is s3:https://HOST/BUCKET/PATH, sftp://USER@HOST/PATH or a directory's
                  absolute path. Each namespace has a restic repository of its own below it.
                maxLength: 1024
                pattern: ^(s3:https?://[^@/]+/.+|sftp://[^@/:]+@[^@/]+/.+|/.+)$
                type: string
              schedule:
                description: Schedule is as in a CronJob. Unset, backups are taken
                  only when they are asked for.
                maxLength: 256
                type: string
              secretRef:
                description: SecretRef names the Secret that has the password, and
                  the credentials for S3 or SFTP.
                properties:
                  name:
                    description: name is unique within a namespace to reference a
                      secret resource.
                    type: string
                  namespace:
                    description: namespace defines the space within which the secret
                      name must be unique.
                    type: string
                type: object
                x-kubernetes-map-type: atomic
                x-kubernetes-validations:
                - message: set both name and namespace
                  rule: has(self.name) && has(self.__namespace__)
              snapshotPool:
                description: SnapshotPool is the Pool for the snapshot that a backup
                  is read from. The default is the volume's own, which cannot be a
                  whole disk's.
                maxLength: 63
                type: string
              suspend:
                description: Suspend stops the schedule, and the removal of old backups.
                type: boolean
              timeZone:
                description: TimeZone is that of Schedule and Keep. The default is
                  UTC.
                maxLength: 256
                type: string
            required:
            - repository
            - secretRef
            type: object
          status:
            description: BackupPolicyStatus says whether a policy can be carried out.
            properties:
              claims:
                description: Claims is how many it selects.
                format: int32
                type: integer
              conditions:
                description: Conditions holds Ready, which says whether the spec and
                  the Secret are sound. Only a backup reaches the repository.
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
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
