// Package agent wires one node's storage to its CSI, DRA and device plugin drivers. It knows no API
// server, and decides nothing about a disk itself.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/driver/device/disks"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/driver/fuse"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/metrics"
	"berth.io/berth/internal/node/moves"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/backups"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/ledger"
)

// Config configures an Agent.
type Config struct {
	// Root holds the ledger and the Pools in force.
	Root string
	// KubeletDir is the kubelet's directory.
	KubeletDir string
	// PluginDir is the kubelet's device plugin directory. The default is
	// device-plugins in KubeletDir.
	PluginDir string
	// NodeID is this node's value for the topology key.
	NodeID string
	// Fuse is how many shares of /dev/fuse to offer. Zero offers none.
	Fuse int
	// FuseHelper lets the containers that have a share mount with no privilege.
	FuseHelper bool
	// Devices describes the devices to offer by path or USB id. Run fails if its
	// Check does.
	Devices generic.Source
	// DRA configures the DRA driver, which is not served without its Objects.
	DRA dra.Options
	// Listen is the TCP address of the metrics and health endpoints. Empty serves none.
	Listen string
	// Pods, if set, lists this node's pods. PodResources says nothing of
	// PersistentVolumeClaims, so only these tie a volume to a container.
	Pods func(context.Context) ([]*corev1.Pod, error)
	// OnChange is called while Run runs, one call at a time: at its start, and
	// after a volume, a disk, a DRA device, a Pool or the space has changed. Calls are merged.
	OnChange func()
	// OnBackup follows each change of the reports of Backups, and must not block.
	OnBackup func()
	// Metrics are served with the agent's own.
	Metrics []prometheus.Collector
	// OnAlarm, if set, is told of what puts data at risk, which is logged in any
	// case. If it fails, it is told again.
	OnAlarm func(context.Context, Alarm) error
	// OnCancel, if set, follows an operator's cancellation of a job. The command waits for it, and gets its error.
	OnCancel func(ctx context.Context, id string) error
	// Mirror keeps the owners of whole disks. The default is owners.json in Root.
	Mirror ledger.Mirror
	// Pauses, if set, stops a moving volume's pods. Without it, a move waits until the volume is unstaged.
	Pauses moves.Pods
	// Clustered is storage.Config's. Such an agent finishes or undoes no move by itself.
	Clustered bool
	// Eviction is storage.Config's. The default is that of upstream's kubelet.
	Eviction *model.Eviction
	// HostRoot is storage.Config's.
	HostRoot string
	// Inventory defaults to this machine's.
	Inventory *inventory.Inventory
	// NoDeviceMapper is storage.Config's, for tests.
	NoDeviceMapper bool
	// Log defaults to slog's default.
	Log *slog.Logger
}

// Agent is a node's storage with its drivers. The Engine's SetPools, Capacity, Reserve,
// Create and Delete work from Open on, and its Close comes after Run has returned.
type Agent struct {
	*storage.Engine
	// DRA is the DRA driver.
	DRA *dra.Driver
	// Backups carries out the orders that it is given.
	Backups *backups.Worker
	// Moves is nil in a cluster.
	Moves  *moves.Mover
	fuse   *fuse.Service
	config Config
	// listener is nil unless Config.Listen is set.
	listener net.Listener
}

// Open opens the storage under the root, as storage.Open does.
func Open(ctx context.Context, config Config) (*Agent, error) {
	if config.KubeletDir == "" || config.NodeID == "" {
		return nil, errors.New("an agent needs the kubelet's directory and the node's ID")
	}
	config.PluginDir = cmp.Or(config.PluginDir, filepath.Join(config.KubeletDir, "device-plugins"))
	config.Log = cmp.Or(config.Log, slog.Default())
	helper, err := newFuse(config)
	if err != nil {
		return nil, err
	}
	core, err := storage.Open(ctx, storage.Config{
		Root: config.Root, NodeID: config.NodeID, KubeletDir: config.KubeletDir, PluginDir: config.PluginDir,
		Mirror: config.Mirror, Clustered: config.Clustered, Inventory: config.Inventory, NoDeviceMapper: config.NoDeviceMapper, Log: config.Log,
		Eviction: cmp.Or(config.Eviction, upstreamEviction(config)), HostRoot: config.HostRoot,
	})
	if errors.Is(err, durable.ErrLocked) {
		return nil, fmt.Errorf("%w: another berth runs there; stop it, or use another --root", err)
	} else if err != nil {
		return nil, err
	}
	a := &Agent{Engine: core, fuse: helper, config: config, DRA: dra.New(core, config.KubeletDir, config.DRA, config.Log)}
	if a.Backups, err = backups.New(core.Volumes, config.OnBackup); err != nil {
		return nil, errors.Join(err, core.Close())
	}
	a.Backups.Recover()
	a.adoptDevices()
	if err := markRoot(config); err != nil {
		config.Log.Warn("cannot record whether the root belongs to a cluster", "error", err)
	}
	if !config.Clustered {
		a.Moves = moves.New(core, config.Pauses)
		a.Moves.Recover(ctx)
	}
	if config.Listen != "" {
		if a.listener, err = new(net.ListenConfig).Listen(ctx, "tcp", config.Listen); err != nil {
			return nil, errors.Join(fmt.Errorf("serve metrics: %w", err), core.Close())
		}
	}
	return a, nil
}

