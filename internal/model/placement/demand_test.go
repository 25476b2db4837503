package placement_test

import (
	"fmt"
	"maps"
	"math"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

func TestSizesRoundUpToWhatAFilesystemNeeds(t *testing.T) {
	for _, c := range []struct {
		fsType      string
		bytes, want int64
	}{
		{"", 0, units.Mi}, {"", units.Mi, units.Mi}, {"", units.Mi + 1, 2 * units.Mi}, {"", math.MaxInt64, placement.MaxBytes},
		{placement.Ext4, 1, 16 * units.Mi}, {placement.XFS, 1, 300 * units.Mi}, {placement.XFS, 1e9, 954 * units.Mi},
	} {
		if got := (placement.Demand{FSType: c.fsType, Bytes: c.bytes}).Size(); got != c.want {
			t.Errorf("%d bytes of %q round to %d, want %d", c.bytes, c.fsType, got, c.want)
		}
	}
}

func parse[T corev1.PersistentVolumeClaim | corev1.Pod](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestAClaimBecomesADemandOrSaysWhyNot(t *testing.T) {
	const small = "resources: {requests: {storage: 1Gi}}"
	fast := map[string]string{"pool": "fast"}
	for _, c := range []struct {
		spec       string
		parameters map[string]string
		want       string
	}{
		{small, fast, "pvc-u fast 1073741824 ext4"},
		{small + ", volumeMode: Block", fast, "pvc-u fast 1073741824  <nil>"},
		{small, map[string]string{"pool": "fast", placement.FSTypeParameter: "xfs"}, "1073741824 xfs"},
		{small, nil, "must name a Pool"},
		{small, map[string]string{"pool": "fast", "fsType": "xfs"}, `unknown parameter "fsType"`},
		{small, map[string]string{"pool": "fast", placement.FSTypeParameter: "vfat"}, "unsupported filesystem"},
		{small + ", accessModes: [ReadOnlyMany]", fast, "ReadOnlyMany needs a data source"},
		{small + ", accessModes: [ReadOnlyMany], volumeMode: Block, dataSource: {kind: PersistentVolumeClaim, name: a}", fast, "cannot be ReadOnlyMany"},
		{small + ", accessModes: [ReadWriteMany]", fast, "ReadWriteMany is not supported"},
		{small + ", dataSource: {kind: PersistentVolumeClaim, name: other}", fast, "ext4 <nil>"},
		{small + ", dataSource: {kind: PersistentVolumeClaim, name: later}", fast, "is not ready"},
		{small + ", dataSource: {kind: VolumeSnapshot, name: other}", fast, "apiGroup snapshot.storage.k8s.io"},
		{small + ", dataSourceRef: {kind: PersistentVolumeClaim, name: other, namespace: theirs}", fast, "another namespace"},
		{small, map[string]string{"pool": "fast", "encrypted": "yes"}, `"true" or "false"`},
		{small, map[string]string{"pool": "fast", "encrypted": "true"}, "needs \"csi.storage.k8s.io/node-stage-secret-name"},
		{small, map[string]string{"pool": "fast", "readIOPS": "1"}, "must be a number from 2"},
		{small, map[string]string{"pool": "fast", "writeBytesPerSecond": "1e999999999"}, "must be a number from 2"},
		{"resources: {requests: {storage: 1e30}}", fast, "above the largest volume"},
		{"resources: {requests: {storage: -1}}", fast, "negative"},
		{"resources: {requests: {storage: 1G}, limits: {storage: 1G}}", fast, "rounds up"},
	} {
		pvc := parse[corev1.PersistentVolumeClaim](t, "{metadata: {name: data, uid: u}, spec: {"+c.spec+"}}")
		d, err := placement.FromClaim(pvc, &storagev1.StorageClass{Provisioner: v1alpha1.CSIDriverName, Parameters: c.parameters}, sources)
		if got := fmt.Sprintln(d.Name, d.Pool, d.Bytes, d.FSType, err); !strings.Contains(got, c.want) {
			t.Errorf("{%s} with %v gives %q, want %q", c.spec, c.parameters, got, c.want)
		}
	}
}

func sources(source placement.DataSource) (placement.Origin, error) {
	if source.Name == "later" {
		return placement.Origin{}, placement.ErrSourcePending
	}
	return placement.Origin{Name: "pvc-other", Node: "b", Pool: "fast", SizeBytes: 1 << 30, FSType: placement.Ext4}, nil
}

func TestASnapshotFitsOnlyItsSourcesNodeAndTakesOfAFilePoolWhatItsDataDoes(t *testing.T) {
	origin, _ := sources(placement.DataSource{})
	request := placement.Request{Claims: []placement.Demand{placement.SnapshotOf(origin, "s", "")}}
	node := placement.Node{ID: "a", Pools: []placement.Pool{{Name: "fast", Kind: placement.File, QuotaBytes: 3 << 30, FilesystemBytes: 1 << 40}}}
	if _, err := placement.Fit(node, request); err == nil || !strings.Contains(err.Error(), `on node "b"`) {
		t.Errorf("on another node: %v", err)
	}
	node.ID = "b"
	for data, taken := range map[int64]int64{0: 1 << 20, 5<<20 + 1: 6 << 20, 2 << 30: 1 << 30} {
		request.Claims[0].DataBytes = data
		if plan, err := placement.Fit(node, request); err != nil || plan.Left.Pools[0].FreeBytes() != 3<<30-taken || plan.Volumes[0].SizeBytes != 1<<30 {
			t.Errorf("with %d bytes of data: %+v, %v", data, plan, err)
		}
	}
}

func TestACopyFitsADiskOfItsSourcesSizeAndNoSmallerOne(t *testing.T) {
	const size = 1000204886016 // It is not whole MiB.
	origin := placement.Origin{Name: "v", Pool: "disks", SizeBytes: size}
	clone, err := placement.Demand{Name: "clone", Pool: "disks", Bytes: size - 4096}.From(origin)
	node := placement.Node{Pools: []placement.Pool{{
		Name: "disks", Kind: placement.Whole, Via: []v1alpha1.Door{v1alpha1.DoorCSI}, Disks: []placement.Disk{{ID: "smaller", Bytes: size - 4096}, {ID: "same", Bytes: size}},
	}}}
	moved := placement.Demand{Name: "moved", Pool: "disks", Bytes: size, Incoming: placement.Incoming{Transfer: "t"}}
	for _, d := range []placement.Demand{clone, moved} {
		if plan, misfit := placement.Fit(node, placement.Request{Claims: []placement.Demand{d}}); err != nil || misfit != nil || plan.Volumes[0].Disk != "same" {
			t.Errorf("%s gets %+v: %v, %v", d.Name, plan.Volumes, err, misfit)
		}
	}
}

func TestInitContainersDisksAreReusedAndSidecarsAreNot(t *testing.T) {
	pod := parse[corev1.Pod](t, `
spec:
  initContainers:
  - {name: sidecar, restartPolicy: Always, resources: {limits: {disk.berth.io/a: 1}}}
  - {name: init, resources: {limits: {disk.berth.io/a: 2, disk.berth.io/b: 3}}}
  containers:
  - {name: one, resources: {limits: {disk.berth.io/a: 2, disk.berth.io/b: 1, cpu: 1}}}
  - {name: two, resources: {limits: {disk.berth.io/a: 1, disk.berth.io/c: 0}}}`)
	if got, want := placement.DisksByLimit(pod), map[string]int{"a": 4, "b": 3}; !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
