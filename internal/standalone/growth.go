package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/standalone/store"
)

// outgrown says whether a claim asks for more than its volume has.
func outgrown(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Status.Phase == corev1.ClaimBound && claim.Spec.Resources.Requests.Storage().Cmp(*claim.Status.Capacity.Storage()) > 0
}

// fitGrowth returns the space that is left once a bound claim has the size that it asks for.
func (p *placer) fitGrowth(claim *corev1.PersistentVolumeClaim) (placement.Node, error) {
	capacity := p.capacity
	if !outgrown(claim) {
		return capacity, nil
	}
	if class, err := p.machine.classOf(claim, p.objects); err != nil {
		return capacity, err
	} else if !ptr.Deref(class.AllowVolumeExpansion, false) {
		return capacity, fmt.Errorf("StorageClass %q does not let claims grow; give it allowVolumeExpansion: true", class.Name)
	}
	volume, err := p.find(claim.Spec.VolumeName)
	if err = cmp.Or(err, p.find.checkRecord(claim)); err != nil {
		return capacity, err
	}
	demand := placement.Demand{
		Name: volume.Name, ClaimName: claim.Name, Pool: volume.Pool,
		Bytes: placement.Quantity(*claim.Spec.Resources.Requests.Storage()), LimitBytes: placement.Quantity(*claim.Spec.Resources.Limits.Storage()),
	}
	if err := demand.CheckSize(); err != nil {
		return capacity, err
	}
	return p.view.FitGrowth(capacity, demand)
}

// growBeforeStoring grows the volumes of the changed claims, so that a size which
// the pool turns out to refuse is never stored. Any other failure is for growClaims.
func (n *Node) growBeforeStoring(ctx context.Context, changed []manifest.Object) error {
	for _, object := range changed {
		if claim, ok := object.(*corev1.PersistentVolumeClaim); ok && outgrown(claim) {
			if err := n.grow(ctx, claim); errors.Is(err, model.ErrOutOfRange) {
				return err
			}
		}
	}
	return nil
}

// growClaims grows the volumes that their claims have outgrown, and notes those that a move has made larger.
func (n *Node) growClaims(ctx context.Context) (err error) {
	for _, claim := range store.List[*corev1.PersistentVolumeClaim](n.store.Snapshot()) {
		if outgrown(claim) && claim.DeletionTimestamp == nil {
			err = errors.Join(err, n.grow(ctx, claim.DeepCopy()))
		} else if v, _ := n.agent.Volumes.Get(claim.Spec.VolumeName); v.Epoch > 0 && v.SizeBytes > placement.Quantity(*claim.Status.Capacity.Storage()) {
			err = errors.Join(err, n.storeCapacity(claim, v))
		}
	}
	return err
}

// grow gives a claim the capacity that it asks for, here and in the store.
func (n *Node) grow(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if n.isBeingCopied(manifest.KeyOf(claim)) {
		return fmt.Errorf("claim %s grows once it has been copied", claim.Name)
	}
	volume, err := n.agent.Volumes.Expand(ctx, claim.Spec.VolumeName, placement.Quantity(*claim.Spec.Resources.Requests.Storage()), 0)
	if err != nil {
		return fmt.Errorf("grow claim %s: %w", claim.Name, err)
	}
	n.log.Info("grew a volume to "+units.Bytes(volume.SizeBytes), "claim", claim.Namespace+"/"+claim.Name)
	claim.Status.Capacity = volume.Capacity()
	return n.storeCapacity(claim, volume)
}

func (n *Node) storeCapacity(claim *corev1.PersistentVolumeClaim, volume model.Volume) error {
	return n.store.Edit(func(objects store.Objects) {
		if stored, ok := store.Get[*corev1.PersistentVolumeClaim](objects, claim.Namespace, claim.Name); ok {
			stored = stored.DeepCopy()
			stored.Status.Capacity = volume.Capacity()
			objects.Put(stored)
		}
		if persistent, ok := store.Get[*corev1.PersistentVolume](objects, "", volume.Name); ok {
			persistent = persistent.DeepCopy()
			persistent.Spec.Capacity = volume.Capacity()
			objects.Put(persistent)
		}
	})
}

// storageWarnings says what is amiss with the claims among items.
func (n *Node) storageWarnings(items store.Items) (warnings []string) {
	objects := n.store.Snapshot()
	for _, key := range items.Keys() {
		if object, ok := objects.At(key).(*corev1.PersistentVolumeClaim); ok {
			ailments, _ := n.agent.View().Health(object.Spec.VolumeName) // An unbound claim has none.
			for _, ailment := range ailments {
				warnings = append(warnings, fmt.Sprintf("claim %s: %s", key.Name, ailment.Message))
			}
		}
	}
	return warnings
}

// checkGrown fails if a claim among items has less than it asks for.
func (n *Node) checkGrown(items store.Items) (err error) {
	objects := n.store.Snapshot()
	for _, key := range items.Keys() {
		if claim, ok := objects.At(key).(*corev1.PersistentVolumeClaim); ok && outgrown(claim) {
			err = errors.Join(err, fmt.Errorf("claim %s is stored, and has not grown yet; berth keeps trying: %s", key.Name, n.trouble()))
		}
	}
	return err
}

func (n *Node) trouble() string {
	n.changing.Lock()
	defer n.changing.Unlock()
	return n.lastTrouble
}
