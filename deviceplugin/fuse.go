package deviceplugin

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"strconv"
	"sync"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/fswatch"
	"berth.io/berth/internal/driver/device/server"
)

const (
	// FuseServerSock is where the FUSE plugin listens by default.
	// WithPluginDirectory changes the directory and keeps the name.
	FuseServerSock = pluginapi.DevicePluginPath + fuseSocket

	fuseSocket = "berth-fuse.sock"
	fuseDevice = "/dev/fuse"
)

// FuseDevicePlugin offers /dev/fuse as the resource berth.io/fuse. Every
// container gets the same device; the count only bounds how many may have it.
type FuseDevicePlugin struct {
	pluginapi.UnimplementedDevicePluginServer
	server *server.Server
	number int
	log    *slog.Logger

	mu        sync.Mutex
	stopWatch func() error
}

// NewFuseDevicePlugin returns a *FuseDevicePlugin that offers number shares of
// /dev/fuse, which are Unhealthy while the host lacks it. Start and Serve
// refuse a number below 1, or above the 165,592 that a kubelet can list.
func NewFuseDevicePlugin(number int, opts ...Option) DevicePlugin {
	o := newOptions(opts)
	p := &FuseDevicePlugin{number: number, log: o.log, server: server.New(server.Config{
		Resource: v1alpha1.FuseResource,
		Dir:      o.pluginDirectory,
		Socket:   fuseSocket,
		Allocate: func(context.Context, []string) (*pluginapi.ContainerAllocateResponse, error) {
			device := &pluginapi.DeviceSpec{HostPath: fuseDevice, ContainerPath: fuseDevice, Permissions: "rw"}
			return &pluginapi.ContainerAllocateResponse{Devices: []*pluginapi.DeviceSpec{device}, Mounts: o.mounts}, nil
		},
		Log: o.log,
	})}
	_ = p.list(checkFuse()) // Start and Serve report a bad number.
	return p
}

// checkFuse does not open the device: the plugin's own container need not be allowed to.
func checkFuse() error {
	info, err := os.Stat(fuseDevice)
	if err == nil && info.Mode()&fs.ModeCharDevice == 0 {
		return errors.New(fuseDevice + " is not a character device")
	}
	return err
}

func (p *FuseDevicePlugin) list(fault error) error {
	if p.number < 1 || p.number > server.MaxShares {
		return fmt.Errorf("cannot offer %d of %s: the count must be from 1 to %d", p.number, v1alpha1.FuseResource, server.MaxShares)
	}
	health := pluginapi.Healthy
	if fault != nil {
		health = pluginapi.Unhealthy
	}
	devices := make([]*pluginapi.Device, p.number)
	for i := range devices {
		devices[i] = &pluginapi.Device{ID: "fuse-" + strconv.Itoa(i), Health: health}
	}
	return p.server.SetDevices(devices)
}

func (p *FuseDevicePlugin) refresh(watcher *fswatch.Watcher) error {
	if err := watcher.Follow(fuseDevice); err != nil {
		return err
	}
	fault := checkFuse()
	if fault != nil {
		p.log.Warn("FUSE is unavailable until the host has the device; try modprobe fuse", "error", fault)
	}
	return p.list(fault)
}

// Start listens on the plugin's socket without registering. Serve does both.
func (p *FuseDevicePlugin) Start() error { return p.start(p.server.Start) }

// Serve implements DevicePlugin.
func (p *FuseDevicePlugin) Serve() error { return p.start(p.server.Serve) }

func (p *FuseDevicePlugin) start(serve func() error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stopWatch == nil {
		if err := p.watchHealth(); err != nil {
			return err
		}
	}
	if err := serve(); err != nil {
		return errors.Join(err, p.stop())
	}
	return nil
}

func (p *FuseDevicePlugin) watchHealth() error {
	watcher, err := fswatch.New()
	if err != nil {
		return err
	}
	if err := p.refresh(watcher); err != nil {
		return errors.Join(err, watcher.Close())
	}
	stop := async.Start(context.Background(), func(ctx context.Context) {
		for {
			select {
			case <-ctx.Done():
				return
			case <-watcher.Changed():
				if err := p.refresh(watcher); err != nil {
					p.log.Error("Cannot update the health of FUSE", "error", err)
				}
			}
		}
	})
	p.stopWatch = func() error {
		stop()
		return watcher.Close()
	}
	return nil
}

// Stop implements DevicePlugin.
func (p *FuseDevicePlugin) Stop() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stop()
}

func (p *FuseDevicePlugin) stop() error {
	err := p.server.Stop()
	if p.stopWatch != nil {
		err = errors.Join(err, p.stopWatch())
		p.stopWatch = nil
	}
	return err
}

// Register tells the kubelet whose socket is kubeletEndpoint, once, that the
// started plugin offers resourceName.
func (p *FuseDevicePlugin) Register(kubeletEndpoint, resourceName string) error {
	return p.server.Register(context.Background(), kubeletEndpoint, resourceName)
}

// GetDevicePluginOptions asks for none of the optional calls.
func (p *FuseDevicePlugin) GetDevicePluginOptions(ctx context.Context, request *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return p.server.GetDevicePluginOptions(ctx, request)
}

// ListAndWatch sends the devices now and whenever their health changes.
func (p *FuseDevicePlugin) ListAndWatch(request *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	return p.server.ListAndWatch(request, stream)
}

// GetPreferredAllocation picks the first devices available, since all are alike.
func (p *FuseDevicePlugin) GetPreferredAllocation(ctx context.Context, request *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	return p.server.GetPreferredAllocation(ctx, request)
}

// Allocate gives each container /dev/fuse, and refuses unknown or unhealthy IDs.
func (p *FuseDevicePlugin) Allocate(ctx context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	return p.server.Allocate(ctx, request)
}

// PreStartContainer succeeds: FUSE needs no preparation.
func (p *FuseDevicePlugin) PreStartContainer(ctx context.Context, request *pluginapi.PreStartContainerRequest) (*pluginapi.PreStartContainerResponse, error) {
	return p.server.PreStartContainer(ctx, request)
}
