package model

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
)

// Capacity returns the volume's size as a claim and a PersistentVolume state it.
func (v Volume) Capacity() corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(v.SizeBytes, resource.BinarySI)}
}

// Attributes returns the volume's CSI context.
func (v Volume) Attributes() map[string]string {
	return map[string]string{v1alpha1.PoolParameter: v.Pool}
}

// PersistentVolume returns the volume's PersistentVolume: Retain, and reserved by name for the
// claim that its record names. Without a class, it has no mount options and names no key.
func (v Volume) PersistentVolume(class *storagev1.StorageClass) *corev1.PersistentVolume {
	csi := &corev1.CSIPersistentVolumeSource{Driver: v1alpha1.CSIDriverName, VolumeHandle: v.Name, FSType: v.FSType, VolumeAttributes: v.Attributes()}
	pv := &corev1.PersistentVolume{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolume"},
		ObjectMeta: metav1.ObjectMeta{Name: v.Name},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: v.Capacity(), PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: csi},
			StorageClassName: v.Class, PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, VolumeMode: new(corev1.PersistentVolumeFilesystem),
			ClaimRef: &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: v.ClaimNamespace, Name: v.ClaimName},
		},
	}
	if v.FSType == "" {
		pv.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	if class == nil {
		return pv
	}
	pv.Spec.StorageClassName, pv.Spec.MountOptions = class.Name, class.MountOptions
	if name := class.Parameters[placement.SecretNameParameter]; name != "" {
		fill := strings.NewReplacer("${pvc.name}", v.ClaimName, "${pvc.namespace}", v.ClaimNamespace, "${pv.name}", v.Name).Replace
		csi.NodeStageSecretRef = &corev1.SecretReference{Name: fill(name), Namespace: fill(class.Parameters[placement.SecretNamespaceParameter])}
	}
	return pv
}

// NodeAffinity returns the affinity that keeps the volume's pods on its node.
func (v Volume) NodeAffinity() *corev1.VolumeNodeAffinity {
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchExpressions: []corev1.NodeSelectorRequirement{{Key: v1alpha1.TopologyKey, Operator: corev1.NodeSelectorOpIn, Values: []string{v.Node}}},
	}}}}
}

// NodeOf returns the one node ID that a PersistentVolume's affinity names, or "".
func NodeOf(pv *corev1.PersistentVolume) string {
	affinity := pv.Spec.NodeAffinity
	if affinity == nil || affinity.Required == nil || len(affinity.Required.NodeSelectorTerms) != 1 {
		return ""
	}
	for _, e := range affinity.Required.NodeSelectorTerms[0].MatchExpressions {
		if e.Key == v1alpha1.TopologyKey && e.Operator == corev1.NodeSelectorOpIn && len(e.Values) == 1 {
			return e.Values[0]
		}
	}
	return ""
}
