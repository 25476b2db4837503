package volume

import (
	"context"
	"fmt"
	"os"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// recoverRecord makes the record of a publication again from the PersistentVolume after which its
// directory is named, so that a damaged file keeps no pod from ending and no volume mounted.
func (m *Manager) recoverRecord(ctx context.Context, p publication) (publication, error) {
	pv, err := m.config.Objects.PersistentVolume(ctx, p.name)
	if err == nil && pv.Spec.CSI == nil {
		err = fmt.Errorf("PersistentVolume %s is not a CSI volume", p.name)
	}
	if err != nil {
		return p, fmt.Errorf("%w, and it cannot be made again (%w): unmount %s by hand", p.damage, err, p.target())
	}
	p.damage, p.record = nil, record{
		Version: recordVersion, volumeID: volumeID{Driver: pv.Spec.CSI.Driver, Handle: pv.Spec.CSI.VolumeHandle},
		Block: ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock, Staged: true,
	}
	if _, err := os.Lstat(p.stagingPath()); err != nil {
		p.Staged = false
	}
	// The record must outlast the mount, or a release that fails halfway would leave the volume staged.
	return p, p.begin()
}
