package agent

import (
	"context"
	"errors"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
)

// Drain is storage.Core's Drain and FollowDrain, for the root of config.
func Drain(ctx context.Context, config storage.Config, name string, progress func(model.Disk)) error {
	err := control.DrainDisk.Follow(ctx, config.Root, name, progress)
	if !errors.Is(err, control.ErrNotRunning) {
		return err
	}
	return withCore(ctx, config, func(core *storage.Core) error { return drain(ctx, core, name, progress) })
}

func drain(ctx context.Context, core *storage.Core, name string, progress func(model.Disk)) error {
	if err := core.Drain(ctx, name); err != nil {
		return classify(err)
	}
	return core.FollowDrain(ctx, name, progress)
}

// CancelDrain is storage.Core's, for the root of config.
func CancelDrain(ctx context.Context, config storage.Config, name string) error {
	_, err := control.CancelDrain.Call(ctx, config.Root, name)
	if !errors.Is(err, control.ErrNotRunning) {
		return err
	}
	return withCore(ctx, config, func(core *storage.Core) error { return classify(core.CancelDrain(ctx, name)) })
}
