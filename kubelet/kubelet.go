// Package kubelet is a light kubelet: it runs pods on a CRI runtime, with volumes
// from any CSI driver and devices from any device plugin. It meets plugins only
// over their sockets, and changes no kernel setting. On cgroup v2 it keeps its pods
// in a tree of cgroups of its own.
package kubelet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/kubelet/internal/cdi"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/csiclient"
	"berth.io/berth/kubelet/internal/devices"
	"berth.io/berth/kubelet/internal/dra"
	"berth.io/berth/kubelet/internal/eviction"
	"berth.io/berth/kubelet/internal/keyring"
	"berth.io/berth/kubelet/internal/podnet"
	"berth.io/berth/kubelet/internal/registry"
	"berth.io/berth/kubelet/internal/server"
	"berth.io/berth/kubelet/internal/stats"
	"berth.io/berth/kubelet/internal/volume"
	"berth.io/berth/kubelet/internal/worker"
	"berth.io/berth/podresources"
)

// Options says where a kubelet runs, and where its pods come from.
type Options struct {
	// Kubeconfig names a cluster to join, which then stands for Cluster. With a
	// bootstrap token or the node's certificate, the kubelet renews its own.
	Kubeconfig string
	// NodeLabels are put on the Node of a kubelet that joins.
	NodeLabels map[string]string
	// Taints are put on the Node if the kubelet has to make it, and never afterwards.
	Taints []corev1.Taint
	API    API
	// NodeIP defaults to the machine's address on its default route, or without one to the Node's last.
	NodeIP string
	// Nodename is given to pods that name no node. The default is the host name.
	Nodename string
	// KubeletDir holds pods' volumes and logs, and the sockets of plugins. Mounts
	// made under it must show in the runtime's mount namespace. With a Kubeconfig,
	// the default is /var/lib/kubelet.
	KubeletDir string
	// ContainerLogDir, if set, takes containers' logs, in pods and containers as upstream
	// kubelet names them for log shippers. With a Kubeconfig, the default is /var/log.
	ContainerLogDir string
	// KubeletDirLink, if set, is a symbolic link to KubeletDir, and the name by which CSI drivers' containers have it mounted.
	KubeletDirLink string
	// RuntimeEndpoint is the path of the CRI socket. With a Kubeconfig, the default is containerd's.
	RuntimeEndpoint string
	Cluster         Cluster
	// Updates carries the pods to run. None starts before the first SET, after
	// which pods that an earlier kubelet left and no source names are removed. With
	// a Kubeconfig it may be nil, and its pods are static pods, each with a mirror pod.
	Updates <-chan PodUpdate
	// ClusterDNS holds the addresses of the resolvers that know Services. Without
	// them, every pod uses the machine's.
	ClusterDNS []string
	// ClusterDomain defaults to cluster.local.
	ClusterDomain string
	// NetworkClosed, if set, says why a cluster's pods cannot be put on the runtime's network
	// for now. They then wait, and the Node has the condition NetworkUnavailable.
	NetworkClosed func() error
	Resources     Resources
	Pressure      Pressure
	// AllowedUnsafeSysctls adds to the sysctls that Kubernetes lets a cluster's pods set. Each is a name, or ends in *.
	AllowedUnsafeSysctls []string
	// ReserveDevice, if set, is asked before a pod gets a block device, of that device number,
	// as a local PersistentVolume. It refuses one that has another owner on the node.
	ReserveDevice func(ctx context.Context, pod types.UID, number uint64) error
	// Dormant pods are left as an earlier kubelet left them.
	Dormant []types.UID
	// StopPodsOnExit, if set, is asked as Run ends whether to stop the pods gracefully
	// and unmount their volumes. Otherwise they keep running, for the next kubelet.
	StopPodsOnExit func() bool
	// LogKeeper, if set, has the arguments with which this program calls KeepLogs. It is run with them,
	// and the kubelet's directory and runtime endpoint, if the kubelet ends and may have left containers running.
	LogKeeper []string
	// Logger defaults to slog's.
	Logger *slog.Logger
}

// Kubelet runs the pods of one node. It is the SyncHandler of its own SyncLoop.
type Kubelet struct {
	options  Options
	node     *worker.Node
	drivers  *csiclient.Drivers
	meter    *stats.Meter
	pressure *eviction.Monitor
	// membership is nil unless the kubelet has joined a cluster.
	membership *membership
	stopping   atomic.Bool
	// life ends the workers. It outlasts the loop while pods are being stopped.
	life    context.Context
	end     context.CancelFunc
	working sync.WaitGroup
	// started holds the workers back until orphans have theirs. start closes it, once.
	started chan struct{}
	start   func()

	mu sync.Mutex
	// workers has those of orphans first, and then the rest as they came.
	workers []*worker.Worker
	// inherited has the pods that were in the runtime at the start, until each has a worker.
	inherited map[types.UID]*corev1.Pod
	// orphans has the pods that are on the node, that no source has given, and that have no worker yet.
	orphans map[types.UID]*corev1.Pod
}

