package volume

import (
	"context"
	"errors"
	"fmt"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/kubelet/internal/csiclient"
)

// ControlPlane is what only a node that has joined a cluster can do for its volumes.
type ControlPlane interface {
	// Node returns the Node as it was last seen.
	Node() (*corev1.Node, error)
	// Attachment returns the publish context of a volume that is attached to the node, or says why it is not.
	Attachment(ctx context.Context, driver, handle string) (map[string]string, error)
	// UseAttachment is Attachment, once the server has what InUse returns, which keeps the volume from being detached.
	UseAttachment(ctx context.Context, driver, handle string) (map[string]string, error)
	// VolumeReleased says that InUse may return less. It does not block.
	VolumeReleased()
	// DriverToken returns a current token of the pod's service account.
	DriverToken(ctx context.Context, pod *corev1.Pod, request storagev1.TokenRequest) (authenticationv1.TokenRequestStatus, error)
	// ReportExpansion stores the claim's capacity, conditions and state of expansion, unless
	// it has changed since it was read. It returns the claim as it is then.
	ReportExpansion(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*corev1.PersistentVolumeClaim, error)
}

// InUse lists the attached volumes that the node may have staged or published. Each is listed
// from before its driver is first called until it has been unstaged, whatever restarts lie
// between. If the list is not complete, a record that could name another is unreadable.
func (m *Manager) InUse() (names []corev1.UniqueVolumeName, complete bool) {
	uids, err := m.Pods()
	complete = err == nil
	for _, uid := range uids {
		all, err := m.publications(uid)
		complete = complete && err == nil
		for _, p := range all {
			if p.Attached {
				names = append(names, csiclient.UniqueName(p.Driver, p.Handle))
			}
			complete = complete && (p.damage == nil || !p.mayBePresent())
		}
	}
	return names, complete
}

// needsAttaching takes a nil driver for one that has no CSIDriver, and so has its volumes
// attached if there is a controller to do that.
func (m *Manager) needsAttaching(name string, driver *storagev1.CSIDriver) (bool, error) {
	joined, required := m.config.ControlPlane != nil, (*bool)(nil)
	if driver != nil {
		required = driver.Spec.AttachRequired
	}
	if ptr.Deref(required, false) && !joined {
		return false, fmt.Errorf("CSIDriver %s sets attachRequired: %w", name, errNotJoined)
	}
	return ptr.Deref(required, joined), nil
}

var errNotJoined = errors.New("that needs a node which has joined a cluster")
