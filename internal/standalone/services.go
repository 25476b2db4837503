package standalone

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/services"
	"berth.io/berth/internal/standalone/store"
)

// withServices serves Service names while run does, if pods are on berth's own
// bridge, and tells run the resolvers that they are to use.
func (n *Node) withServices(ctx context.Context, run func(clusterDNS []string) error) (err error) {
	runtime := n.config.Runtime
	if runtime.Socket != "" || runtime.Network != containerd.Bridge {
		return run(nil)
	}
	var config services.Config
	runtime.Dir = supervisor.RuntimeDir(n.Root)
	config.Bridge, config.Subnet = runtime.Bridge()
	if n.services, err = services.Start(ctx, config); err != nil {
		return err
	}
	err = errors.Join(run([]string{services.Resolver().String()}), n.services.Stop())
	if supervisor.Detached(ctx) || errors.Is(err, supervisor.ErrDetach) {
		return err
	}
	return errors.Join(err, n.services.Remove(context.WithoutCancel(ctx)))
}

func (n *Node) updateServices(ctx context.Context) error {
	objects := n.store.Snapshot()
	switch all := store.List[*corev1.Service](objects); {
	case n.services != nil:
		return n.services.Update(ctx, all, store.List[*corev1.Pod](objects))
	case len(all) > 0 && !n.warnedOfServices:
		n.warnedOfServices = true
		n.log.Warn("Service names do not resolve, because pods are not on berth's own bridge")
	}
	return nil
}

// offBridge gives a pod on the machine's network the machine's resolvers, since
// Services answer only on the bridge.
func offBridge(pod *corev1.Pod) *corev1.Pod {
	if !pod.Spec.HostNetwork || pod.Spec.DNSPolicy != corev1.DNSClusterFirstWithHostNet {
		return pod
	}
	changed := *pod
	changed.Spec.DNSPolicy = corev1.DNSDefault
	return &changed
}
