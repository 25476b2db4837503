package volume

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/csiclient"
)

// claimName is empty for a volume that no CSI driver serves.
func claimName(pod *corev1.Pod, v *corev1.Volume) string {
	if v.CSI != nil {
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
	driver         *csiclient.Driver
	stage, publish csiclient.Volume
	exclusive      bool
}

func (m *Manager) plan(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, claim string) (*plan, error) {
	pv, err := m.boundVolume(ctx, pod, v, claim)
	if err != nil {
		return nil, err
	}
	source := pv.Spec.CSI
	driver, err := m.config.Drivers.Get(source.Driver)
	if err != nil {
		return nil, err
	}
	var spec storagev1.CSIDriverSpec
	if object, err := m.config.Objects.CSIDriver(ctx, source.Driver); err == nil {
		spec = object.Spec
	} else if !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("read CSIDriver %s: %w", source.Driver, err)
	}
	if err := checkDriver(source.Driver, spec, v); err != nil {
		return nil, err
	}

	p := &plan{driver: driver, exclusive: slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteOncePod)}
	p.publication = publication{kubeletDir: m.config.KubeletDir, pod: pod.UID, name: pv.Name, record: record{
		Version:  recordVersion,
		volumeID: volumeID{Driver: source.Driver, Handle: source.VolumeHandle},
		Claim:    claim,
		Block:    ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock,
		Staged:   driver.Stages() && v.CSI == nil,
		ReadOnly: source.ReadOnly || onlyReads(pod, claim),
	}}
	p.SetGroup = fsGroup(pod) != nil && !p.Block && !p.ReadOnly && !driver.SetsGroup() && allowsGroup(spec, pv)

	p.stage = csiclient.Volume{
		Handle: source.VolumeHandle, Block: p.Block, FSType: source.FSType, MountFlags: pv.Spec.MountOptions,
		Group: fsGroup(pod), Context: source.VolumeAttributes, StagingPath: p.stagingPath(),
	}
	if len(pv.Spec.AccessModes) > 0 {
		p.stage.AccessMode = pv.Spec.AccessModes[0]
	}
	p.publish = p.stage
	if ptr.Deref(spec.PodInfoOnMount, false) {
		p.publish.Context = withPodInfo(source.VolumeAttributes, pod, v.CSI != nil)
	}
	if p.Staged {
		if p.stage.Secrets, err = m.secrets(ctx, source.NodeStageSecretRef); err != nil {
			return nil, err
		}
	}
	p.publish.Secrets, err = m.secrets(ctx, source.NodePublishSecretRef)
	return p, err
}

// boundVolume returns the CSI volume that is bound to the claim, both ways.
func (m *Manager) boundVolume(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, name string) (*corev1.PersistentVolume, error) {
	if v.CSI != nil {
		return inlineVolume(pod, v), checkName("volume", v.Name)
	}
	id := pod.Namespace + "/" + name
	claim, err := m.config.Objects.PersistentVolumeClaim(ctx, pod.Namespace, name)
	switch {
	case err != nil:
		return nil, fmt.Errorf("waiting for claim %s: %w", id, err)
	case v.Ephemeral != nil && !metav1.IsControlledBy(claim, pod):
		return nil, fmt.Errorf("claim %s was not made for this pod", id)
	case claim.DeletionTimestamp != nil && !slices.Contains(claim.Finalizers, "kubernetes.io/pvc-protection"):
		return nil, fmt.Errorf("claim %s is being deleted", id)
	case claim.Spec.VolumeName == "" || claim.Status.Phase != corev1.ClaimBound:
		return nil, fmt.Errorf("waiting for claim %s to be bound", id)
	}
	pv, err := m.config.Objects.PersistentVolume(ctx, claim.Spec.VolumeName)
	if err != nil {
		return nil, fmt.Errorf("waiting for PersistentVolume %s of claim %s: %w", claim.Spec.VolumeName, id, err)
	}
	if ref := pv.Spec.ClaimRef; ref == nil || ref.Namespace != pod.Namespace || ref.Name != name || ref.UID != claim.UID {
		return nil, fmt.Errorf("waiting for PersistentVolume %s to be bound to claim %s", pv.Name, id)
	}
	if pv.Spec.CSI == nil {
		return nil, fmt.Errorf("claim %s: PersistentVolume %s is not a CSI volume, the only kind supported", id, pv.Name)
	}
	return pv, checkName("PersistentVolume", pv.Name)
}

