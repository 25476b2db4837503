//go:build root

package standalone

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

// loseBinding leaves the claim data as a repair does that has saved it without its PersistentVolume.
func loseBinding(t *testing.T, n *Node) (volume string) {
	if err := n.store.Update(func(objects store.Objects) error {
		claim, _ := store.Get[*corev1.PersistentVolumeClaim](objects, "default", "data")
		volume = claim.Spec.VolumeName
		objects.Delete(store.KeyFor[*corev1.PersistentVolume]("", volume))
		dropHalves(objects)
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	return volume
}

func wantRetained(t *testing.T, n *Node, volume string) {
	t.Helper()
	outcomes, err := n.Delete(t.Context(), routes.Deletion{Keys: []manifest.Key{store.KeyFor[*corev1.PersistentVolumeClaim]("default", "data")}, Erase: true})
	if _, gone := n.agent.Volumes.Get(volume); err != nil || gone != nil || !strings.Contains(outcomes[0].Done, "berth delete volume "+volume) {
		t.Errorf("deleting the claim gave %v (%v), and its volume %v", outcomes, err, gone)
	}
}

func TestAClaimThatLostItsBindingLeavesTheVolumeThatAnotherTookUp(t *testing.T) {
	n := lvmNode(t)
	volume := loseBinding(t, n)
	if err := applyText(t, n, strings.NewReplacer("name: data", "name: second", "spec: {", "spec: {volumeName: "+volume+", ").Replace(rawClaim("16Mi"))); err != nil {
		t.Fatal(err)
	}
	wantRetained(t, n, volume)
	if holder := boundClaim(volume, n.store.Snapshot()); holder == nil || holder.Name != "second" {
		t.Errorf("the volume is bound to %v", holder)
	}
}

func TestDeletingAClaimThatHasYetToGetItsVolumeBackSaysThatItStays(t *testing.T) {
	n := lvmNode(t)
	volume := loseBinding(t, n)
	if err := n.store.Update(func(objects store.Objects) error {
		objects.Delete(store.KeyFor[*corev1.PersistentVolumeClaim]("default", "data"))
		return nil
	}); err != nil {
		t.Fatal(err)
	}
	// The default class waits for a pod.
	if err := applyText(t, n, strings.Replace(rawClaim("16Mi"), "storageClassName: fast, ", "", 1)); err != nil {
		t.Fatal(err)
	}
	wantRetained(t, n, volume)
}
