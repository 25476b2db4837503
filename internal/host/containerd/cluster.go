package containerd

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/iptables"
)

// containerd takes a pod off the network by its present configuration, whichever put
// it there. So one that has pods on the bridge keeps that configuration until they have
// gone, and only then moves to the cluster's network.

const (
	// ClusterCNIConfig is where a cluster's network puts its configuration.
	ClusterCNIConfig = "/etc/cni/net.d"
	// addOnPlugins is where it puts its plugins.
	addOnPlugins = "/opt/cni/bin"
	// pluginLinks has a link to each plugin, since containerd 1 looks in only one directory.
	pluginLinks = "cni-plugins"
	// networkPeriod is how often berth looks for new plugins, and for an empty bridge.
	networkPeriod = time.Second
)

var errLeavingBridge = errors.New("pods from an earlier start are still on berth's own bridge, and the cluster's network takes over once they have gone: " +
	"delete them, or stop berth with SIGTERM and start it again; to keep the bridge, give --network bridge")

// NetworkClosed says why no new pod may be put on the network, or returns nil.
func (d *Daemon) NetworkClosed() error {
	if d.leavingBridge.Load() {
		return errLeavingBridge
	}
	return nil
}

// chooseNetwork keeps the bridge for the pods that are on it.
func (d *Daemon) chooseNetwork() {
	if d.Network == Machine && len(d.leaseHolders()) > 0 {
		d.Log.Warn("no new pod gets a network yet", "because", errLeavingBridge)
		d.Network, d.Subnet = Bridge, d.lastSubnet()
		d.leavingBridge.Store(true)
	}
	d.linkPlugins()
}

// lastSubnet returns the bridge's subnet as it was last configured, or none. Taking a pod off the bridge works with any.
func (d *Daemon) lastSubnet() netip.Prefix {
	type plugin struct{ IPAM struct{ Subnet netip.Prefix } }
	list, _ := files.ReadJSON[struct{ Plugins []plugin }](filepath.Join(d.Dir, networkFile))
	if len(list.Plugins) == 0 {
		return netip.Prefix{}
	}
	return list.Plugins[0].IPAM.Subnet
}

// linkPlugins prefers a cluster's plugins to the distribution's. What it cannot
// link shows in containerd's error for a pod, and is tried again.
func (d *Daemon) linkPlugins() {
	if d.Network != Machine {
		return
	}
	links, linked := filepath.Join(d.Dir, pluginLinks), map[string]bool{}
	_ = os.MkdirAll(links, 0o700)
	for _, dir := range append([]string{addOnPlugins}, standardPlugins...) {
		names, _ := files.Names(dir)
		for _, name := range names {
			link, plugin := filepath.Join(links, name), filepath.Join(dir, name)
			if target, _ := os.Readlink(link); !linked[link] && target != plugin {
				_ = os.Remove(link)
				_ = os.Symlink(plugin, link)
			}
			linked[link] = true
		}
	}
}

// watch returns nil once containerd has ended, and tends the cluster's network until then.
func (d *Daemon) watch(ctx context.Context) error {
	for d.Network == Machine || d.leavingBridge.Load() {
		pause, cancel := context.WithTimeout(ctx, networkPeriod)
		err := d.process.Wait(pause)
		if cancel(); err == nil || ctx.Err() != nil {
			return err
		}
		if d.leavingBridge.Load() && d.emptyBridge(ctx) {
			if err := d.leaveBridge(ctx); err != nil {
				d.Log.Error("cannot move to the cluster's network", "error", err)
			}
		}
		d.linkPlugins()
	}
	return d.process.Wait(ctx)
}

// emptyBridge takes the sandboxes that have died off the bridge, and says whether none is left on it.
func (d *Daemon) emptyBridge(ctx context.Context) (empty bool) {
	conn, err := socket.GRPC(d.Socket())
	if err != nil {
		return false
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, stopTimeout)
	defer cancel()
	client, holders := runtimeapi.NewRuntimeServiceClient(conn), d.leaseHolders()
	reply, err := client.ListPodSandbox(ctx, new(runtimeapi.ListPodSandboxRequest))
	empty = err == nil
	for _, s := range reply.GetItems() {
		if slices.Contains(holders, s.GetId()) && !stopIfDead(ctx, client, s) {
			empty = false
		}
	}
	return empty
}

// stopIfDead leaves a sandbox that still has a running container to the kubelet, which stops that gracefully.
func stopIfDead(ctx context.Context, client runtimeapi.RuntimeServiceClient, s *runtimeapi.PodSandbox) (stopped bool) {
	if s.GetState() == runtimeapi.PodSandboxState_SANDBOX_READY {
		return false
	}
	running, err := client.ListContainers(ctx, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		PodSandboxId: s.GetId(), State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING},
	}})
	if err != nil || len(running.GetContainers()) > 0 {
		return false
	}
	_, err = client.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: s.GetId()})
	return err == nil
}

// leaveBridge starts containerd again, for the cluster's network. Running containers go on.
func (d *Daemon) leaveBridge(ctx context.Context) error {
	d.Log.Info("the last pod has left berth's bridge; restarting containerd for the cluster's network")
	if err := errors.Join(d.removeBridge(), iptables.Remove(ctx, d.bridgeRules()...), os.RemoveAll(filepath.Join(d.Dir, "addresses"))); err != nil {
		return err
	}
	d.Network = Machine
	d.linkPlugins()
	if err := d.configure(ctx); err != nil {
		return err
	}
	d.leavingBridge.Store(false)
	return d.ensureRunning(ctx)
}
