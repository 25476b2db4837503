package agent

import (
	"context"
	"errors"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
)

// Drain is storage.Engine's Drain and FollowDrain, for the root of config.
func Drain(ctx context.Context, config storage.Config, name string, progress func(model.Disk)) error {
	err := control.DrainDisk.Follow(ctx, config.Root, name, progress)
	if !errors.Is(err, control.ErrNotRunning) {
		return err
	}
	return withCore(ctx, config, func(core *storage.Engine) error { return drain(ctx, core, name, progress) })
}

func drain(ctx context.Context, core *storage.Engine, name string, progress func(model.Disk)) error {
	if err := core.Drains.Start(ctx, name); err != nil {
		return classify(err)
	}
	return core.Drains.Follow(ctx, name, progress)
}

// CancelDrain is storage.Engine's, for the root of config.
func CancelDrain(ctx context.Context, config storage.Config, name string) error {
	_, err := control.CancelDrain.Call(ctx, config.Root, name)
	if !errors.Is(err, control.ErrNotRunning) {
		return err
	}
	return withCore(ctx, config, func(core *storage.Engine) error { return classify(core.Drains.Cancel(ctx, name)) })
}
