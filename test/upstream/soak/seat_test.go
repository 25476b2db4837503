package soak_test

import (
	"fmt"
	"strings"
)

const (
	// diskBytes is the size of every disk and volume.
	diskBytes = 16 << 20

	filePool, wholePool = "files", "disks"
	// sparePool has no class. Volumes only move there.
	sparePool = "spare"
)

// pools is what every system has besides its pods. HERE is each node's own directory.
const pools = `---
{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: files}, spec: {file: {directory: HERE/pool, size: 256Mi}}}
---
{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: spare}, spec: {file: {directory: HERE/pool-spare, size: 256Mi}}}
---
{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: disks},
  spec: {disks: {paths: ['HERE/disk-*']}, whole: {via: [CSI, DevicePlugin, DRA], afterUse: Wipe}}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: files}, provisioner: csi.berth.io, volumeBindingMode: WaitForFirstConsumer, parameters: {pool: files}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: disks}, provisioner: csi.berth.io, volumeBindingMode: WaitForFirstConsumer, parameters: {pool: disks}}
---
{apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, metadata: {name: disk},
  spec: {spec: {devices: {requests: [{name: disk, exactly: {deviceClassName: disk.berth.io}}]}}}}`

// door is one way to ask for storage.
type door struct {
	name string
	// class and mode are a claim's. The other doors have none.
	class, mode string
	// pod and container are added to the manifest, and path is where the tenant finds what it asked for.
	pod, container, path string
}

const (
	// Only a privileged tenant can trim its filesystem, or leave a mount behind in it.
	mounted  = `securityContext: {privileged: true}, volumeMounts: [{name: journal, mountPath: /journal}, {name: data, mountPath: /data, mountPropagation: Bidirectional}]`
	bare     = `volumeMounts: [{name: journal, mountPath: /journal}], `
	attached = bare + `volumeDevices: [{name: data, devicePath: /dev/data}]`
)

// claimSeats is how many of the doors, from the first, have a claim.
const claimSeats = 4

var doors = []door{
	{name: "file-fs", class: filePool, mode: "Filesystem", container: mounted, path: "/data"},
	{name: "file-raw", class: filePool, mode: "Block", container: attached, path: "/dev/data"},
	{name: "whole-fs", class: wholePool, mode: "Filesystem", container: mounted, path: "/data"},
	{name: "whole-raw", class: wholePool, mode: "Block", container: attached, path: "/dev/data"},
	{name: "limit", container: bare + `resources: {limits: {disk.berth.io/disks: 1}}`, path: "$BERTH_DISKS"},
	{name: "dra", pod: `resourceClaims: [{name: disk, resourceClaimTemplateName: disk}],`, container: bare + `resources: {claims: [{name: disk}]}`, path: "$BERTH_DISKS_DISK"},
}

// seat is a place for one pod at a time, at one door.
type seat struct {
	door
	// pods and claims count those that it has had. Their names are never used again.
	pods, claims int
	// orders are the changes that the system has yet to accept, in turn.
	orders []order
	// batch is set while the first of them are being given, and refusal is why the last batch ended early.
	batch   chan progress
	refusal error
	// move is its claim's, until that is judged, and unsettled is why it could not be yet.
	move      *move
	unsettled error
	// evictable says that it has had a move since the last rest.
	evictable bool
}

// order can be given again after it has failed.
type order func() error

func (s *seat) podName() string   { return fmt.Sprint(s.name, "-", s.pods) }
func (s *seat) claimName() string { return fmt.Sprint(s.name, "-claim-", s.claims) }

// owner names whose data the pod writes.
func (s *seat) owner() string {
	if s.class == "" {
		return s.podName()
	}
	return s.claimName()
}

// manifests returns the pod, and its claim if it has one.
func (s *seat) manifests(scheduler, journalDir, under string) string {
	var text strings.Builder
	var volume string
	if s.class != "" {
		volume = fmt.Sprintf(`, {name: data, persistentVolumeClaim: {claimName: %s}}`, s.claimName())
		fmt.Fprintf(&text, `---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s},
  spec: {storageClassName: %s, volumeMode: %s, accessModes: [ReadWriteOnce], resources: {requests: {storage: %d}}}}
`, s.claimName(), s.class, s.mode, diskBytes)
	}
	fmt.Fprintf(&text, `---
{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {schedulerName: %s, automountServiceAccountToken: false, terminationGracePeriodSeconds: 5, %s
  volumes: [{name: journal, hostPath: {path: %q}}%s],
  containers: [{name: tenant, image: %s, args: [-pod=%[1]s, -owner=%[7]s, %q, %q], %s}]}}
`, s.podName(), scheduler, s.pod, journalDir, volume, tenantImage, s.owner(), "-path="+s.path, "-under="+under, s.container)
	return text.String()
}
