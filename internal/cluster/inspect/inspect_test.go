package inspect_test

import (
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model/placement"
)

func TestACopyMayAskForWhatItsSourceAskedForBeforeRounding(t *testing.T) {
	source := &v1alpha1.Volume{
		Spec:   v1alpha1.VolumeSpec{Node: "a", Pool: "lvm", Bytes: 10 * units.Mi},
		Status: v1alpha1.VolumeStatus{Phase: v1alpha1.VolumeReady, Size: new(resource.MustParse("12Mi")), UnitBytes: 4 * units.Mi},
	}
	clone, err := placement.Demand{Pool: "lvm", Bytes: source.Spec.Bytes}.From(inspect.Volume(source).Origin())
	if err != nil || clone.Size() != 12*units.Mi {
		t.Errorf("the copy has %d bytes, want 12Mi: %v", clone.Size(), err)
	}
}
