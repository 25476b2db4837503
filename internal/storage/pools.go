package storage

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// SetPools puts these Pools in force, in place of all others, and returns once
// their disks are probed, and have joined their volume groups.
// The caller has applied their node selectors. If any is
// invalid it fails with ErrInvalid, and nothing changes. Volumes and held disks
// stay as they are, whatever becomes of their Pool.
func (e *Engine) SetPools(ctx context.Context, pools []v1alpha1.Pool) error {
	if err := e.configure(pools); err != nil {
		return err
	}
	if err := e.Disks.Probe(nil).Wait(ctx); err != nil {
		return err
	}
	e.lvm.Groups.Sync(ctx, false)
	for _, finding := range e.View().PoolFindings() {
		e.config.Log.Warn(finding.Problem, "subject", finding.Subject)
	}
	return e.ledger.SaveMirror(ctx)
}

// Pools returns the Pools in force. They are shared, so nobody changes them.
func (e *Engine) Pools() []v1alpha1.Pool { return e.Disks.Survey().Pools }

func (e *Engine) configure(wanted []v1alpha1.Pool) error {
	e.configuring.Lock()
	defer e.configuring.Unlock()
	old := e.Pools()
	pools, err := pool.Merge(e.ledger.State(), old, wanted)
	if err != nil {
		return err
	}
	if err := errors.Join(e.file.Adopt(pools), e.noteAfterUse(pools)); err != nil {
		return err
	}
	if !equality.Semantic.DeepEqual(old, pools) {
		if err := pool.Save(e.Disks.Root, pools); err != nil {
			return err
		}
	}
	e.file.Directories.Release(pools, e.ledger.State())
	return e.Disks.SetPools(pools)
}

// noteAfterUse gives the disks that pods and claims hold their Pool's present choice, which then outlasts the Pool.
func (e *Engine) noteAfterUse(pools []v1alpha1.Pool) error {
	return e.ledger.Commit(func(state ledger.State) error {
		for _, record := range state.Disks {
			if record.Owner.UID != "" {
				record.AfterUse = disks.Survey{Pools: pools}.AfterUse(record)
				state.PutDisk(record)
			}
		}
		return nil
	})
}