// allowsGroup applies the driver's fsGroupPolicy.
func allowsGroup(driver storagev1.CSIDriverSpec, pv *corev1.PersistentVolume) bool {
	switch ptr.Deref(driver.FSGroupPolicy, "") {
	case storagev1.FileFSGroupPolicy:
		return true
	case storagev1.NoneFSGroupPolicy:
		return false
	default:
		modes := pv.Spec.AccessModes
		return pv.Spec.CSI.FSType != "" && (slices.Contains(modes, corev1.ReadWriteOnce) || slices.Contains(modes, corev1.ReadWriteOncePod))
	}
}

func withPodInfo(attributes map[string]string, pod *corev1.Pod, inline bool) map[string]string {
	const prefix = "csi.storage.k8s.io/"
	all := map[string]string{}
	maps.Copy(all, attributes)
	all[prefix+"pod.name"] = pod.Name
	all[prefix+"pod.namespace"] = pod.Namespace
	all[prefix+"pod.uid"] = string(pod.UID)
	all[prefix+"serviceAccount.name"] = pod.Spec.ServiceAccountName
	all[prefix+"ephemeral"] = strconv.FormatBool(inline)
	return all
}

func (m *Manager) secrets(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	if ref == nil {
		return nil, nil
	}
	secret, err := m.config.Objects.Secret(ctx, ref.Namespace, ref.Name)
	if err != nil {
		return nil, fmt.Errorf("read Secret %s/%s: %w", ref.Namespace, ref.Name, err)
	}
	values := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}

// inlineName stands for an inline CSI volume's claim and PersistentVolume, neither of which can have such a name.
func inlineName(v *corev1.Volume) string { return v.Name + "_inline" }

// inlineVolume restates an inline CSI volume as a PersistentVolume, with upstream kubelet's handle.
func inlineVolume(pod *corev1.Pod, v *corev1.Volume) *corev1.PersistentVolume {
	source := &corev1.CSIPersistentVolumeSource{
		Driver: v.CSI.Driver, VolumeHandle: fmt.Sprintf("csi-%x", sha256.Sum256([]byte(string(pod.UID)+v.Name))),
		FSType: ptr.Deref(v.CSI.FSType, ""), VolumeAttributes: v.CSI.VolumeAttributes,
	}
	if secret := v.CSI.NodePublishSecretRef; secret != nil {
		source.NodePublishSecretRef = &corev1.SecretReference{Namespace: pod.Namespace, Name: secret.Name}
	}
	return &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: inlineName(v)}, Spec: corev1.PersistentVolumeSpec{
		AccessModes:            []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: source},
	}}
}

// checkDriver refuses what a CSIDriver forbids, or asks for in vain.
func checkDriver(name string, driver storagev1.CSIDriverSpec, v *corev1.Volume) error {
	switch {
	case v.CSI != nil && !slices.Contains(driver.VolumeLifecycleModes, storagev1.VolumeLifecycleEphemeral):
		return fmt.Errorf("CSIDriver %s does not allow inline volumes: its volumeLifecycleModes lack Ephemeral", name)
	case v.CSI == nil && ptr.Deref(driver.AttachRequired, false):
		return fmt.Errorf("CSIDriver %s sets attachRequired, and berth has no volume attached to its node", name)
	case len(driver.TokenRequests) > 0:
		return fmt.Errorf("CSIDriver %s sets tokenRequests, and berth gives drivers no tokens", name)
	}
	return nil
}
