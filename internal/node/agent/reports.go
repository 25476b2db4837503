package agent

import (
	"context"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage"
)

// Volumes lists the volumes of a root by name, with their use, whether or not a daemon has it. It changes nothing.
func Volumes(ctx context.Context, root string) ([]model.Volume, error) {
	view, err := storage.Look(ctx, storage.Config{Root: root})
	if err != nil {
		return nil, err
	}
	return view.Volumes()
}

// Check returns where the ledger of a root and the machine differ, whether or not
// a daemon has the root. It changes nothing.
func Check(ctx context.Context, root string) ([]model.Finding, error) {
	view, err := storage.Look(ctx, storage.Config{Root: root})
	if err != nil {
		return nil, err
	}
	return view.Check(ctx)
}