// Close lets go of the root and the address, after Run has returned.
func (a *Agent) Close() error {
	if a.listener != nil {
		_ = a.listener.Close() // If Run has served it, it is closed already.
	}
	if a.Moves != nil {
		a.Moves.Close()
	}
	a.Backups.Close()
	return a.Engine.Close()
}

// Run serves the drivers to the kubelet and tends the storage until ctx ends, and
// then returns nil. Staged volumes stay mounted, so end it after the kubelet.
func (a *Agent) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.Engine.Run(ctx) })
	group.Go(func() error { return csi.Serve(ctx, a.Engine, a.config.KubeletDir, a.config.Log) })
	group.Go(func() error { return a.serveDisks(ctx) })
	group.Go(func() error { return a.serveDevices(ctx) })
	group.Go(func() error { return socket.ServeHTTP(ctx, control.AgentSocket(a.config.Root), a.routes()) })
	if a.config.DRA.Objects != nil {
		group.Go(func() error { return a.DRA.Serve(ctx) })
	}
	if a.Moves != nil {
		group.Go(func() error { a.Moves.Run(ctx); return nil })
	}
	group.Go(func() error { a.raiseAlarms(ctx); return nil })
	if a.listener != nil {
		a.config.Log.Info("serving metrics", "address", a.listener.Addr())
		group.Go(func() error { return socket.Serve(ctx, a.listener, a.endpoints()) })
	}
	group.Go(func() error { return a.serveFuse(ctx) })
	if a.config.OnChange != nil {
		group.Go(func() error {
			a.DRA.Follow(ctx, a.config.OnChange)
			return nil
		})
	}
	return group.Wait()
}

func serve(ctx context.Context, plugin deviceplugin.DevicePlugin) error {
	if err := plugin.Serve(); err != nil {
		return err
	}
	<-ctx.Done()
	return plugin.Stop()
}

// upstreamPercent is the default for imagefs.available. That for nodefs is 10,
// but most nodes have both on one filesystem, and then the greater counts.
const upstreamPercent = 15

// upstreamEviction is what upstream's kubelet keeps free by default, of its own directory and its runtime's.
func upstreamEviction(config Config) *model.Eviction {
	eviction := &model.Eviction{Paths: []string{config.KubeletDir}, Percent: upstreamPercent}
	for _, images := range []string{"/var/lib/containerd", "/var/lib/containers", "/var/lib/docker"} {
		if _, err := os.Stat(config.HostRoot + images); err == nil {
			eviction.Paths = append(eviction.Paths, config.HostRoot+images)
		}
	}
	return eviction
}

// endpoints serves whoever reaches Config.Listen, so nothing in it writes.
func (a *Agent) endpoints() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics.Handler(metrics.Node{
		View: a.View, Standbys: a.Volumes.Standbys,
		FindHolders: func(ctx context.Context, facts *usage.Facts) error {
			return errors.Join(findHolders(ctx, a.config, facts), findMounts(ctx, a.config, a.fuse, facts))
		},
	}, a.config.Log, a.config.Metrics...))
	alive := func(w http.ResponseWriter, _ *http.Request) {
		a.View() // It hangs if the storage engine does.
		fmt.Fprintln(w, "ok")
	}
	mux.HandleFunc("GET /healthz", alive)
	mux.HandleFunc("GET /health", alive) // generic-device-plugin's
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		if path := filepath.Join(a.config.PluginDir, "kubelet.sock"); !socket.Live(r.Context(), path) {
			http.Error(w, "no kubelet listens at "+path, http.StatusServiceUnavailable)
			return
		}
		alive(w, r)
	})
	return mux
}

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
