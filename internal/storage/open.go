package storage

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"syscall"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/health"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/rootdir"
	"berth.io/berth/internal/storage/volumes"
)

// open reads the root, rebuilds its ledger if need be, and wires the parts. After a failure nothing is open.
func (e *Engine) open(ctx context.Context) error {
	readingsLost := e.config.host().RecallReadings()
	if err := e.setAsideCorrupt(e.config.host()); err != nil {
		return err
	}
	host, err := e.config.identify()
	if err != nil {
		return err
	}
	directories, err := file.RecallDirectories(host, file.Options{Eviction: e.config.Eviction, HostRoot: e.config.HostRoot, Repaired: e.repaired})
	if err != nil {
		return err
	}
	if root := host.Root; root.Stale > 0 {
		host.Log.Warn("the root has a new path, which its pools follow", "arrival", root.Arrival, "from", root.FormerPaths[len(root.FormerPaths)-1])
	}
	if err := recordRoot(host, host.Root); err != nil {
		return err
	}
	failing := health.Recall(host)
	survey, err := firstSurvey(host)
	if err != nil {
		return err
	}
	state, rebuilt, err := recall(ctx, host, e.config.Mirror, survey)
	if err != nil {
		return err
	}
	if readingsLost {
		suspectAll(host, survey, state)
	}
	if host.WriteReadings(); rebuilt {
		if err := ledger.Create(host.Root.LedgerPath(), state); err != nil {
			return err
		}
	}
	if e.ledger, err = ledger.Open(host.Root.LedgerPath(), e.config.Mirror); err == nil {
		e.wire(host, survey, directories, failing)
	}
	return err
}

// firstSurvey does without Pools whose file is corrupt, which Check reports.
func firstSurvey(host disks.Host) (disks.Survey, error) {
	pools, err := pool.Load(host.Root)
	if err != nil && !errors.Is(err, ledger.ErrCorrupt) {
		return disks.Survey{}, err
	}
	return disks.TakeSurvey(host.Inventory, pools)
}

// recover finishes or undoes what a crash interrupted.
func (e *Engine) recover(ctx context.Context) error {
	if err := e.completeArrival(); err != nil {
		return err
	}
	if err := relocateLinks(e.Disks.Host); err != nil {
		e.config.Log.Warn("cannot make the kubelet's checkpoint follow the root", "error", err)
	}
	e.Pods.StampPods(true)
	// Only a berth that has started can free space. A whole disk waits for the mirror in any case.
	if err := errors.Join(e.file.Recover(ctx), e.whole.Recover(ctx)); errors.Is(err, syscall.ENOSPC) {
		e.config.Log.Warn("the root is full", "error", err)
	} else if err != nil {
		return err
	}
	e.sweeper.Adopt()
	if err := e.lvm.Recover(ctx); err != nil {
		return err
	}
	e.Volumes.Recover(ctx)
	e.Disks.Links.UpdateAll()
	if err := e.Disks.Probe(nil).Wait(ctx); err != nil {
		return err
	}
	// Only now do probes say which disks may hold a group. Blank ones wait for Run or SetPools.
	e.lvm.Groups.Resume(ctx)
	return ctx.Err()
}

// ThawSources lets writes go on in the volumes that a crash in the middle of a copy has left
// frozen. Open does so too, but this needs no mirror, so call it before waiting for an API server.
// It does nothing while an Engine has the root, and logs a failure.
func ThawSources(root string, log *slog.Logger) {
	config, err := Config{Root: root, Log: log}.withDefaults()
	if _, absent := os.Stat(rootdir.At(config.Root).LedgerPath()); err != nil || absent != nil {
		return
	}
	if lock, err := rootdir.At(config.Root).Lock(); err == nil {
		defer lock.Close()
		thaw(config)
	}
}

// thaw needs the root's lock. A root that is a copy thaws nothing, since its original may be copying.
func thaw(config Config) {
	// Open reports what cannot be read.
	state, unreadable := ledger.Read(rootdir.At(config.Root).LedgerPath())
	if host, err := config.identify(); err == nil && unreadable == nil && host.Root.Arrival != rootdir.Copied {
		host.Root.RelocateState(state)
		directories, _ := file.RecallDirectories(host, file.Options{HostRoot: config.HostRoot})
		view := lookers(config, directories).Look(&disks.View{Host: host, State: state, Survey: disks.Survey{Snapshot: &inventory.Snapshot{}}})
		if err := volumes.Thaw(view); err != nil {
			config.Log.Error("cannot thaw a volume", "error", err)
		}
	}
}
