package containerd

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"berth.io/berth/internal/program"
)

// forwardRules let pods out, and replies and host ports in, where the FORWARD
// policy is DROP, as Docker makes it.
func (d *Daemon) forwardRules() [][]string {
	name, _ := d.bridge()
	return [][]string{
		{"FORWARD", "-i", name, "-j", "ACCEPT"},
		{"FORWARD", "-o", name, "-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED,DNAT", "-j", "ACCEPT"},
	}
}

func iptables(ctx context.Context, verb string, rule []string) error {
	_, err := program.Run(ctx, "iptables", slices.Concat([]string{"--wait", verb}, rule)...)
	return err
}

// allowForwarding appends its rules, so the machine's own come first.
func (d *Daemon) allowForwarding(ctx context.Context) error {
	for _, rule := range d.forwardRules() {
		if iptables(ctx, "--check", rule) == nil {
			continue
		}
		if err := iptables(ctx, "--append", rule); err != nil {
			return fmt.Errorf("let pods' traffic through: %w", err)
		}
	}
	return nil
}

func (d *Daemon) removeForwarding() (err error) {
	for _, rule := range d.forwardRules() {
		if d.Network == Bridge && iptables(context.Background(), "--check", rule) == nil {
			err = errors.Join(err, iptables(context.Background(), "--delete", rule))
		}
	}
	return err
}
