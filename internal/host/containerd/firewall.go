package containerd

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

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

const criSandboxes = "io.containerd.grpc.v1.cri/sandboxes"

// removeSandboxRules removes what CNI's plugins added for the host ports and masquerading of
// sandboxes that no containerd will stop. Such a rule would take a port from the pod that has it next.
func (d *Daemon) removeSandboxRules(ctx context.Context) error {
	var comments []string
	sandboxes, _ := os.ReadDir(filepath.Join(d.Dir, "root", criSandboxes)) // It is missing until the first pod.
	for _, sandbox := range sandboxes {
		comments = append(comments, ` id: \"`+sandbox.Name()+`\"`)
	}
	if len(comments) == 0 {
		return nil
	}
	return iptables.RemoveCommented(ctx, "nat", "CNI-", comments)
}
