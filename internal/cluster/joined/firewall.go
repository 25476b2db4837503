package joined

import (
	"context"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/host/iptables"
)

// Add-ons count on the chains that upstream's kubelet makes. They stay when the node
// stops, as kube-proxy's own do.
const (
	// hintChain is empty. An add-on's image uses whichever of iptables-nft and iptables-legacy shows it.
	hintChain = "KUBE-IPTABLES-HINT"
	// firewallChain keeps other machines from 127.0.0.0/8, which kube-proxy makes routable. Its rule also
	// has the kernel load connection tracking, and kube-proxy does not start without that.
	firewallChain = "KUBE-FIREWALL"
	// firewallPeriod is how soon the chains return after a firewall's reload has removed them.
	firewallPeriod = time.Minute
)

// firewallRules are exactly those that kube-proxy writes too, so that neither is doubled.
var firewallRules = []iptables.Rule{
	{Table: "filter", Chain: "INPUT", Spec: []string{"-j", firewallChain}, First: true},
	{Table: "filter", Chain: "OUTPUT", Spec: []string{"-j", firewallChain}, First: true},
	{Table: "filter", Chain: firewallChain, Spec: []string{
		"-m", "comment", "--comment", "block incoming localnet connections", "-d", "127.0.0.0/8", "!", "-s", "127.0.0.0/8",
		"-m", "conntrack", "!", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", "DROP",
	}},
}

func ensureFirewall(ctx context.Context) error {
	if err := iptables.EnsureChain(ctx, "mangle", hintChain); err != nil {
		return err
	}
	if err := iptables.EnsureChain(ctx, "filter", firewallChain); err != nil {
		return err
	}
	return iptables.Ensure(ctx, firewallRules...)
}

// keepFirewall makes the chains before it returns, and restores them until stop is called.
// A failure does not stop the node, since a cluster may have no add-on that uses iptables.
func (c *Config) keepFirewall(ctx context.Context) (stop func()) {
	if c.Runtime.Network == containerd.None {
		return func() {}
	}
	var failures logonce.Filter
	ensure := func(ctx context.Context) {
		if err := ensureFirewall(ctx); ctx.Err() == nil && failures.Fresh(err) {
			c.Kubelet.Logger.Warn("cannot make the iptables chains that kube-proxy and network add-ons expect", "error", err)
		}
	}
	ensure(ctx)
	return async.Start(ctx, func(ctx context.Context) {
		for async.Sleep(ctx, firewallPeriod) == nil {
			ensure(ctx)
		}
	})
}
