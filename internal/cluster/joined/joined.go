// Package joined runs a machine as a node of a cluster: runtime, agent and kubelet
// in one process, under the node's one identity.
package joined

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/cluster/nodesync"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/kubelet"
)

// Config configures Run.
type Config struct {
	Root    string
	Runtime supervisor.Runtime
	// Kubelet needs a Kubeconfig, a Nodename, a KubeletDir and a Logger.
	Kubelet kubelet.Options
	// Run fills in what Agent has in common with the kubelet.
	Agent nodesync.Config
	// Manifests, if set, is a directory of static pods.
	Manifests string
}

// Run joins the cluster and runs its pods until ctx ends, and then stops as nodestack does.
func Run(ctx context.Context, c Config) error {
	log := c.Kubelet.Logger
	c.Kubelet.NodeLabels = labels.Merge(c.Kubelet.NodeLabels, labels.Set{v1alpha1.BuiltinAgentLabel: "true"})
	storage.ThawSources(c.Root, log)
	supervisor.FreeSpace(c.Root, supervisor.StartPieces)
	c.Runtime.ImageArchives = c.Runtime.LoadableArchives(c.Root, log)
	if err := c.join(ctx); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	defer c.keepFirewall(ctx)()
	c.Agent.NodeName = c.Kubelet.Nodename
	c.Agent.Agent.Root, c.Agent.Agent.KubeletDir, c.Agent.Agent.Log = c.Root, c.Kubelet.KubeletDir, log
	c.Agent.Agent.DRA.Unfenced = c.Runtime.Unfenced(ctx, c.Root)
	c.Kubelet.ReserveDevice = c.reserveDevice
	updates := make(chan kubelet.PodUpdate, 1) // A kubelet that is stopped as it starts still needs the first.
	if c.Manifests != "" {
		c.Kubelet.Updates = updates
	}
	stack := supervisor.Stack{
		Root: c.Root, Runtime: c.Runtime, Kubelet: c.Kubelet, Log: log,
		Agent: func(ctx context.Context) error { return runAgent(ctx, c.Agent) },
	}
	return stack.Run(ctx, func(ctx context.Context) (err error) {
		defer async.Start(ctx, c.keepReserve)()
		log.Info("the node has joined", "name", c.Kubelet.Nodename, "root", c.Root)
		if c.Manifests != "" {
			err = followStatic(ctx, c.Manifests, c.Kubelet, updates)
		} else {
			<-ctx.Done()
		}
		log.Info("stopping the node", "cause", context.Cause(ctx))
		return err
	})
}

// reserveDevice asks the agent, which has the ledger. While that does not answer, no pod gets a device.
func (c *Config) reserveDevice(ctx context.Context, pod types.UID, number uint64) error {
	_, err := control.ReserveDevice.Call(ctx, c.Root, control.PodDevice{Pod: pod, Number: blockdev.Number{Major: unix.Major(number), Minor: unix.Minor(number)}})
	if errors.Is(err, control.ErrNotRunning) {
		return errors.New("waiting for berth's agent to say whether it has that device")
	}
	return err
}

// join gives the agent its client, and the runtime its subnet if it needs one.
func (c *Config) join(ctx context.Context) error {
	c.Kubelet.RuntimeEndpoint = c.Runtime.Socket
	identity, node, err := kubelet.Join(ctx, c.Kubelet)
	if err != nil {
		return err
	}
	if c.Agent.Client, err = kube.New(identity); err != nil {
		return err
	}
	c.Agent.Agent.NodeID = nodecapacity.NodeID(node)
	if r := c.Runtime; r.Socket != "" || r.Network != containerd.Bridge || r.Subnet.IsValid() {
		return nil
	}
	if node.Spec.PodCIDR == "" {
		c.Kubelet.Logger.Info("waiting for the Node's podCIDR; if the cluster allocates none, give --subnet")
		if node, err = awaitPodCIDR(ctx, c.Agent.Client, node.Name); err != nil {
			return err
		}
	}
	for _, cidr := range append(node.Spec.PodCIDRs, node.Spec.PodCIDR) {
		if subnet, err := netip.ParsePrefix(cidr); err == nil && subnet.Addr().Is4() {
			c.Runtime.Subnet = subnet.Masked()
			return nil
		}
	}
	return errors.New("berth's bridge needs an IPv4 podCIDR, and the Node has " + node.Spec.PodCIDR + "; give --subnet, or leave out --network to use the cluster's")
}

func awaitPodCIDR(ctx context.Context, client *kube.Client, name string) (*corev1.Node, error) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	nodes := client.Nodes.Where(metav1.ObjectNameField, name).Cache(kube.CacheOptions[*corev1.Node]{})
	if err := kube.Follow(ctx, &tasks, nodes); err != nil {
		return nil, fmt.Errorf("read the Node: %w", err)
	}
	return nodes.Await(ctx, name, func(node *corev1.Node) bool { return node != nil && node.Spec.PodCIDR != "" })
}

// reservePeriod is how often a node takes back the reserve that a start gave up.
const reservePeriod = 5 * time.Second

// keepReserve holds space for the next start, until ctx ends.
func (c *Config) keepReserve(ctx context.Context) {
	var failures logonce.Filter
	for {
		if err := supervisor.RefillReserve(c.Root); failures.Fresh(err) {
			c.Kubelet.Logger.Warn("cannot hold space in reserve on the root", "error", err)
		}
		if async.Sleep(ctx, reservePeriod) != nil {
			return
		}
	}
}

// patience is how long the API server gets to answer.
const patience = 5 * time.Second

// runAgent serves the volumes and devices that pods have already while the API
// server is away, and then opens the agent afresh, by the server's records.
func runAgent(ctx context.Context, config nodesync.Config) error {
	ask := func() error {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		_, err := config.Client.Nodes.Find(ctx, config.NodeName)
		return err
	}
	if ask() != nil && ctx.Err() == nil {
		config.Agent.DRA.Objects, config.Agent.DRA.NodeName = config.Client, config.NodeName
		away, back := context.WithCancel(ctx)
		var asking sync.WaitGroup
		asking.Go(func() {
			defer back()
			_ = kube.Persist(away, config.Agent.Log, ask) // Only ctx makes it fail.
		})
		if err := runAlone(away, config.Agent); err != nil && away.Err() == nil {
			config.Agent.Log.Warn("volumes and devices must wait for the API server", "error", err)
		}
		asking.Wait()
	}
	return nodesync.Run(ctx, config)
}

func runAlone(ctx context.Context, config agent.Config) error {
	config.Mirror, config.Clustered = frozen{storage.DefaultMirror(config.Root)}, true
	alone, err := agent.Open(ctx, config)
	if err != nil {
		return err
	}
	return errors.Join(alone.Run(ctx), alone.Close())
}

// frozen lets no disk change hands, since the cluster's record could not follow.
type frozen struct{ ledger.Mirror }

func (f frozen) Save(ctx context.Context, owners ledger.Owners) error {
	if last, err := f.Load(ctx); err == nil && last.Same(owners) {
		return nil
	}
	return errors.New("the API server is away, and keeps the owners of disks")
}
