package nodecapacity_test

import (
	"flag"
	"fmt"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

var empty = placement.Node{ID: "n", Pools: []placement.Pool{
	{Name: "files", Kind: placement.File, CapacityBytes: units.Gi, QuotaBytes: units.Gi, FilesystemBytes: units.Ti},
	{Name: "disks", Kind: placement.Whole, Via: []v1alpha1.Door{v1alpha1.DoorCSI}, Disks: []placement.Disk{{ID: "a", Bytes: units.Gi}, {ID: "b", Bytes: 2 * units.Gi}}},
}}

func published(capacity placement.Node, counted ...string) *v1alpha1.NodeStorage {
	storage := &v1alpha1.NodeStorage{ObjectMeta: metav1.ObjectMeta{Name: capacity.ID}}
	storage.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}}
	nodecapacity.Publish(&storage.Status, capacity, counted)
	return storage
}

func volume(name, pool string, bytes int64) *v1alpha1.Volume {
	return &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VolumeSpec{Pool: pool, Bytes: bytes}}
}

func free(storage *v1alpha1.NodeStorage, pool string, volumes ...*v1alpha1.Volume) int64 {
	capacity, _ := nodecapacity.Capacity(storage, volumes).Pool(pool)
	return capacity.FreeBytes()
}

func TestAVolumeIsChargedOnceWhicheverObjectIsSeenFirst(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		_ = seed.Value.Set("1")
	}
	rapid.Check(t, func(t *rapid.T) {
		var volumes []*v1alpha1.Volume
		var counted []string
		capacity, want := empty, units.Gi
		for i, mebibytes := range rapid.SliceOfN(rapid.Int64Range(1, 50), 0, 20).Draw(t, "sizes") {
			v := volume(fmt.Sprint("pvc-", i), "files", mebibytes*units.Mi-1)
			v.Status.Phase = rapid.SampledFrom([]v1alpha1.VolumePhase{"", v1alpha1.VolumePending, v1alpha1.VolumeReady}).Draw(t, "phase")
			seen := rapid.SampledFrom([]string{"Volume", "NodeStorage", "both"}).Draw(t, "seen")
			if seen != "Volume" {
				capacity, counted = nodecapacity.Subtract(capacity, []placement.Demand{model.DemandOf(v)}), append(counted, v.Name)
			}
			if seen != "NodeStorage" {
				volumes = append(volumes, v)
			}
			want -= mebibytes * units.Mi
		}
		if got := free(published(capacity, counted...), "files", volumes...); got != want {
			t.Fatalf("%d bytes are free, want %d", got, want)
		}
	})
}

func TestAVolumeThatWillHoldNothingIsNotCharged(t *testing.T) {
	for name, edit := range map[string]func(*v1alpha1.Volume){
		"refused":   func(v *v1alpha1.Volume) { v.Status.Phase = v1alpha1.VolumeRefused },
		"lost":      func(v *v1alpha1.Volume) { v.Status.Phase = v1alpha1.VolumeLost },
		"erasing":   func(v *v1alpha1.Volume) { v.Spec.Erase = true },
		"forgotten": func(v *v1alpha1.Volume) { v.Spec.Forgotten = true },
		"too large": func(v *v1alpha1.Volume) { v.Spec.Bytes = units.Ti },
	} {
		v := volume("v", "files", units.Mi)
		edit(v)
		if got := free(published(empty), "files", v, volume("other", "files", 24*units.Mi)); got != 1000*units.Mi {
			t.Errorf("%s: %s is free", name, units.Bytes(got))
		}
	}
}

func TestAnUncountedVolumeTakesTheDiskThatItsAgentChose(t *testing.T) {
	storage, v := published(empty), volume("v", "disks", 1)
	v.Status.Disk = "b"
	if got := free(storage, "disks", v); got != units.Gi {
		t.Errorf("%s is free", units.Bytes(got))
	}
	if got := free(storage, "disks"); got != 3*units.Gi {
		t.Errorf("the NodeStorage was changed: %s is free", units.Bytes(got))
	}
}

func TestASilentNodeHasNoSpace(t *testing.T) {
	silent, unreported := published(empty), published(empty)
	silent.Status.Conditions[0].Status, unreported.Status.Conditions = metav1.ConditionUnknown, nil
	for _, storage := range []*v1alpha1.NodeStorage{silent, unreported, nil} {
		if got := free(storage, "files") + free(storage, "disks"); got != 0 || nodecapacity.Silence(storage) == "" {
			t.Errorf("%+v has %d bytes free", storage, got)
		}
	}
}
