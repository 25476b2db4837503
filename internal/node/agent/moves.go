package agent

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/moves"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/rootdir"
)

// clusterMark exists if the last agent on a root was a cluster's. Its controller then decides about every move.
func clusterMark(root string) string { return rootdir.At(root).File("clustered") }

func markRoot(config Config) error {
	switch path := clusterMark(config.Root); {
	case !config.Clustered:
		return files.Remove(path)
	case !files.Exists(path):
		return durable.WriteFile(path, nil, 0o600)
	}
	return nil
}

func errClustered(root string) error {
	return control.BadInput(fmt.Errorf("%s belongs to a cluster, which must know where its volumes are; run this command with --cluster", root))
}

// operator carries out requests about moves and drains, for an agent or in its place.
type operator struct {
	core *storage.Engine
	root string
	// mover is nil on a root that belongs to a cluster.
	mover *moves.Mover
}

func (a *Agent) operator() operator { return operator{a.Engine, a.config.Root, a.Moves} }

// orAlone is orLocally, with the root's interrupted moves settled first.
func orAlone(ctx context.Context, config storage.Config, answer error, do func(operator) error) error {
	return orLocally(ctx, config, answer, func(core *storage.Engine) error {
		o := operator{core: core, root: config.Root}
		if !files.Exists(clusterMark(config.Root)) {
			o.mover = moves.New(core, nil)
			defer o.mover.Close()
			o.mover.Recover(ctx)
		}
		return do(o)
	})
}

// RecoverMoves is moves.Mover's Recover, unless the root belongs to a cluster.
func RecoverMoves(ctx context.Context, core *storage.Engine) []model.Repair {
	if files.Exists(clusterMark(core.Disks.Root.Path)) {
		return nil
	}
	mover := moves.New(core, nil)
	defer mover.Close()
	return mover.Recover(ctx)
}

// Move is moves.Mover's, for the root of config.
func Move(ctx context.Context, config storage.Config, request control.MoveRequest, tell func(control.MoveEvent)) error {
	err := control.Move.Follow(ctx, config.Root, request, tell)
	switch {
	case !errors.Is(err, control.ErrNotRunning):
		return err
	case files.Exists(clusterMark(config.Root)):
		return errClustered(config.Root)
	case request.DryRun:
		view, err := storage.Look(ctx, config)
		if err == nil {
			view, err = view.Preview(ctx, nil)
		}
		if err != nil {
			return err
		}
		return moves.Preview(view, nil, request, tell)
	}
	return orAlone(ctx, config, err, func(o operator) error { return o.move(ctx, request, tell) })
}

func (o operator) move(ctx context.Context, request control.MoveRequest, tell func(control.MoveEvent)) error {
	if o.mover == nil {
		return errClustered(o.root)
	}
	return o.mover.Move(ctx, request, tell)
}

// Drain is moves.Mover's, for the root of config. On a cluster's node it drains only a disk that needs no move.
func Drain(ctx context.Context, config storage.Config, request control.DrainRequest, tell func(control.MoveEvent)) error {
	err := control.DrainDisk.Follow(ctx, config.Root, request, tell)
	return orAlone(ctx, config, err, func(o operator) error { return o.drain(ctx, request, tell) })
}

func (o operator) drain(ctx context.Context, request control.DrainRequest, tell func(control.MoveEvent)) error {
	if o.mover != nil {
		return classify(o.mover.Drain(ctx, request, tell))
	}
	if d, found, _ := o.core.Disks.FindDrain(request.Disk); found && (d.Files || len(o.core.Disks.View().VolumesOn(d.ID)) > 0) {
		return errClustered(o.root)
	}
	return classify(moves.DrainInPlace(ctx, o.core.Drains, request, tell))
}

// CancelDrain is moves.Mover's, for the root of config.
func CancelDrain(ctx context.Context, config storage.Config, name string) error {
	_, err := control.CancelDrain.Call(ctx, config.Root, name)
	return orAlone(ctx, config, err, func(o operator) error { return o.cancelDrain(ctx, name) })
}

func (o operator) cancelDrain(ctx context.Context, name string) error {
	if o.mover != nil {
		return classify(o.mover.CancelDrain(ctx, name))
	}
	if d, found, _ := o.core.Disks.FindDrain(name); found && len(o.core.Disks.View().VolumesOn(d.ID)) > 0 {
		return errClustered(o.root)
	}
	return classify(o.core.Drains.Cancel(ctx, name))
}

// SettleCopy is volumes.Transfers' Keep or Discard, for the root of config.
func SettleCopy(ctx context.Context, config storage.Config, request control.CopyRequest) error {
	_, err := control.SettleCopy.Call(ctx, config.Root, request)
	return orLocally(ctx, config, err, func(core *storage.Engine) error { return operator{core: core}.settle(ctx, request) })
}

func (o operator) settle(ctx context.Context, request control.CopyRequest) error {
	v, err := o.core.Volumes.Get(request.Name)
	switch {
	case err != nil:
		return classify(err)
	case v.Role != request.Role:
		return fmt.Errorf("%s has changed meanwhile; see berth volumes", v.Name)
	case o.mover.Moving(v.Name):
		return fmt.Errorf("copy %q is %w by a move that is under way; see berth jobs", v.Name, model.ErrInUse)
	case request.Keep:
		return classify(o.core.Volumes.Transfers.Keep(ctx, v.Name))
	}
	return classify(o.core.Volumes.Transfers.Discard(ctx, v.Name))
}

func (a *Agent) cancelJob(ctx context.Context, id string) error {
	if a.Moves != nil {
		if known, err := a.Moves.CancelJob(ctx, id); known {
			return err
		}
	}
	err := a.Jobs.Cancel(ctx, id)
	if err == nil && a.config.OnCancel != nil {
		err = a.config.OnCancel(ctx, id)
	}
	return err
}
