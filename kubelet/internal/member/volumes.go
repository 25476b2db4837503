package member

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/csiclient"
)

// managedAttachAnnotation has the attach-detach controller look after a Node.
const managedAttachAnnotation = "volumes.kubernetes.io/controller-managed-attach-detach"

var errAway = errors.New("the API server is away")

// Node implements volume.ControlPlane.
func (m *Member) Node() (*corev1.Node, error) {
	if node := m.nodes.Get(m.Name); node != nil {
		return node, nil
	}
	return get[*corev1.Node](m.copies, reference{nodeKind, "", m.Name})
}

// Attachment implements volume.ControlPlane. No copy stands in for the server,
// since the volume may have been given to another node meanwhile.
func (m *Member) Attachment(ctx context.Context, driver, handle string) (map[string]string, error) {
	node := m.nodes.Get(m.Name)
	if node == nil {
		return nil, fmt.Errorf("cannot tell whether the volume is attached to this node: %w", errAway)
	}
	return m.attachment(ctx, node, driver, handle)
}

// UseAttachment implements volume.ControlPlane.
func (m *Member) UseAttachment(ctx context.Context, driver, handle string) (map[string]string, error) {
	node, err := m.reportNodeAfresh(ctx)
	if err == nil && !slices.Contains(node.Status.VolumesInUse, csiclient.UniqueName(driver, handle)) {
		err = errors.New("the Node does not list it")
	}
	if err != nil {
		return nil, fmt.Errorf("report the volume as in use: %w", err)
	}
	return m.attachment(ctx, node, driver, handle)
}

func (m *Member) attachment(ctx context.Context, node *corev1.Node, driver, handle string) (map[string]string, error) {
	name := fmt.Sprintf("csi-%x", sha256.Sum256([]byte(handle+driver+m.Name)))
	waiting := fmt.Errorf("waiting for CSI driver %s to attach the volume, by VolumeAttachment %s", driver, name)
	listed := func(v corev1.AttachedVolume) bool { return v.Name == csiclient.UniqueName(driver, handle) }
	attachment, err := m.Client.VolumeAttachments.Get(ctx, name)
	switch {
	// The Node authorizer forbids reading one that does not exist.
	case apierrors.IsNotFound(err), apierrors.IsForbidden(err):
		return nil, fmt.Errorf("waiting for the volume to be attached: there is no VolumeAttachment %s, which CSI driver %s needs "+
			"unless its CSIDriver sets attachRequired to false", name, driver)
	case err != nil:
		return nil, fmt.Errorf("read VolumeAttachment %s: %w", name, err)
	case attachment.DeletionTimestamp != nil:
		return nil, fmt.Errorf("%w, which is being detached", waiting)
	case !attachment.Status.Attached && attachment.Status.AttachError != nil:
		return nil, fmt.Errorf("%w: %s", waiting, attachment.Status.AttachError.Message)
	// The controller takes a volume off the Node's list before it detaches it.
	case !attachment.Status.Attached || !slices.ContainsFunc(node.Status.VolumesAttached, listed):
		return nil, waiting
	}
	return attachment.Status.AttachmentMetadata, nil
}

// VolumeReleased implements volume.ControlPlane.
func (m *Member) VolumeReleased() { m.nodeWork.Add(nodeKey) }

// volumesInUse takes nothing off the Node's list unless it is sure of all that the kubelet has.
func (m *Member) volumesInUse(stored []corev1.UniqueVolumeName) []corev1.UniqueVolumeName {
	names, complete := m.kubelet.VolumesInUse()
	if !complete {
		names = append(names, stored...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// wakeForAttachments wakes the pods with claims, if what is attached to the Node has changed.
func (m *Member) wakeForAttachments(old, node *corev1.Node) {
	if old == nil || node == nil || equality.Semantic.DeepEqual(old.Status.VolumesAttached, node.Status.VolumesAttached) {
		return
	}
	var pods []*corev1.Pod
	m.mu.Lock()
	for _, e := range m.entries {
		if len(podspec.ClaimNames(e.pod)) > 0 && (e.status == nil || e.status.Phase == corev1.PodPending) {
			pods = append(pods, e.pod)
		}
	}
	m.mu.Unlock()
	m.kubelet.HandlePodReconcile(pods)
}

// ReportExpansion implements volume.ControlPlane. It patches, since NodeRestriction
// refuses an update that drops the fields of a newer server.
func (m *Member) ReportExpansion(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*corev1.PersistentVolumeClaim, error) {
	if m.away() {
		return nil, errAway
	}
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	states := map[corev1.ResourceName]any{corev1.ResourceStorage: nil}
	if state := claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]; state != "" {
		states[corev1.ResourceStorage] = state
	}
	err := m.Client.Claims.Patch(ctx, claim, map[string]any{
		"metadata": map[string]any{"resourceVersion": claim.ResourceVersion},
		"status":   map[string]any{"capacity": claim.Status.Capacity, "conditions": claim.Status.Conditions, "allocatedResourceStatuses": states},
	}, "status")
	if err != nil {
		return nil, err
	}
	return m.Client.Claims.In(claim.Namespace).Get(ctx, claim.Name)
}
