package standalone

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"berth.io/berth/internal/containerd"
	"berth.io/berth/internal/control"
	"berth.io/berth/internal/kubeletdir"
	"berth.io/berth/internal/sharedmount"
	"berth.io/berth/internal/socket"
	"berth.io/berth/kubelet"
)

// Run runs the node's pods while body does, and then stops them gracefully,
// unmounts their volumes and stops containerd. The context of body ends with ctx,
// or when a part of the node fails.
func (n *Node) Run(ctx context.Context, body func(context.Context) error) (err error) {
	dir, runtimeDir := n.KubeletDir(), filepath.Join(n.Root, "containerd")
	if len(n.dormant) > 0 && containerd.InUse(ctx, runtimeDir) {
		return fmt.Errorf("pods that berth node started on %s are still running, and may be using its claims; start berth node, and stop it", n.Root)
	}
	if socket.Live(ctx, kubeletdir.Dir(dir).DevicePluginSocket()) {
		return fmt.Errorf("another kubelet serves %s; use another --kubelet-dir", dir)
	}
	if err := sharedmount.Share(dir); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sharedmount.Unshare(dir)) }()
	n.log.Info("starting containerd; it enforces no CPU or memory limit, because berth leaves cgroups alone")
	daemon, err := containerd.Start(ctx, containerd.Config{Dir: runtimeDir, Network: n.config.Network, Log: n.log})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, daemon.Stop()) }()
	for _, archive := range n.config.ImageArchives {
		n.log.Info("loading images", "archive", archive)
		if err := daemon.Import(ctx, archive); err != nil {
			return err
		}
	}

	// Each layer outlasts the one above it, which needs it in order to stop.
	ctx, fail := context.WithCancel(ctx)
	defer fail()
	return beneath(ctx, fail, func(ctx context.Context) error { daemon.Supervise(ctx); return nil }, func() error {
		return beneath(ctx, fail, n.agent.Run, func() error {
			return beneath(ctx, fail, n.kubelet(daemon.Socket()), func() error { return n.serve(ctx, body) })
		})
	})
}

// beneath runs service until above has returned, even if ctx ends before that.
// It calls fail if the service ends first.
func beneath(ctx context.Context, fail func(), service func(context.Context) error, above func() error) error {
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	ended := make(chan error, 1)
	go func() {
		defer fail()
		ended <- service(ctx)
	}()
	err := above()
	stop()
	return errors.Join(err, <-ended)
}

func (n *Node) kubelet(runtimeSocket string) func(context.Context) error {
	options := kubelet.Options{
		Nodename: n.Name, KubeletDir: n.KubeletDir(), RuntimeEndpoint: runtimeSocket,
		Cluster: n.cluster, Updates: n.updates, StopPodsOnExit: true, Logger: n.log,
	}
	for _, pod := range n.dormant {
		options.Dormant = append(options.Dormant, pod.UID)
	}
	return func(ctx context.Context) error {
		defer close(n.kubeletGone)
		return kubelet.Run(ctx, options)
	}
}

func (n *Node) serve(ctx context.Context, body func(context.Context) error) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	parts, ctx := errgroup.WithContext(ctx)
	parts.Go(func() error { n.keepReconciling(ctx); return nil })
	parts.Go(func() error { return socket.ServeHTTP(ctx, control.Socket(n.Root), n.routes()) })
	if n.config.Manifests != "" {
		parts.Go(func() error { return n.follow(ctx, n.config.Manifests) })
	}
	err := body(ctx)
	stop()
	err = errors.Join(err, parts.Wait())
	if n.config.Transient {
		_, failure := n.Delete(context.WithoutCancel(ctx), n.everythingRunning())
		err = errors.Join(err, failure)
	}
	return err
}

// everythingRunning is the request that deletes all pods and workloads.
func (n *Node) everythingRunning() (request control.Deletion) {
	for key := range n.store.Snapshot() {
		if Runs(key.Kind) {
			request.Keys = append(request.Keys, key)
		}
	}
	return request
}
