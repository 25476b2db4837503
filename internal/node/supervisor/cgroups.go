package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/kubelet"
)

// withoutCgroups says why the node's pods get no cgroups from berth. A containerd
// that has pods running stays as it was started.
func (r Runtime) withoutCgroups(ctx context.Context, root string) error {
	switch dir := RuntimeDir(root); {
	case r.Socket == "" && containerd.InUse(ctx, dir) && containerd.HasCgroups(dir):
		return nil
	case r.Resources.LeaveCgroups:
		return errors.New("--no-cgroups is set")
	case cgroup.Usable() == nil && r.Socket == "" && containerd.InUse(ctx, dir):
		return errors.New("containerd was started without them; stop the node and start it again")
	}
	return cgroup.Usable()
}

// Unfenced reports whether containers will run with no device cgroup.
func (r Runtime) Unfenced(ctx context.Context, root string) bool {
	return r.Socket == "" && r.withoutCgroups(ctx, root) != nil
}

// chooseCgroups makes the kubelet and containerd agree on whether pods have cgroups.
func (s *Stack) chooseCgroups(ctx context.Context) error {
	why := s.Runtime.withoutCgroups(ctx, s.Root)
	s.Kubelet.Resources = s.Runtime.Resources
	s.Runtime.Cgroups, s.Kubelet.Resources.LeaveCgroups = why == nil, why != nil
	switch policy := s.Runtime.Resources.NUMAPolicy; {
	case why != nil && policy != "" && policy != kubelet.NUMANone:
		return fmt.Errorf("--numa-policy %s needs cgroups: %w", policy, why)
	case why != nil:
		s.Log.Info("leaving cgroups alone, so no CPU or memory limit is enforced", "because", why)
	default:
		// containerd inherits this, and gives no container a lower score than its own.
		if err := os.WriteFile("/proc/self/oom_score_adj", []byte("-999"), 0); err != nil {
			s.Log.Warn("berth and Guaranteed pods are not spared when the machine runs out of memory", "error", err)
		}
	}
	return nil
}
