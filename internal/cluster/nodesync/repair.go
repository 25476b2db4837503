package nodesync

import (
	"context"
	"errors"
	"path/filepath"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/report"
)

// repairPoll is how often an agent with a corrupt ledger looks for an operator's word.
const repairPoll = time.Second

// open opens the node's agent. If its ledger is corrupt, it says so and waits to
// be told to repair it, since nobody can run a command in a pod that keeps exiting.
func (a *adapter) open(ctx context.Context) (*agent.Agent, error) {
	opened, err := agent.Open(ctx, a.Agent)
	if !errors.Is(err, ledger.ErrCorrupt) {
		return opened, err
	}
	a.log.Error("waiting for kubectl berth check --repair", "error", err)
	if err := a.awaitRepair(ctx, err); err != nil {
		return nil, err
	}
	if err = a.repair(ctx); errors.Is(err, ledger.ErrCorrupt) && a.report.owners != "" {
		// The root's own files are sound by now, so it is the NodeStorage's record.
		if err = a.setOwnersAside(); err == nil {
			err = a.repair(ctx)
		}
	}
	if err != nil {
		return nil, err
	}
	return agent.Open(ctx, a.Agent)
}

func (a *adapter) repair(ctx context.Context) error {
	repairs, err := storage.Repair(ctx, storage.Config{Root: a.Agent.Root, NodeID: a.Agent.NodeID, Mirror: a.Agent.Mirror, Log: a.log}, nil)
	for _, repair := range repairs {
		a.log.Warn(repair.Subject + ": " + repair.Done)
	}
	return err
}

// setOwnersAside moves the NodeStorage's corrupt record of whole disks' owners to a file in the root.
func (a *adapter) setOwnersAside() error {
	kept := filepath.Join(a.Agent.Root, "status.owners.corrupt-"+time.Now().UTC().Format("20060102T150405.000000000Z"))
	if err := durable.WriteFile(kept, []byte(a.report.owners), 0o600); err != nil {
		return err
	}
	a.log.Warn("status.owners of the NodeStorage was corrupt, and is kept as " + kept)
	a.report.owners = ""
	return nil
}

func (a *adapter) awaitRepair(ctx context.Context, cause error) error {
	stale := a.report.last.Annotations[v1alpha1.RepairAnnotation]
	for asked := false; ; {
		a.report.observe(nil)
		err := a.report.write(ctx, func(object *v1alpha1.NodeStorage) {
			word := object.Annotations[v1alpha1.RepairAnnotation]
			asked = word != "" && word != stale
			nodecapacity.SetReady(&object.Status, metav1.ConditionFalse, v1alpha1.ReasonLedgerCorrupt, cause.Error())
		})
		if asked {
			return nil
		}
		if err != nil {
			a.log.Warn("cannot report the corrupt ledger", "error", err)
		}
		if err := async.Sleep(ctx, repairPoll); err != nil {
			return err
		}
	}
}

// orphans describes the node's ready volumes that have no Volume.
func (a *adapter) orphans(view *report.View) (orphans []v1alpha1.Orphan) {
	for _, name := range view.VolumeNames() {
		if a.volumes.Get(name) != nil {
			continue
		}
		// The ledger is asked last: an erased volume leaves it before its Volume goes.
		if v, err := a.core.Volumes.Get(name); err == nil && v.State == model.VolumeReady && v.Role == "" && !v.Temporary() {
			orphans = append(orphans, v.Orphan())
		}
	}
	return orphans
}
