package storage

import (
	"context"
	"fmt"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// labeller is a pool whose volumes describe themselves. The mirror describes the others.
type labeller interface {
	// WriteLabel makes a Ready volume's label or tags say what its record does.
	WriteLabel(ctx context.Context, v ledger.Volume) error
}

// Rebind makes a ready volume or snapshot another claim's: in the ledger, and in
// the label, tags or mirror from which a lost ledger is rebuilt. It leaves the
// data alone, and does nothing if all that is done. It fails with ErrNotFound.
// After any other error the ledger may name the new claim already, and then
// another call, Run or the next start finishes the change.
func (c *Core) Rebind(ctx context.Context, name string, to model.Binding) error {
	release, err := c.volumeLocks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	v := c.ledger.State().Volumes[name]
	if v.Phase != ledger.Ready {
		return fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	if volumeOf(v, "").Binding() != to {
		err = c.editVolume(name, func(v *ledger.Volume) {
			v.ClaimNamespace, v.ClaimName, v.Class, v.Rebinding = to.Namespace, to.Name, to.Class, true
		})
		failpoint.RebindRecorded.Reach()
	}
	if err == nil {
		err = c.finishRebinding(ctx, name)
	}
	if err != nil {
		return fmt.Errorf("record that volume %q is for %s: %w", name, to, err)
	}
	return nil
}

// NoteTenant comes before a pod of that namespace is given the volume. If the record
// names a claim of another, the volume has been rebound and nobody has said so yet.
// The record then names no claim, so that no repair gives this pod's data to the last one.
func (c *Core) NoteTenant(ctx context.Context, name, namespace string) error {
	v := c.ledger.State().Volumes[name]
	if namespace == "" || v.ClaimNamespace == "" || v.SnapshotAt != 0 || v.ClaimNamespace == namespace && !v.Rebinding {
		return nil
	}
	to := volumeOf(v, "").Binding()
	if to.Namespace != namespace {
		to.Namespace, to.Name = namespace, ""
	}
	return c.Rebind(ctx, name, to)
}

// finishRebinding needs the volume's lock.
func (c *Core) finishRebinding(ctx context.Context, name string) error {
	v := c.ledger.State().Volumes[name]
	if !v.Rebinding || v.Phase != ledger.Ready {
		return nil
	}
	backend, labelled := c.backends.of(v).(labeller)
	var err error
	if labelled {
		err = backend.WriteLabel(ctx, v)
	} else {
		err = c.mirror(ctx)
	}
	if err != nil {
		return err
	}
	failpoint.RebindLabelled.Reach()
	if err := c.editVolume(name, func(v *ledger.Volume) { v.Rebinding = false }); err != nil || labelled {
		return err
	}
	return c.mirror(ctx)
}

// finishRebindings carries on where a crash, or storage that was away, interrupted Rebind.
func (c *Core) finishRebindings(ctx context.Context) {
	for name, v := range c.ledger.State().Volumes {
		if !v.Rebinding {
			continue
		}
		if release, busy := c.volumeLocks.Try(name); busy == nil {
			_ = c.finishRebinding(ctx, name) // Check reports what stays unfinished.
			release()
		}
	}
}
