{{- /*
Kubernetes' snapshot API, in short: the snapshot controller checks what these schemas leave
open. Upstream's own CRDs can be applied over them. They outlast the chart.
Takes (list KIND PLURAL SHORT-NAME SCOPE).
*/}}
{{- define "berth.snapshotCRD" -}}
{{- $group := ternary "groupsnapshot.storage.k8s.io" "snapshot.storage.k8s.io" (hasPrefix "VolumeGroup" (index . 0)) -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ index . 1 }}.{{ $group }}
  annotations:
    api-approved.kubernetes.io: unapproved, an abridged schema from berth's chart
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: {{ $group }}
  names: {kind: {{ index . 0 }}, plural: {{ index . 1 }}, shortNames: [{{ index . 2 }}]}
  scope: {{ index . 3 }}
  versions:
    - name: v1
      served: true
      storage: true
{{- end }}

{{- if .Values.snapshots.install }}
{{ include "berth.snapshotCRD" (list "VolumeSnapshotClass" "volumesnapshotclasses" "vsclass" "Cluster") }}
      additionalPrinterColumns:
        - {name: Driver, type: string, jsonPath: .driver}
        - {name: DeletionPolicy, type: string, jsonPath: .deletionPolicy}
      schema:
        openAPIV3Schema:
          type: object
          required: [driver, deletionPolicy]
          properties:
            driver: {type: string}
            deletionPolicy: {type: string, enum: [Delete, Retain]}
            parameters: {type: object, additionalProperties: {type: string} }
---
{{ include "berth.snapshotCRD" (list "VolumeSnapshot" "volumesnapshots" "vs" "Namespaced") }}
      subresources: {status: {} }
      additionalPrinterColumns:
        - {name: ReadyToUse, type: boolean, jsonPath: .status.readyToUse}
        - {name: SourcePVC, type: string, jsonPath: .spec.source.persistentVolumeClaimName}
        - {name: RestoreSize, type: string, jsonPath: .status.restoreSize}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [source]
              properties:
                volumeSnapshotClassName: {type: string, minLength: 1}
                source:
                  type: object
                  minProperties: 1
                  maxProperties: 1
                  x-kubernetes-validations: [{rule: self == oldSelf, message: the source cannot change}]
                  properties:
                    persistentVolumeClaimName: {type: string}
                    volumeSnapshotContentName: {type: string}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
{{ include "berth.snapshotCRD" (list "VolumeSnapshotContent" "volumesnapshotcontents" "vsc" "Cluster") }}
      subresources: {status: {} }
      additionalPrinterColumns:
        - {name: ReadyToUse, type: boolean, jsonPath: .status.readyToUse}
        - {name: Driver, type: string, jsonPath: .spec.driver}
        - {name: Namespace, type: string, jsonPath: .spec.volumeSnapshotRef.namespace}
        - {name: VolumeSnapshot, type: string, jsonPath: .spec.volumeSnapshotRef.name}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [driver, deletionPolicy, source, volumeSnapshotRef]
              properties:
                driver: {type: string}
                deletionPolicy: {type: string, enum: [Delete, Retain]}
                sourceVolumeMode: {type: string}
                volumeSnapshotClassName: {type: string}
                volumeSnapshotRef: {type: object, additionalProperties: {type: string} }
                source:
                  type: object
                  minProperties: 1
                  maxProperties: 1
                  x-kubernetes-validations: [{rule: self == oldSelf, message: the source cannot change}]
                  properties:
                    volumeHandle: {type: string}
                    snapshotHandle: {type: string}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
{{ include "berth.snapshotCRD" (list "VolumeGroupSnapshotClass" "volumegroupsnapshotclasses" "vgsclass" "Cluster") }}
      additionalPrinterColumns:
        - {name: Driver, type: string, jsonPath: .driver}
        - {name: DeletionPolicy, type: string, jsonPath: .deletionPolicy}
      schema:
        openAPIV3Schema:
          type: object
          required: [driver, deletionPolicy]
          properties:
            driver: {type: string}
            deletionPolicy: {type: string, enum: [Delete, Retain]}
            parameters: {type: object, additionalProperties: {type: string} }
---
{{ include "berth.snapshotCRD" (list "VolumeGroupSnapshot" "volumegroupsnapshots" "vgs" "Namespaced") }}
      subresources: {status: {} }
      additionalPrinterColumns:
        - {name: ReadyToUse, type: boolean, jsonPath: .status.readyToUse}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [source]
              properties:
                volumeGroupSnapshotClassName: {type: string, minLength: 1}
                source:
                  type: object
                  minProperties: 1
                  maxProperties: 1
                  x-kubernetes-validations: [{rule: self == oldSelf, message: the source cannot change}]
                  properties:
                    volumeGroupSnapshotContentName: {type: string}
                    selector:
                      type: object
                      properties:
                        matchLabels: {type: object, additionalProperties: {type: string} }
                        matchExpressions:
                          type: array
                          items:
                            type: object
                            required: [key, operator]
                            properties:
                              key: {type: string}
                              operator: {type: string}
                              values: {type: array, items: {type: string} }
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
{{ include "berth.snapshotCRD" (list "VolumeGroupSnapshotContent" "volumegroupsnapshotcontents" "vgsc" "Cluster") }}
      subresources: {status: {} }
      additionalPrinterColumns:
        - {name: ReadyToUse, type: boolean, jsonPath: .status.readyToUse}
        - {name: Driver, type: string, jsonPath: .spec.driver}
        - {name: Namespace, type: string, jsonPath: .spec.volumeGroupSnapshotRef.namespace}
        - {name: VolumeGroupSnapshot, type: string, jsonPath: .spec.volumeGroupSnapshotRef.name}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [driver, deletionPolicy, source, volumeGroupSnapshotRef]
              properties:
                driver: {type: string}
                deletionPolicy: {type: string, enum: [Delete, Retain]}
                volumeGroupSnapshotClassName: {type: string}
                volumeGroupSnapshotRef: {type: object, additionalProperties: {type: string} }
                source:
                  type: object
                  minProperties: 1
                  maxProperties: 1
                  x-kubernetes-validations: [{rule: self == oldSelf, message: the source cannot change}]
                  properties:
                    volumeHandles: {type: array, items: {type: string} }
                    groupSnapshotHandles:
                      type: object
                      required: [volumeGroupSnapshotHandle, volumeSnapshotHandles]
                      properties:
                        volumeGroupSnapshotHandle: {type: string}
                        volumeSnapshotHandles: {type: array, items: {type: string} }
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
{{- end }}