// Run makes a kubelet and runs it.
func Run(ctx context.Context, options Options) error {
	k, err := New(ctx, options)
	if err != nil {
		return err
	}
	return k.Run(ctx)
}

// New returns a kubelet that is connected to its runtime, and has joined as Join
// does if it has a Kubeconfig. It refuses a directory that a live kubelet serves.
func New(ctx context.Context, options Options) (_ *Kubelet, err error) {
	guessed := options.NodeIP == ""
	if err := options.complete(); err != nil {
		return nil, err
	}
	dir := kubeletdir.Dir(options.KubeletDir)
	if socket.Live(ctx, dir.DevicePluginSocket()) {
		return nil, fmt.Errorf("another kubelet serves %s", dir)
	}
	if err := repairAtStart(options.KubeletDir, options.Logger); err != nil {
		return nil, err
	}
	k := &Kubelet{options: options, started: make(chan struct{}), orphans: map[types.UID]*corev1.Pod{}}
	if options.Kubeconfig != "" {
		unrouted := guessed && net.ParseIP(options.NodeIP).IsLoopback()
		if k.membership, err = join(ctx, options, unrouted); err != nil {
			return nil, err
		}
		options.Cluster, options.NodeIP = k.membership.Member, k.membership.address
		k.options = options
		defer func() {
			if err != nil {
				k.membership.Close()
				_ = k.membership.listener.Close() // It has served nobody.
			}
		}()
	}
	k.start = sync.OnceFunc(func() { close(k.started) })
	k.drivers = csiclient.NewDrivers(k.nodeChanged)
	k.drivers.Alias = csiclient.Alias{Dir: options.KubeletDir, Name: options.KubeletDirLink}
	k.node = &worker.Node{
		Dir: options.KubeletDir, ShippedLogs: options.ContainerLogDir, HostIP: options.NodeIP,
		Names:           podnet.Names{Servers: options.ClusterDNS, Domain: options.ClusterDomain},
		CredentialFiles: keyring.NodeFiles(options.KubeletDir), NeedsClusterDNS: k.membership != nil,
		Cluster: options.Cluster, Admit: k.admit, RejectUnaligned: k.rejectUnaligned, OnRelease: k.wakeWaiting, Log: options.Logger,
	}
	if err := k.measure(); err != nil {
		return nil, err
	}
	k.node.Volumes = k.newVolumes()
	if k.node.Devices, err = devices.New(devices.Config{Dir: dir.DevicePlugins(), OnChange: k.nodeChanged, SkipUnserved: k.membership != nil, Log: options.Logger}); err != nil {
		return nil, err
	}
	if k.node.Runtime, err = cri.Dial(options.RuntimeEndpoint, options.KubeletDir); err != nil {
		return nil, err
	}
	if err := k.adoptRuntime(ctx); err != nil {
		return nil, errors.Join(err, k.node.Runtime.Close())
	}
	k.life, k.end = context.WithCancel(context.WithoutCancel(ctx))
	return k, nil
}

func (k *Kubelet) newVolumes() *volume.Manager {
	o := k.options
	config := volume.Config{
		KubeletDir: o.KubeletDir, Objects: o.Cluster, Token: o.Cluster.Token, Event: o.Cluster.RecordEvent,
		Drivers: k.drivers, ReserveDevice: o.ReserveDevice, Allocatable: k.node.Allocatable, Log: o.Logger,
	}
	if k.membership != nil {
		config.ControlPlane = k.membership.Member
	}
	return volume.New(config)
}

// adoptRuntime takes over what the last kubelet left in the runtime, and opens the parts that need that.
func (k *Kubelet) adoptRuntime(ctx context.Context) (err error) {
	if k.node.RuntimeName, err = k.node.Runtime.Name(ctx); err != nil {
		return fmt.Errorf("no container runtime answers at %s: %w", k.options.RuntimeEndpoint, err)
	}
	if k.inherited, err = k.node.Runtime.Pods(ctx); err != nil {
		return err
	}
	if err := k.node.Runtime.EndCommands(ctx); err != nil {
		k.options.Logger.Warn("cannot end the commands that exec left when the last kubelet ended", "error", err)
	}
	if err := k.openCgroups(ctx); err != nil {
		return err
	}
	if err := k.openPressure(ctx); err != nil {
		return err
	}
	k.node.CDI = cdi.Resolver{Dirs: append(cdi.StandardDirs(), kubeletdir.Dir(k.node.Dir).CDI()), RuntimeHasCDI: k.node.Runtime.HasCDI(ctx)}
	k.node.Claims, err = dra.New(dra.Config{Dir: filepath.Join(k.node.Dir, "resource-claims"), Claims: k.options.Cluster, OnChange: k.wakeClaimUsers})
	return err
}

