package agent

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/driver/device/disks"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/storage/guards"
)

// serveDisks offers the Pools that have "via: DevicePlugin", as they come and go.
func (a *Agent) serveDisks(ctx context.Context) error {
	plugin, err := deviceplugin.NewBlockDevicePlugin(deviceplugin.WithLedger(disks.Ledger{Engine: a.Engine}),
		deviceplugin.WithPluginDirectory(a.config.PluginDir), deviceplugin.WithLogger(a.config.Log))
	if err != nil {
		return err
	}
	return serve(ctx, plugin)
}

// serveDevices offers the devices by path and USB id, less those that a Pool owns.
func (a *Agent) serveDevices(ctx context.Context) error {
	source := a.config.Devices
	if source.File == "" && len(source.Devices) == 0 {
		return nil
	}
	changed := a.Changed()
	set, err := generic.New(generic.Options{
		Source: source, PluginDirectory: a.config.PluginDir, Owned: a.Disks.OwnsDevice, OnClaimable: a.DRA.SetConfigured, Log: a.config.Log,
		Hold: func(ctx context.Context, pod types.UID, numbers []blockdev.Number, check func() error) error {
			return a.Paths.Guard(ctx, guards.PodDevices(pod), numbers, check)
		},
	})
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return set.Run(ctx) })
	for {
		select {
		case <-changed:
			changed = a.Changed()
			set.Refresh()
		case <-ctx.Done():
			return group.Wait()
		}
	}
}

// adoptDevices keeps Pools from the disks that pods were given by path before this berth started.
func (a *Agent) adoptDevices() {
	granted, err := generic.Granted(a.config.PluginDir)
	err = files.IgnoreMissing(err)
	for pod, given := range granted {
		err = errors.Join(err, a.Paths.Adopt(guards.PodDevices(pod), pod, generic.Numbers(given)))
	}
	if err = errors.Join(err, a.DRA.AdoptConfigured()); err != nil {
		a.config.Log.Error("cannot guard every device that pods have by path", "error", err)
	}
}
