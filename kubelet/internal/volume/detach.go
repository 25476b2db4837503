package volume

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/kubelet/internal/mounts"
)

// DetachBusy takes away the mounts that have made Unmount fail by being in use, so
// that it can go on. Each filesystem lives on for its users. Other CSI drivers' claims
// stay, since those might then disconnect the disk beneath. The pod's containers must have stopped.
func (m *Manager) DetachBusy(ctx context.Context, uid types.UID) error {
	return m.detach(ctx, uid, func(p publication) error {
		if p.Driver != v1alpha1.CSIDriverName && !p.builtin() {
			return nil
		}
		// The driver gets its turn at the staging path first.
		if mounted, _ := mounts.IsMounted(p.target()); mounted {
			return teardown.Detach(p.target())
		}
		return m.detachStaging(p)
	})
}

// Abandon takes away all the mounts of a pod that Unmount has failed on for good,
// and tells no driver. The records stay, so the next kubelet does. The pod's containers must have stopped.
func (m *Manager) Abandon(ctx context.Context, uid types.UID) error {
	return m.detach(ctx, uid, func(p publication) error {
		return errors.Join(teardown.Detach(p.target()), m.detachStaging(p))
	})
}

func (m *Manager) detach(ctx context.Context, uid types.UID, each func(publication) error) error {
	unlock, err := m.lockPod(ctx, uid)
	if err != nil {
		return err
	}
	defer unlock()
	all, failures := m.publications(uid)
	failures = errors.Join(failures, teardown.DetachBelow(m.PodDir(uid), claimsDir))
	for _, p := range all {
		failures = errors.Join(failures, each(p))
	}
	return failures
}

// detachStaging leaves a volume staged while any pod has it mounted.
func (m *Manager) detachStaging(p publication) error {
	users, err := m.otherUsers(p)
	for _, user := range users {
		if user.mayBePresent() {
			return nil
		}
	}
	if err != nil || !p.Staged {
		return err
	}
	return teardown.Detach(p.stagingPath())
}