func (o *Options) complete() (err error) {
	switch {
	case o.Kubeconfig != "" && o.Cluster != nil:
		return errors.New("a kubelet takes a Kubeconfig or a Cluster, not both")
	case o.Kubeconfig != "":
		o.KubeletDir = cmp.Or(o.KubeletDir, string(kubeletdir.Stock))
		o.ContainerLogDir = cmp.Or(o.ContainerLogDir, "/var/log")
		o.RuntimeEndpoint = cmp.Or(o.RuntimeEndpoint, "/run/containerd/containerd.sock")
	case o.KubeletDir == "" || o.RuntimeEndpoint == "" || o.Cluster == nil:
		return errors.New("a kubelet needs a Kubeconfig, or else a KubeletDir, a RuntimeEndpoint and a Cluster")
	}
	if o.NodeIP = cmp.Or(o.NodeIP, podnet.HostIP()); net.ParseIP(o.NodeIP) == nil {
		return fmt.Errorf("NodeIP is %q, not an IP address", o.NodeIP)
	}
	if err := o.Resources.complete(); err != nil {
		return err
	}
	o.Logger = cmp.Or(o.Logger, slog.Default())
	o.ClusterDomain = cmp.Or(o.ClusterDomain, "cluster.local")
	o.RuntimeEndpoint = strings.TrimPrefix(o.RuntimeEndpoint, "unix://")
	if o.Nodename == "" {
		if o.Nodename, err = os.Hostname(); err != nil {
			return err
		}
		o.Nodename = strings.ToLower(o.Nodename)
	}
	if o.ContainerLogDir != "" {
		if o.ContainerLogDir, err = filepath.Abs(o.ContainerLogDir); err != nil {
			return err
		}
	}
	if o.KubeletDir, err = filepath.Abs(o.KubeletDir); err != nil {
		return err
	}
	return os.MkdirAll(o.KubeletDir, 0o750)
}

// Run serves plugins, PodResources, logs and exec, and runs SyncLoop, until ctx
// ends or, with no Kubeconfig, Options.Updates is closed. It can be called once.
func (k *Kubelet) Run(ctx context.Context) error {
	defer k.node.Runtime.Close()
	dir := kubeletdir.Dir(k.options.KubeletDir)
	podsStopped := false
	if len(k.options.LogKeeper) > 0 {
		if release, err := k.standByLogKeeper(); err != nil {
			k.options.Logger.Warn("no log will be rotated between this kubelet and the next", "error", err)
		} else {
			defer func() { release(!podsStopped) }()
		}
	}
	services, serving := errgroup.WithContext(k.life)
	services.Go(func() error { worker.BoundOutput(serving, string(dir), k.node.Runtime, k.options.Logger); return nil })
	services.Go(func() error { return k.node.Devices.Run(serving) })
	services.Go(func() error {
		handlers := map[string]registry.Handler{registerapi.CSIPlugin: k.drivers, registerapi.DRAPlugin: k.node.Claims, registerapi.DevicePlugin: k.node.Devices}
		return registry.Watch(serving, dir.PluginRegistry(), handlers, k.options.Logger)
	})
	services.Go(func() error {
		return podresources.NewServer(podResourcesProvider{k}).Serve(serving, dir.PodResourcesSocket())
	})
	api := server.New(k.snapshot, k.node.Runtime, k.meter)
	services.Go(func() error { return socket.ServeHTTP(serving, dir.APISocket(), api) })

	ctx, cancel := k.untilStoppable(ctx)
	defer cancel()
	defer context.AfterFunc(serving, cancel)()
	services.Go(func() error { k.watchPressure(ctx); return nil })
	updates := k.options.Updates
	if k.membership != nil {
		cluster := joined{k, make(chan PodUpdate), ctx.Done()}
		services.Go(func() error { return cluster.run(serving, api) })
		updates = cluster.updates
	}
	k.SyncLoop(ctx, updates, k)

	var err error
	if stop := k.options.StopPodsOnExit; stop != nil && stop() && serving.Err() == nil {
		k.stopping.Store(true)
		k.nodeChanged()
		err = errors.Join(k.stopPods(), k.node.Cgroups.Close(context.WithoutCancel(ctx)))
		podsStopped = err == nil
	}
	k.leaveOrphans()
	k.end()
	k.working.Wait()
	return errors.Join(err, services.Wait())
}
