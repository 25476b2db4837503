package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/sendpod"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/kubelet"
)

// Run runs the node's pods while body does, as supervisor.Stack's Run does.
func (n *Node) Run(ctx context.Context, body func(context.Context) error) error {
	if len(n.dormant) > 0 && containerd.InUse(ctx, supervisor.RuntimeDir(n.Root)) {
		return fmt.Errorf("pods that berth node started on %s are still running, and may be using its claims; start berth node, and stop it", n.Root)
	}
	stack := supervisor.Stack{
		Root: n.Root, Runtime: n.config.Runtime, Agent: n.agent.Run, Log: n.log,
		Kubelet:        kubelet.Options{Nodename: n.Name, KubeletDir: n.KubeletDir(), Cluster: n.cluster, Updates: n.updates, Logger: n.log},
		KubeletStopped: func() { close(n.kubeletGone) },
	}
	stack.Kubelet.Pressure = n.config.Pressure
	stack.Runtime.Resources.MaxPods = cmp.Or(stack.Runtime.Resources.MaxPods, maxPods)
	for _, pod := range n.dormant {
		stack.Kubelet.Dormant = append(stack.Kubelet.Dormant, pod.UID)
	}
	err := n.withServices(ctx, func(clusterDNS []string) error {
		stack.Kubelet.ClusterDNS = clusterDNS
		return n.runStack(ctx, stack, body)
	})
	if supervisor.Detached(ctx) {
		err = errors.Join(err, n.handOver())
	}
	return err
}

// runStack starts the stack again for as long as it fails for lack of space before its kubelet has run.
func (n *Node) runStack(ctx context.Context, stack supervisor.Stack, body func(context.Context) error) error {
	for {
		if !n.config.Transient {
			stack.Runtime.ImageArchives = n.config.Runtime.LoadableArchives(n.Root, n.log)
		}
		err := stack.Run(ctx, func(ctx context.Context) error { return n.serve(ctx, body) })
		select {
		case <-n.kubeletGone:
			return err
		default:
		}
		if n.config.Transient || ctx.Err() != nil || err == nil || !supervisor.IsFull(err) && supervisor.HasSpace(n.Root, supervisor.ChangePieces, supervisor.PieceBytes) {
			return err
		}
		if failure := n.awaitFreeSpace(ctx, err); failure != nil {
			return errors.Join(err, failure)
		}
		if ctx.Err() != nil {
			if n.mayRunContainers(context.WithoutCancel(ctx)) && !supervisor.Detached(ctx) {
				return err // Its pods could not be stopped.
			}
			return nil
		}
	}
}

func (n *Node) serve(ctx context.Context, body func(context.Context) error) error {
	// Commands can connect before body says that the node is ready.
	listener, err := socket.Listen(control.Socket(n.Root))
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	parts, ctx := errgroup.WithContext(ctx)
	n.changing.Lock()
	n.life = ctx
	n.changing.Unlock()
	parts.Go(func() error { n.keepReconciling(ctx); return nil })
	parts.Go(func() error { n.directBackups(ctx); return nil })
	parts.Go(func() error { n.maintainRoot(ctx); return nil })
	parts.Go(func() error { return socket.Serve(ctx, listener, n.routes()) })
	if !n.config.Transient {
		parts.Go(func() error {
			return sendpod.Serve(ctx, filepath.Join(n.Root, "sendpod.sock"), n.config.SendPod, n.sendPod)
		})
	}
	if n.config.Manifests != "" {
		parts.Go(func() error { return n.follow(ctx, n.config.Manifests) })
	}
	err = body(ctx)
	stop()
	err = errors.Join(err, parts.Wait())
	supervisor.FreeSpace(n.Root, supervisor.ChangePieces)
	if n.config.Transient {
		_, failure := n.Delete(context.WithoutCancel(ctx), routes.Deletion{Keys: Running(n.store.Snapshot()).Keys()})
		err = errors.Join(err, failure)
	}
	return err
}

// handOver stores the statuses of pods that keep running, so that the next node
// neither takes them out of their Services nor repeats their startup probes.
func (n *Node) handOver() error {
	return n.store.Edit(func(objects store.Objects) {
		for _, pod := range store.List[*corev1.Pod](objects) {
			setStatus(objects, pod, pod.Status)
		}
	})
}

// resume takes up the stored pods, or sets them aside if the node is transient.
// A stored status is used once, and only while containers still run.
func (n *Node) resume(ctx context.Context) error {
	stored := store.List[*corev1.Pod](n.store.Snapshot())
	if n.config.Transient {
		n.dormant = stored
		return n.store.Note(func(objects store.Objects) { objects.Delete(Running(objects).Keys()...) })
	}
	err := n.store.Edit(func(objects store.Objects) {
		for _, pod := range stored {
			if !podspec.Ended(pod) && pod.Status.Conditions != nil {
				setStatus(objects, pod, corev1.PodStatus{Phase: corev1.PodPending, StartTime: pod.Status.StartTime})
			}
		}
	})
	if err != nil || !containerd.InUse(ctx, supervisor.RuntimeDir(n.Root)) {
		return err
	}
	return n.store.Note(func(objects store.Objects) {
		for _, pod := range stored {
			objects.Put(pod)
		}
	})
}
