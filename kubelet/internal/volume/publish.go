package volume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/kubelet/internal/mounts"
)

func (m *Manager) setUpClaim(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, claim string) error {
	earlier, err := m.publicationOf(pod.UID, claim)
	if err != nil {
		return err
	}
	if earlier != nil {
		published, err := m.published(*earlier)
		if err != nil {
			return err
		}
		if published {
			return applyGroup(ctx, pod, *earlier)
		}
	}
	p, err := m.plan(ctx, pod, v, claim)
	if err != nil {
		return err
	}
	// The claim may have been made anew while the node was down.
	if earlier != nil && (earlier.volumeID != p.volumeID || earlier.target() != p.target() || earlier.Staged != p.Staged) {
		if err := m.release(ctx, *earlier); err != nil {
			return err
		}
	}
	if err := m.publish(ctx, p); err != nil {
		return err
	}
	// A full volume may need its space before a container can start. One that cannot grow is still of use.
	if m.canExpand(p.publication, v) {
		m.warn(ctx, pod, v, resizeFailed, m.expand(ctx, pod, p.publication, p.claim, p.pv))
	}
	return applyGroup(ctx, pod, p.publication)
}

func (m *Manager) publish(ctx context.Context, p *plan) error {
	unlock, err := m.volumes.Lock(ctx, p.volumeID)
	if err != nil {
		return err
	}
	defer unlock()
	if p.exclusive || p.builtin() && p.SetGroup {
		users, err := m.otherUsers(p.publication)
		if err != nil {
			return err
		}
		if p.exclusive && len(users) > 0 {
			return fmt.Errorf("waiting for the pod with UID %s to release claim %s, which is ReadWriteOncePod", users[0].pod, p.Claim)
		}
		// A local volume keeps its group while another pod has it mounted.
		p.SetGroup = p.SetGroup && !slices.ContainsFunc(users, publication.mayBePresent)
	}
	if err := p.begin(); err != nil {
		return err
	}
	if p.builtin() {
		err = m.publishBuiltin(ctx, p)
	} else {
		err = m.publishCSI(ctx, p)
	}
	if err != nil {
		return err
	}
	return m.markPublished(p.publication)
}

func (p publication) linkDevice(device string) error {
	return errors.Join(os.MkdirAll(filepath.Dir(p.deviceLink()), 0o750), files.Remove(p.deviceLink()), os.Symlink(device, p.deviceLink()))
}

// applyGroup applies fsGroup once for each time that the volume is mounted.
func applyGroup(ctx context.Context, pod *corev1.Pod, p publication) (err error) {
	if !p.needsGroup() {
		return nil
	}
	if group := fsGroup(pod); group != nil {
		done := false
		if ptr.Deref(pod.Spec.SecurityContext.FSGroupChangePolicy, "") == corev1.FSGroupChangeOnRootMismatch {
			done, err = mounts.HasGroup(p.target(), *group)
		}
		if err == nil && !done {
			err = mounts.SetGroup(ctx, p.target(), *group)
		}
		if err != nil {
			return fmt.Errorf("apply fsGroup: %w", err)
		}
	}
	return os.WriteFile(p.file(groupedFile), nil, 0o600)
}

func (m *Manager) releaseClaims(ctx context.Context, uid types.UID) error {
	all, failures := m.publications(uid)
	for _, p := range all {
		if err := m.release(ctx, p); err != nil {
			failures = errors.Join(failures, fmt.Errorf("release PersistentVolume %s: %w", p.name, err))
		}
	}
	return failures
}

func (m *Manager) release(ctx context.Context, p publication) error {
	if p.damage != nil {
		if errors.Is(p.damage, errOtherVersion) {
			return p.damage
		} else if !p.mayBePresent() {
			return p.erase()
		}
		var err error
		if p, err = m.recoverRecord(ctx, p); err != nil {
			return err
		}
	}
	unlock, err := m.volumes.Lock(ctx, p.volumeID)
	if err != nil {
		return err
	}
	defer unlock()
	if p.builtin() {
		err = m.unpublishBuiltin(p)
	} else {
		err = m.unpublishCSI(ctx, p)
	}
	if err == nil {
		err = p.erase()
	}
	if p.Attached && m.config.ControlPlane != nil {
		m.config.ControlPlane.VolumeReleased()
	}
	return err
}

// erase removes the record, and nothing that could be a user's.
func (p publication) erase() error {
	return files.Remove(p.file("mount"), p.deviceLink(), p.file(publishedFile), p.file(groupedFile), p.file(draftFile), p.file(recordFile), p.dir())
}
