package containerd

import (
	"context"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/iptables"
)

const criSandboxes = "io.containerd.grpc.v1.cri/sandboxes"

// sandboxDir is where containerd keeps a directory for each sandbox.
func (d *Daemon) sandboxDir() string { return filepath.Join(d.Dir, "root", criSandboxes) }

func (d *Daemon) sandboxIDs() []string {
	ids, _ := files.Names(d.sandboxDir()) // It is missing until the first pod.
	return ids
}

// leases returns the file of each address on the bridge, by the id of the sandbox that has it.
func (d *Daemon) leases() map[string]string {
	name, _ := d.Bridge()
	dir, leases := filepath.Join(d.Dir, "addresses", name), map[string]string{}
	names, _ := files.Names(dir) // It is missing until the first pod.
	for _, lease := range names {
		if _, err := netip.ParseAddr(lease); err == nil {
			id, _, _ := strings.Cut(files.Text(dir, lease), "\n") // One that has just gone names nobody.
			leases[strings.TrimSpace(id)] = filepath.Join(dir, lease)
		}
	}
	return leases
}

// leaseHolders returns the ids of the sandboxes that have an address on the bridge.
func (d *Daemon) leaseHolders() []string { return slices.Collect(maps.Keys(d.leases())) }

// releaseStaleLeases frees the addresses and host ports of sandboxes that are gone. One
// that was put on the bridge and removed under the network None leaves both.
func (d *Daemon) releaseStaleLeases(ctx context.Context) {
	stale := d.leases()
	maps.DeleteFunc(stale, func(id, _ string) bool { return files.Exists(d.sandboxDir(), id) })
	err := removeRules(ctx, slices.Collect(maps.Keys(stale)))
	if err == nil {
		err = files.Remove(slices.Collect(maps.Values(stale))...)
	}
	if err != nil {
		d.Log.Warn("the host ports of pods that are gone may stay forwarded", "error", err)
	}
}

// removeSandboxRules is removeRules for all sandboxes, once no containerd will stop them.
func (d *Daemon) removeSandboxRules(ctx context.Context) error {
	return removeRules(ctx, d.sandboxIDs())
}

// removeRules removes what CNI's plugins added for the host ports and masquerading
// of those sandboxes. Such a rule would take a port from the pod that has it next.
func removeRules(ctx context.Context, ids []string) error {
	if len(ids) == 0 {
		return nil
	}
	var comments []string
	for _, id := range ids {
		comments = append(comments, ` id: \"`+id+`\"`)
	}
	return iptables.RemoveCommented(ctx, "nat", "CNI-", comments)
}
