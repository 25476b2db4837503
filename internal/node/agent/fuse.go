package agent

import (
	"cmp"
	"context"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/driver/fuse"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model/usage"
)

func newFuse(config Config) (*fuse.Service, error) {
	settings := fuse.Config{KubeletDir: config.KubeletDir, NodeID: config.NodeID, Enabled: config.FuseHelper && config.Fuse != 0, Log: config.Log}
	if config.Clustered {
		settings.Pods = config.Pods
	}
	return fuse.New(settings)
}

// serveFuse offers /dev/fuse, and with it the helper.
func (a *Agent) serveFuse(ctx context.Context) error {
	mounts, err := a.fuse.Install()
	if err != nil {
		a.config.Log.Error("cannot install the stand-in for fusermount, without which only containers with SYS_ADMIN can mount", "error", err)
	}
	defer async.Start(ctx, a.fuse.Run)()
	if a.config.Fuse == 0 {
		<-ctx.Done()
		return nil
	}
	return serve(ctx, deviceplugin.NewFuseDevicePlugin(a.config.Fuse,
		deviceplugin.WithPluginDirectory(a.config.PluginDir), deviceplugin.WithMounts(mounts...), deviceplugin.WithLogger(a.config.Log)))
}

// findMounts adds the FUSE mounts to facts, each with its container's shares of /dev/fuse, by which PodResources knows its pod.
func findMounts(ctx context.Context, config Config, helper *fuse.Service, facts *usage.Facts) error {
	mounts, err := helper.Mounts(ctx)
	if facts.Mounts = mounts; len(mounts) == 0 {
		return err
	}
	grants, _ := checkpoint.Read(cmp.Or(config.PluginDir, kubeletdir.Dir(config.KubeletDir).DevicePlugins())) // Without it, a pod may go by its UID.
	for i, m := range mounts {
		if j := slices.IndexFunc(grants, func(g checkpoint.Grant) bool {
			return g.Pod == m.PodUID && g.Container == m.Container && g.Resource == v1alpha1.FuseResource
		}); j >= 0 {
			mounts[i].Shares = grants[j].Devices.IDs()
		}
	}
	return err
}
