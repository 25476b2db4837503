package model_test

import (
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"

	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

func TestACopyMayAskForWhatItsSourceAskedForBeforeRounding(t *testing.T) {
	source := &v1alpha1.Volume{
		Spec:   v1alpha1.VolumeSpec{Node: "a", Pool: "lvm", Bytes: 10 * units.Mi},
		Status: v1alpha1.VolumeStatus{Phase: v1alpha1.VolumeReady, Size: new(resource.MustParse("12Mi")), UnitBytes: 4 * units.Mi},
	}
	clone, err := placement.Demand{Pool: "lvm", Bytes: source.Spec.Bytes}.From(model.VolumeOf(source).Origin())
	if err != nil || clone.Size() != 12*units.Mi {
		t.Errorf("the copy has %d bytes, want 12Mi: %v", clone.Size(), err)
	}
}

// filled returns a value in which no field is zero, and no two texts or numbers are equal.
func filled[T any]() (value T) {
	var count int64
	var fill func(v reflect.Value)
	fill = func(v reflect.Value) {
		count++
		switch {
		case v.Type() == reflect.TypeFor[time.Time]():
			v.Set(reflect.ValueOf(time.Unix(count, 0).UTC()))
		case v.Kind() == reflect.Struct:
			for _, field := range v.Fields() {
				fill(field)
			}
		case v.Kind() == reflect.String:
			v.SetString(string(rune('A' + count)))
		case v.Kind() == reflect.Bool:
			v.SetBool(true)
		case v.CanUint():
			v.SetUint(uint64(count))
		default:
			v.SetInt(count * units.Gi)
		}
	}
	fill(reflect.ValueOf(&value).Elem())
	return value
}

// wantKept fails for each field that a conversion has lost, unless it is among those that are meant to stay behind.
func wantKept[T any](t *testing.T, got, want T, behind ...string) {
	t.Helper()
	for f := range reflect.TypeFor[T]().Fields() {
		a, b := reflect.ValueOf(got).FieldByIndex(f.Index).Interface(), reflect.ValueOf(want).FieldByIndex(f.Index).Interface()
		if !slices.Contains(behind, f.Name) && !reflect.DeepEqual(a, b) {
			t.Errorf("%T.%s came back as %v, not %v: convert it in forms.go, or list it here", want, f.Name, a, b)
		}
	}
}

func storageOf(node string) *v1alpha1.NodeStorage {
	return &v1alpha1.NodeStorage{ObjectMeta: metav1.ObjectMeta{Name: node}}
}

func TestEveryFieldOfADemandReachesItsNode(t *testing.T) {
	for _, snapshot := range []bool{false, true} {
		d := filled[placement.Demand]()
		d.Snapshot = snapshot
		// The node is chosen by then, and chooses the disks and measures a source itself.
		wantKept(t, model.DemandOf(model.ObjectFor(d, storageOf("a"))), d, "SourceNode", "On", "Incoming", "DataBytes", "SectorBytes")
	}
}

func TestEveryFieldOfASpecComesFromTheDemandOrIsSetLater(t *testing.T) {
	d := filled[placement.Demand]()
	d.Snapshot = false
	spec := reflect.ValueOf(model.ObjectFor(d, storageOf("a")).Spec)
	later := []string{"Snapshot", "GrowBytes", "BoundBy", "Group", "Published", "Erase", "Forgotten", "Cancelled", "Epoch", "Move", "Standby", "Rollback"}
	for f := range spec.Type().Fields() {
		if spec.FieldByIndex(f.Index).IsZero() && !slices.Contains(later, f.Name) {
			t.Errorf("VolumeSpec.%s is not set: set it in ObjectFor, or list it here", f.Name)
		}
	}
}

func TestEveryFieldOfAVolumeSurvivesTheLossOfItsObject(t *testing.T) {
	for _, snapshot := range []bool{false, true} {
		v := filled[model.Volume]()
		if !snapshot {
			v.SnapshotTime = time.Time{}
		}
		object := model.Adopted(storageOf(v.Node), v.Orphan())
		v.SetStatus(&object.Status)
		// The node reports the first four as they change, and keeps the rest to itself.
		wantKept(t, model.VolumeOf(object), v, "State", "Reason", "UsedBytes", "Disk", "Rebuilt", "Rebinding", "FillDue", "Role", "Transfer", "Of",
			"Standby", "LastBackup", "RollingBackTo", "RollbackID")
	}
}

func TestAPersistentVolumeNamesItsVolumeClaimKeyAndNode(t *testing.T) {
	v := model.Volume{Name: "pvc-1", ClaimNamespace: "shop", ClaimName: "data", Class: "safe", Pool: "fast", Node: "a", SizeBytes: units.Gi}
	pv := v.PersistentVolume(&storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: "safe"},
		Parameters: map[string]string{placement.SecretNameParameter: "${pvc.name}-key", placement.SecretNamespaceParameter: "${pvc.namespace}"},
	})
	pv.Spec.NodeAffinity = v.NodeAffinity()
	if spec := pv.Spec; spec.CSI.VolumeHandle != "pvc-1" || *spec.CSI.NodeStageSecretRef != (corev1.SecretReference{Namespace: "shop", Name: "data-key"}) ||
		spec.ClaimRef.Name != "data" || *spec.VolumeMode != corev1.PersistentVolumeBlock || spec.Capacity.Storage().String() != "1Gi" ||
		spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain || model.NodeOf(pv) != "a" {
		t.Errorf("got %v", pv)
	}
}
