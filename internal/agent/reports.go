package agent

import (
	"context"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/placement"
	"berth.io/berth/internal/storage"
)

type (
	// Volume is one volume.
	Volume = storage.Volume
	// Finding is one thing that an operator should look at.
	Finding = storage.Finding
)

// Volumes lists the volumes by name, with their use.
func (a *Agent) Volumes(context.Context) ([]Volume, error) { return a.View().Volumes() }

// Check returns where the ledger and the machine differ.
func (a *Agent) Check(ctx context.Context) ([]Finding, error) { return a.View().Check(ctx) }

// Volumes is Agent.Volumes for a root, whether or not a daemon has it. It changes nothing.
func Volumes(ctx context.Context, root string) ([]Volume, error) {
	view, err := storage.Look(ctx, storage.Config{Root: root})
	if err != nil {
		return nil, err
	}
	return view.Volumes()
}

// Check is Agent.Check for a root, whether or not a daemon has it. It changes nothing.
func Check(ctx context.Context, root string) ([]Finding, error) {
	view, err := storage.Look(ctx, storage.Config{Root: root})
	if err != nil {
		return nil, err
	}
	return view.Check(ctx)
}

// PreviewRoom returns the room that the root would have with these Pools beside
// those in force. It changes nothing. A root that does not exist, or that the
// caller may not read, counts as empty; a disk that it may not read is not free.
func PreviewRoom(ctx context.Context, root string, pools []v1alpha1.Pool) (placement.Node, error) {
	view, err := storage.LookOrEmpty(ctx, storage.Config{Root: root})
	if err == nil {
		view, err = view.Preview(ctx, pools)
	}
	if err != nil {
		return placement.Node{}, err
	}
	return view.Room(), nil
}
