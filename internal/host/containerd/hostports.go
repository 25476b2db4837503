package containerd

import (
	"context"
	"os"
	"path/filepath"

	"berth.io/berth/internal/host/iptables"
)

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
