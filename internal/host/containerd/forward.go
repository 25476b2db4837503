package containerd

import (
	"context"
	"fmt"

	"berth.io/berth/internal/host/iptables"
)

// forwardRules let pods out, and replies and host ports in, where the FORWARD
// policy is DROP, as Docker makes it. The machine's own rules come first.
func (d *Daemon) forwardRules() []iptables.Rule {
	if d.Network != Bridge {
		return nil
	}
	return d.bridgeRules()
}

func (d *Daemon) bridgeRules() []iptables.Rule {
	name, _ := d.Bridge()
	return []iptables.Rule{
		{Table: "filter", Chain: "FORWARD", Spec: []string{"-i", name, "-j", "ACCEPT"}},
		{Table: "filter", Chain: "FORWARD", Spec: []string{"-o", name, "-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", "ACCEPT"}},
	}
}

func (d *Daemon) allowForwarding(ctx context.Context) error {
	if err := iptables.Ensure(ctx, d.forwardRules()...); err != nil {
		return fmt.Errorf("let pods' traffic through: %w", err)
	}
	return nil
}
