package volume

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/kubelet/internal/csiclient"
)

const (
	resizeFailed = "FileSystemResizeFailed"
	// noNodeExpansion is how the resizer marks a claim whose driver has done all the work itself.
	noNodeExpansion = "volume.kubernetes.io/node-expansion-not-required"
)

// canExpand reports whether expanding the volume could be this pod's job.
func (m *Manager) canExpand(p publication, v *corev1.Volume) bool {
	return m.config.ControlPlane != nil && !isInline(v) && !p.ReadOnly && (!p.builtin() || p.Driver == localDriver)
}

// expandOnline is expand for a volume that was published earlier. A node may not watch claims, so it reads them.
func (m *Manager) expandOnline(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, p publication) error {
	if !m.canExpand(p, v) {
		return nil
	}
	claim, err := m.config.Objects.PersistentVolumeClaim(ctx, pod.Namespace, p.Claim)
	if err != nil {
		return err
	}
	if has := claim.Status.Capacity.Storage(); stateOf(claim) == "" && has.Cmp(*claim.Spec.Resources.Requests.Storage()) >= 0 && has.Value() <= p.Bytes {
		return nil
	}
	claim, pv, err := m.boundVolume(ctx, pod, v, p.Claim)
	if err != nil || pv.Name != p.name || p.builtin() == (pv.Spec.CSI != nil) {
		return err
	}
	return m.expand(ctx, pod, p, claim, pv)
}

func stateOf(claim *corev1.PersistentVolumeClaim) corev1.ClaimResourceStatus {
	return claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
}

// awaitsNode reports whether the claim's volume has grown to size, and its status waits for a node.
func awaitsNode(claim *corev1.PersistentVolumeClaim, size resource.Quantity) bool {
	switch stateOf(claim) {
	case corev1.PersistentVolumeClaimNodeResizePending, corev1.PersistentVolumeClaimNodeResizeInProgress:
		return size.Cmp(*claim.Status.AllocatedResources.Storage()) >= 0
	case "":
		// An older resizer, or an administrator, only raises the PersistentVolume's capacity.
		return claim.Status.AllocatedResources == nil && size.Cmp(*claim.Status.Capacity.Storage()) > 0
	}
	return false
}

// expand does the node's part in growing a published claim, if one is due, and tells the claim.
func (m *Manager) expand(ctx context.Context, pod *corev1.Pod, p publication, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) error {
	err := m.whilePublished(ctx, p, func(p publication) (err error) {
		size := *pv.Spec.Capacity.Storage()
		switch {
		case size.Value() == p.RefusedBytes:
			return nil
		case awaitsNode(claim, size):
			err = m.expandClaim(ctx, pod, p, claim, pv)
		case stateOf(claim) != "" || claim.Status.Capacity.Storage().Value() <= p.Bytes:
			return nil
		// Another node has finished the claim's expansion, and each that has it mounted must follow.
		case slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteMany) && !metav1.HasAnnotation(claim.ObjectMeta, noNodeExpansion):
			if err = m.grow(ctx, p, pv); errors.Is(err, csiclient.ErrNoExpansion) {
				err = nil
			}
		}
		switch {
		case err == nil:
			p.Bytes = size.Value()
		case status.Code(err) == codes.FailedPrecondition: // CSI forbids a retry while the volume is in use.
			p.RefusedBytes = size.Value()
		default:
			return err
		}
		return errors.Join(err, p.save())
	})
	if apierrors.IsConflict(err) {
		return nil // The next Refresh sees what has changed.
	}
	return err
}

func (m *Manager) expandClaim(ctx context.Context, pod *corev1.Pod, p publication, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) (err error) {
	size := *pv.Spec.Capacity.Storage()
	if stateOf(claim) == corev1.PersistentVolumeClaimNodeResizePending {
		claim = claim.DeepCopy()
		claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage] = corev1.PersistentVolumeClaimNodeResizeInProgress
		if claim, err = m.config.ControlPlane.ReportExpansion(ctx, claim); err != nil {
			return err
		}
	}
	failure := m.grow(ctx, p, pv)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case !awaitsNode(claim, size): // Another has just finished with the claim.
		return failure
	case errors.Is(failure, csiclient.ErrNoExpansion) && stateOf(claim) == "":
		return nil // The resizer is about to finish it.
	case failure != nil:
		_, _ = m.config.ControlPlane.ReportExpansion(ctx, notExpanded(claim, failure)) // The pod's event says the same.
		return failure
	}
	if _, err := m.config.ControlPlane.ReportExpansion(ctx, expanded(claim, size)); err != nil {
		return err
	}
	m.config.Event(pod, corev1.EventTypeNormal, "FileSystemResizeSuccessful", fmt.Sprintf("claim %s has grown to %s", claim.Name, &size))
	return nil
}

// grow makes what the node has of the volume as large as the PersistentVolume.
func (m *Manager) grow(ctx context.Context, p publication, pv *corev1.PersistentVolume) error {
	bytes := pv.Spec.Capacity.Storage().Value()
	if p.builtin() && p.Staged {
		return growFilesystem(ctx, p, bytes)
	} else if p.builtin() {
		return nil
	}
	driver, err := m.config.Drivers.Get(p.Driver)
	if err != nil {
		return err
	}
	v := p.csiVolume(pv)
	if v.Secrets, err = m.secrets(ctx, pv.Spec.CSI.NodeExpandSecretRef); err != nil {
		return err
	}
	return driver.Expand(ctx, v, p.target(), bytes)
}

// expanded returns the claim as it is once it has that size.
func expanded(claim *corev1.PersistentVolumeClaim, size resource.Quantity) *corev1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	claim.Status.Capacity = corev1.ResourceList{corev1.ResourceStorage: size}
	delete(claim.Status.AllocatedResourceStatuses, corev1.ResourceStorage)
	claim.Status.Conditions = slices.DeleteFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return slices.Contains([]corev1.PersistentVolumeClaimConditionType{
			corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
			corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError,
		}, c.Type)
	})
	return claim
}

// notExpanded returns the claim with a failure to grow it. The resizer takes
// up another request only after one that is infeasible.
func notExpanded(claim *corev1.PersistentVolumeClaim, failure error) *corev1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	condition := corev1.PersistentVolumeClaimCondition{
		Type: corev1.PersistentVolumeClaimNodeResizeError, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(), Message: failure.Error(),
	}
	conditions := &claim.Status.Conditions
	i := slices.IndexFunc(*conditions, func(c corev1.PersistentVolumeClaimCondition) bool { return c.Type == condition.Type })
	if i < 0 {
		*conditions = append(*conditions, condition)
	} else {
		(*conditions)[i].Message = condition.Message
	}
	code := status.Code(failure)
	hopeless := code == codes.InvalidArgument || code == codes.OutOfRange || code == codes.NotFound
	givenUp := i >= 0 && code != codes.FailedPrecondition && claim.Spec.Resources.Requests.Storage().Cmp(*claim.Status.AllocatedResources.Storage()) != 0
	if stateOf(claim) != "" && (hopeless || givenUp) {
		claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage] = corev1.PersistentVolumeClaimNodeResizeInfeasible
	}
	return claim
}
