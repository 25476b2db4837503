package volume

import (
	"crypto/sha256"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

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
