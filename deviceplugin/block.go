package deviceplugin

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/driver/device/server"
)

// BlockDevicePlugin offers whole disks: each Pool that has "via: DevicePlugin"
// as the resource disk.berth.io/<pool>, on a socket of its own. A container
// finds its disks at the paths that BERTH_DISKS lists, comma-separated.
//
// Register and the gRPC methods speak for one Pool: the one of WithPool, or
// else the first by name. All but GetDevicePluginOptions need Start or Serve first.
type BlockDevicePlugin struct {
	pluginapi.UnimplementedDevicePluginServer
	options options

	// lifecycle orders Start, Serve and Stop.
	lifecycle sync.Mutex
	running   atomic.Pointer[poolServers]
	release   func() error
}

// NewBlockDevicePlugin returns a *BlockDevicePlugin, and changes nothing. With
// no options it uses the Pools under /var/lib/berth. It fails if no Pool has
// "via: DevicePlugin", unless WithLedger is given, whose Pools may come later.
//
// From Start or Serve until Stop the plugin has the root to itself, so it
// cannot run beside a berth agent or node on the same root.
func NewBlockDevicePlugin(opts ...Option) (DevicePlugin, error) {
	o := newOptions(opts)
	if o.ledger != nil {
		o.pool = nil
	} else if err := o.checkPools(); err != nil {
		return nil, err
	}
	return &BlockDevicePlugin{options: o}, nil
}

// Start listens on each Pool's socket without registering. Serve does both.
func (p *BlockDevicePlugin) Start() error { return p.start((*server.Server).Start) }

// Serve implements DevicePlugin.
func (p *BlockDevicePlugin) Serve() error { return p.start((*server.Server).Serve) }

func (p *BlockDevicePlugin) start(open func(*server.Server) error) error {
	p.lifecycle.Lock()
	defer p.lifecycle.Unlock()
	if p.running.Load() == nil {
		ledger, release, err := p.options.openLedger()
		if err != nil {
			return err
		}
		p.release = release
		p.running.Store(newPoolServers(ledger, p.options))
	}
	if err := p.running.Load().start(open); err != nil {
		return errors.Join(err, p.stop())
	}
	return nil
}

// Stop implements DevicePlugin. A wipe that it interrupts resumes at the next start.
func (p *BlockDevicePlugin) Stop() error {
	p.lifecycle.Lock()
	defer p.lifecycle.Unlock()
	return p.stop()
}

func (p *BlockDevicePlugin) stop() error {
	running := p.running.Swap(nil)
	if running == nil {
		return nil
	}
	return errors.Join(running.stop(), p.release())
}

func (p *BlockDevicePlugin) first() (*server.Server, error) {
	if running := p.running.Load(); running != nil {
		if first := running.first(); first != nil {
			return first, nil
		}
	}
	return nil, status.Error(codes.FailedPrecondition, "the block device plugin is not started, or has no Pool")
}

// Register tells the kubelet whose socket is kubeletEndpoint, once, that the
// started plugin offers resourceName.
func (p *BlockDevicePlugin) Register(kubeletEndpoint, resourceName string) error {
	first, err := p.first()
	if err != nil {
		return err
	}
	return first.Register(context.Background(), kubeletEndpoint, resourceName)
}

// GetDevicePluginOptions asks for both of the optional calls.
func (*BlockDevicePlugin) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return &pluginapi.DevicePluginOptions{PreStartRequired: true, GetPreferredAllocationAvailable: true}, nil
}

// ListAndWatch sends the disks now and whenever they change. One that a pod
// holds stays listed as Healthy even while it is away, or the pod would fail
// admission when the kubelet restarts.
func (p *BlockDevicePlugin) ListAndWatch(request *pluginapi.Empty, stream pluginapi.DevicePlugin_ListAndWatchServer) error {
	first, err := p.first()
	if err != nil {
		return err
	}
	return first.ListAndWatch(request, stream)
}

// GetPreferredAllocation picks disks that are ready at once, from as few NUMA nodes as it can.
func (p *BlockDevicePlugin) GetPreferredAllocation(ctx context.Context, request *pluginapi.PreferredAllocationRequest) (*pluginapi.PreferredAllocationResponse, error) {
	first, err := p.first()
	if err != nil {
		return nil, err
	}
	return first.GetPreferredAllocation(ctx, request)
}

// Allocate reserves each container's disks, all or none, and never wipes one.
func (p *BlockDevicePlugin) Allocate(ctx context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	first, err := p.first()
	if err != nil {
		return nil, err
	}
	return first.Allocate(ctx, request)
}

// PreStartContainer hands the disks to the pod that the kubelet's checkpoint
// names. It fails, for the kubelet to retry, while the checkpoint is unreadable,
// an earlier pod still has a disk, or a wipe is under way.
func (p *BlockDevicePlugin) PreStartContainer(ctx context.Context, request *pluginapi.PreStartContainerRequest) (*pluginapi.PreStartContainerResponse, error) {
	first, err := p.first()
	if err != nil {
		return nil, err
	}
	return first.PreStartContainer(ctx, request)
}
