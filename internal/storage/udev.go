package storage

import (
	"context"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/udev"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
)

// keepUdevOff installs the udev rule, and has it cover the whole disks that have a tenant's data, until ctx
// ends. They stay covered afterwards. What udev stacks on a volume all the same is removed when that is released.
func (e *Engine) keepUdevOff(ctx context.Context) {
	daemon := udev.Daemon{Dir: e.config.HostRoot + udev.RunDir, Sys: e.config.Inventory.Host().Sys}
	if !daemon.Running() {
		return
	}
	if err := daemon.InstallRule(); err != nil {
		e.config.Log.Warn("udev may activate the LVM and RAID inside volumes", "error", err)
	}
	for last := ""; ctx.Err() == nil; {
		changed := e.Changed()
		if err := daemon.Hide(e.config.Root, tenantsDisks(e.Disks.Survey(), e.ledger.State())); err != nil && err.Error() != last {
			last = err.Error()
			e.config.Log.Warn("udev may activate the LVM and RAID on whole disks", "error", err)
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// tenantsDisks returns every path to them.
func tenantsDisks(survey disks.Survey, state ledger.State) (nodes []blockdev.Node) {
	for _, record := range state.Disks {
		if !record.HasTenantsData() {
			continue
		}
		if d, err := disks.Identify(survey.Snapshot, record); err == nil {
			nodes = append(append(nodes, d.Node), d.OtherPaths...)
		}
	}
	return nodes
}
