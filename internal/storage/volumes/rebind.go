package volumes

import (
	"context"
	"fmt"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// Rebind makes a ready volume or snapshot another claim's: in the ledger, and in
// the label, tags or mirror from which a lost ledger is rebuilt. It leaves the
// data alone, and does nothing if all that is done. It fails with model.ErrNotFound.
// After any other error the ledger may name the new claim already, and then
// another call, Tend or the next start finishes the change.
func (m *Manager) Rebind(ctx context.Context, name string, to model.Binding) error {
	release, err := m.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	v := m.Ledger.State().Volumes.Get(name)
	if v.Phase != ledger.Ready {
		return fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	if v.Model("").Binding() != to {
		err = m.Ledger.EditVolume(name, func(v *ledger.Volume) {
			v.ClaimNamespace, v.ClaimName, v.Class, v.Rebinding = to.Namespace, to.Name, to.Class, true
		})
		failpoint.RebindRecorded.Reach()
	}
	if err == nil {
		err = m.finishRebinding(ctx, m.Ledger.State().Volumes.Get(name))
	}
	if err != nil {
		return fmt.Errorf("record that volume %q is for %s: %w", name, to, err)
	}
	return nil
}

// NoteTenant comes before a pod of that namespace is given the volume. If the record
// names a claim of another, the volume has been rebound and nobody has said so yet.
// The record then names no claim, so that no repair gives this pod's data to the last one.
func (m *Manager) NoteTenant(ctx context.Context, name, namespace string) error {
	v := m.Ledger.State().Volumes.Get(name)
	if namespace == "" || v.ClaimNamespace == "" || v.SnapshotAt != 0 || v.ClaimNamespace == namespace && !v.Rebinding {
		return nil
	}
	to := v.Model("").Binding()
	if to.Namespace != namespace {
		to.Namespace, to.Name = namespace, ""
	}
	return m.Rebind(ctx, name, to)
}

// finishRebinding needs the volume's lock.
func (m *Manager) finishRebinding(ctx context.Context, v ledger.Volume) error {
	if !v.Rebinding {
		return nil
	}
	if err := m.pools.Of(v).WriteLabel(ctx, v, v); err != nil {
		return err
	}
	failpoint.RebindLabelled.Reach()
	return m.edit(ctx, v.Name, func(v *ledger.Volume) { v.Rebinding = false })
}
