// Package dra is the DRA door on a node: it lists the devices that
// ResourceClaims can have, and prepares them for a kubelet through the ledger and
// CDI. It knows no API server, and never allocates.
//
// It speaks the kubelet's protocols itself, so that one adapter serves a cluster
// and a standalone node. Upstream's kubeletplugin needs an API server, and would
// add a quarter to the binary.
package dra

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"
	"sync"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"
	healthalpha "k8s.io/kubelet/pkg/apis/dra-health/v1alpha1"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/driver/registrar"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/storage"
)

// Objects reads what a claim refers to, as it is now. A missing object is a NotFound error.
type Objects interface {
	ResourceClaim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error)
	ConfigMap(ctx context.Context, namespace, name string) (*corev1.ConfigMap, error)
}

// Options configure a Driver.
type Options struct {
	// Objects is required by Serve.
	Objects Objects
	// NodeName names the pool of this node's devices. The default is the node's ID.
	NodeName string
	// CDIDir is where the runtime reads CDI specifications. The default suits only berth's kubelet.
	CDIDir string
	// Unfenced says that the runtime has no cgroups with which to keep a raw disk read-only.
	Unfenced bool
}

// Driver is one node's driver. It is safe for concurrent use.
type Driver struct {
	options Options
	core    *storage.Engine
	kubelet kubeletdir.Dir
	log     *slog.Logger

	// claims has the UIDs that a call is working on.
	claims sync.Map
	// specs guards the CDI specifications.
	specs sync.Mutex

	mu         sync.Mutex
	configured []generic.Claimable
	// reconfigured is closed and replaced when configured is.
	reconfigured chan struct{}
}

// New returns the driver of a node's storage. It starts nothing.
func New(core *storage.Engine, kubeletDir string, options Options, log *slog.Logger) *Driver {
	if absolute, err := filepath.Abs(kubeletDir); err == nil {
		kubeletDir = absolute
	}
	options.NodeName = cmp.Or(options.NodeName, core.NodeID())
	options.CDIDir = cmp.Or(options.CDIDir, kubeletdir.Dir(kubeletDir).CDI())
	return &Driver{options: options, core: core, kubelet: kubeletdir.Dir(kubeletDir), log: log, reconfigured: make(chan struct{})}
}

func pluginDir(kubeletDir string) string {
	return filepath.Join(kubeletDir, "plugins", v1alpha1.DRADriverName)
}

// Socket returns where the driver of a node with that kubelet directory is served.
func Socket(kubeletDir string) string { return filepath.Join(pluginDir(kubeletDir), "dra.sock") }

// Serve offers the driver to the kubelet through its plugin registry, and tends
// what has been prepared, until ctx ends. It then waits for calls under way.
func (d *Driver) Serve(ctx context.Context) error {
	services := grpc.NewServer(grpc.WaitForHandlers(true))
	draapi.RegisterDRAPluginServer(services, service{Driver: d})
	healthapi.RegisterDRAResourceHealthServer(services, health{Driver: d})
	healthalpha.RegisterDRAResourceHealthServer(services, healthapi.V1ServerWrapper{Server: health{Driver: d}})
	info := &registration.PluginInfo{
		Type: registration.DRAPlugin, Name: v1alpha1.DRADriverName, Endpoint: Socket(string(d.kubelet)),
		SupportedVersions: []string{draapi.DRAPluginService, healthapi.DRAResourceHealthService, healthalpha.DRAResourceHealthService},
	}
	return registrar.Serve(ctx, d.kubelet, info, d.log, services, services.Stop, func(ctx context.Context) {
		defer async.Start(ctx, d.keepEnding)()
		d.Follow(ctx, d.renumber)
	})
}

// Follow calls changed at once, and then whenever Devices may have changed, until ctx ends.
func (d *Driver) Follow(ctx context.Context, changed func()) {
	for ctx.Err() == nil {
		d.mu.Lock()
		reconfigured := d.reconfigured
		d.mu.Unlock()
		stored := d.core.Changed()
		changed()
		select {
		case <-stored:
		case <-reconfigured:
		case <-ctx.Done():
		}
	}
}
