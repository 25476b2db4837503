package volume

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/csiclient"
)

// isInline reports whether the pod itself says all that a PersistentVolume would.
func isInline(v *corev1.Volume) bool { return v.CSI != nil || v.NFS != nil }

// claimName is empty for a volume that is neither a claim nor inline.
func claimName(pod *corev1.Pod, v *corev1.Volume) string {
	if isInline(v) {
		return inlineName(v)
	}
	return podspec.ClaimName(pod, *v)
}

func asksReadOnly(v *corev1.Volume) bool {
	return v.PersistentVolumeClaim != nil && v.PersistentVolumeClaim.ReadOnly || v.CSI != nil && ptr.Deref(v.CSI.ReadOnly, false)
}

// onlyReads reports whether each of the pod's volumes that names claim is read-only.
func onlyReads(pod *corev1.Pod, claim string) bool {
	return !slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return claimName(pod, &v) == claim && !asksReadOnly(&v)
	})
}

// plan is everything needed to publish a claim for a pod.
type plan struct {
	publication
	// claim is nil for an inline volume.
	claim     *corev1.PersistentVolumeClaim
	pv        *corev1.PersistentVolume
	exclusive bool
	// The rest is for a CSI volume.
	driver         *csiclient.Driver
	stage, publish csiclient.Volume
}

func (m *Manager) plan(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, name string) (*plan, error) {
	claim, pv, err := m.boundVolume(ctx, pod, v, name)
	if err != nil {
		return nil, err
	}
	if err := m.checkAffinity(pv); err != nil {
		return nil, err
	}
	p := &plan{claim: claim, pv: pv, exclusive: slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOncePod)}
	p.publication = publication{kubeletDir: m.config.KubeletDir, pod: pod.UID, name: pv.Name, record: record{
		Version:  recordVersion,
		Claim:    name,
		Block:    ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock,
		ReadOnly: onlyReads(pod, name),
	}}
	if claim != nil {
		p.Bytes = claim.Status.Capacity.Storage().Value()
	}
	if pv.Spec.CSI == nil {
		return p, m.planBuiltin(p, pod)
	}
	return p, m.planCSI(ctx, p, pod, isInline(v))
}

// checkAffinity keeps a pod that no scheduler placed from taking what is at this node's path for another node's volume.
// berth's own driver proves which volumes it has.
func (m *Manager) checkAffinity(pv *corev1.PersistentVolume) error {
	affinity, ours := pv.Spec.NodeAffinity, pv.Spec.CSI != nil && pv.Spec.CSI.Driver == v1alpha1.CSIDriverName
	if affinity == nil || affinity.Required == nil || ours || m.config.ControlPlane == nil {
		return nil
	}
	node, err := m.config.ControlPlane.Node()
	if err != nil {
		return fmt.Errorf("read the Node, for the nodeAffinity of PersistentVolume %s: %w", pv.Name, err)
	}
	if matches, err := nodeaffinity.NewLazyErrorNodeSelector(affinity.Required).Match(node); !matches {
		return errors.Join(fmt.Errorf("the nodeAffinity of PersistentVolume %s does not match node %s", pv.Name, node.Name), err)
	}
	return nil
}

// boundVolume returns a claim and the volume that is bound to it, both ways. An inline volume has no claim.
func (m *Manager) boundVolume(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, name string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume, error) {
	if isInline(v) {
		return nil, inlineVolume(pod, v), checkName("volume", v.Name)
	}
	id := pod.Namespace + "/" + name
	claim, err := m.config.Objects.PersistentVolumeClaim(ctx, pod.Namespace, name)
	switch {
	case err != nil:
		return nil, nil, fmt.Errorf("waiting for claim %s: %w", id, err)
	case v.Ephemeral != nil && !metav1.IsControlledBy(claim, pod):
		return nil, nil, fmt.Errorf("claim %s was not made for this pod", id)
	case claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, "kubernetes.io/pvc-protection"):
		return nil, nil, fmt.Errorf("claim %s is being deleted", id)
	case claim.Spec.VolumeName == "" || claim.Status.Phase != corev1.ClaimBound:
		return nil, nil, fmt.Errorf("waiting for claim %s to be bound", id)
	}
	pv, err := m.config.Objects.PersistentVolume(ctx, claim.Spec.VolumeName)
	if err != nil {
		return nil, nil, fmt.Errorf("waiting for PersistentVolume %s of claim %s: %w", claim.Spec.VolumeName, id, err)
	}
	if ref := pv.Spec.ClaimRef; ref == nil || ref.Namespace != pod.Namespace || ref.Name != name || ref.UID != claim.UID {
		return nil, nil, fmt.Errorf("waiting for PersistentVolume %s to be bound to claim %s", pv.Name, id)
	}
	return claim, pv, checkName("PersistentVolume", pv.Name)
}

// inlineName stands for an inline volume's claim and PersistentVolume, neither of which can have such a name.
func inlineName(v *corev1.Volume) string { return v.Name + "_inline" }

// inlineVolume restates an inline volume as a PersistentVolume. A CSI volume gets upstream kubelet's handle.
func inlineVolume(pod *corev1.Pod, v *corev1.Volume) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: inlineName(v)}}
	pv.Spec.AccessModes, pv.Spec.NFS = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, v.NFS
	if v.CSI == nil {
		return pv
	}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{
		Driver: v.CSI.Driver, VolumeHandle: fmt.Sprintf("csi-%x", sha256.Sum256([]byte(string(pod.UID)+v.Name))),
		FSType: ptr.Deref(v.CSI.FSType, ""), VolumeAttributes: v.CSI.VolumeAttributes,
	}
	if secret := v.CSI.NodePublishSecretRef; secret != nil {
		pv.Spec.CSI.NodePublishSecretRef = &corev1.SecretReference{Namespace: pod.Namespace, Name: secret.Name}
	}
	return pv
}
