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

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/kubelet/internal/csiclient"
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
	return applyGroup(ctx, pod, p.publication)
}

func (m *Manager) publish(ctx context.Context, p *plan) error {
	unlock, err := m.volumes.Lock(ctx, p.volumeID)
	if err != nil {
		return err
	}
	defer unlock()
	if p.exclusive {
		users, err := m.otherUsers(p.publication)
		if err != nil {
			return err
		}
		if len(users) > 0 {
			return fmt.Errorf("waiting for the pod with UID %s to release claim %s, which is ReadWriteOncePod", users[0].pod, p.Claim)
		}
	}
	if err := p.begin(); err != nil {
		return err
	}
	// A node that is there already may lead to another disk by now.
	if stale, _ := p.present(); stale && p.Block {
		if err := p.driver.Unpublish(ctx, p.Handle, p.target()); err != nil {
			return err
		}
	}
	// Staging is repeated for each pod: only the driver knows whether it still holds.
	if p.Staged {
		if err := os.MkdirAll(p.stagingPath(), 0o750); err != nil {
			return err
		}
		if err := p.driver.Stage(ctx, p.stage); err != nil {
			return err
		}
	}
	if p.Block {
		if err := p.linkDevice(); err != nil {
			return err
		}
	}
	if err := p.driver.Publish(ctx, p.publish, p.target(), p.ReadOnly); err != nil {
		return err
	}
	present, err := p.present()
	if err != nil {
		return err
	}
	if !present {
		return fmt.Errorf("CSI driver %s reported success, but nothing is mounted at %s: does it share the kubelet's mounts?", p.Driver, p.target())
	}
	return m.markPublished(p.publication)
}

func (p publication) linkDevice() error {
	return errors.Join(
		os.MkdirAll(filepath.Dir(p.target()), 0o750),
		os.MkdirAll(filepath.Dir(p.deviceLink()), 0o750),
		files.Remove(p.deviceLink()),
		os.Symlink(p.target(), p.deviceLink()),
	)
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
	driver, err := m.config.Drivers.Get(p.Driver)
	if err != nil {
		return err
	}
	unlock, err := m.volumes.Lock(ctx, p.volumeID)
	if err != nil {
		return err
	}
	defer unlock()
	if err := p.forgetProgress(); err != nil {
		return err
	}
	// berth's driver clears what a container has left in a claim. Others do not expect any.
	if p.Driver != v1alpha1.CSIDriverName && !p.Block {
		if err := teardown.Clear(p.target()); err != nil {
			return err
		}
	}
	if err := driver.Unpublish(ctx, p.Handle, p.target()); err != nil {
		return err
	}
	// This fails on a mount that the driver left, and on files written to the bare directory.
	if err := files.Remove(p.target()); err != nil {
		return err
	}
	if err := m.unstageIfLast(ctx, driver, p); err != nil {
		return err
	}
	return p.erase()
}

func (m *Manager) unstageIfLast(ctx context.Context, driver *csiclient.Driver, p publication) error {
	users, err := m.otherUsers(p)
	if err != nil {
		return err
	}
	if p.Block && len(users) == 0 {
		_ = os.Remove(filepath.Dir(p.target())) // It stays if the driver keeps files there.
	}
	staging := p.stagingPath()
	if !p.Staged || slices.ContainsFunc(users, func(user publication) bool { return user.stagingPath() == staging }) {
		return nil
	}
	if p.Driver != v1alpha1.CSIDriverName {
		if err := teardown.Clear(staging); err != nil {
			return err
		}
	}
	if err := driver.Unstage(ctx, p.Handle, staging); err != nil {
		return err
	}
	if mounted, err := mounts.IsMounted(staging); mounted || err != nil {
		return errors.Join(fmt.Errorf("CSI driver %s left %s mounted", p.Driver, staging), err)
	}
	if os.Remove(staging) == nil && !p.Block { // Likewise.
		_ = os.Remove(filepath.Dir(staging))
	}
	return nil
}

// erase removes the record, and nothing that could be a user's.
func (p publication) erase() error {
	return files.Remove(p.file("mount"), p.deviceLink(), p.file(publishedFile), p.file(groupedFile), p.file(draftFile), p.file(recordFile), p.dir())
}
