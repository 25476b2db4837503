package clusteradmin

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/clusterroom"
	"berth.io/berth/internal/clusterview"
	"berth.io/berth/internal/storage"
)

// provisionedBy lets the provisioner erase a volume whose policy is later set to Delete.
const provisionedBy = "pv.kubernetes.io/provisioned-by"

// checkPersistent compares the Volumes with the PersistentVolumes.
func (c *checker) checkPersistent(ctx context.Context) error {
	// In this order, a volume that is being provisioned has a waiting claim or a PersistentVolume.
	volumes, err1 := c.Volumes.List(ctx)
	claims, err2 := c.Claims.Map(ctx)
	persistent, err3 := c.PersistentVolumes.List(ctx)
	classes, err4 := c.Classes.Map(ctx)
	if err := cmp.Or(err1, err2, err3, err4); err != nil {
		return err
	}
	handles, namesakes := map[string]bool{}, map[string]int{}
	for _, pv := range persistent {
		if pv.Spec.CSI != nil && pv.Spec.CSI.Driver == v1alpha1.CSIDriverName {
			handles[pv.Spec.CSI.VolumeHandle] = true
		}
	}
	// A volume's record keeps its first claim, though an operator may have given it to another since.
	wanted := map[string]bool{}
	for _, claim := range claims {
		wanted[claim.Spec.VolumeName] = true
	}
	for _, v := range volumes {
		namesakes[claimKey(v)]++
	}
	for _, v := range volumes {
		had, claim := handles[v.Name], claims[claimKey(v)]
		delete(handles, v.Name)
		switch found := clusterview.Volume(v); {
		case !v.Spec.Published || v.Spec.Erase || v.Spec.Forgotten:
		case v.Status.Phase == v1alpha1.VolumeLost || found.State == storage.VolumeMissing:
			c.note("volume "+v.Name, fmt.Sprintf("on node %s it is %s: %s", v.Spec.Node, found.State, found.Reason))
		case had, found.IsSnapshot(), claim != nil && claim.Spec.VolumeName == "" && clusterroom.VolumeName(claim) == v.Name:
		default:
			c.restore(ctx, found, classes[v.Spec.Class], claim, namesakes[claimKey(v)] == 1 && !wanted[v.Name])
		}
	}
	for _, pv := range persistent {
		if pv.Spec.CSI != nil && handles[pv.Spec.CSI.VolumeHandle] && pv.Status.Phase == corev1.VolumeBound {
			c.note("persistentvolume "+pv.Name, "it has no Volume")
		}
	}
	return nil
}

func claimKey(v *v1alpha1.Volume) string { return v.Spec.ClaimNamespace + "/" + v.Spec.ClaimName }

// restore makes a volume's PersistentVolume. The class and the claim of its name may be nil.
func (c *checker) restore(ctx context.Context, v storage.Volume, class *storagev1.StorageClass, claim *corev1.PersistentVolumeClaim, sole bool) {
	const problem = "it has no PersistentVolume"
	subject := "volume " + v.Name
	switch {
	case v.ClaimName == "":
		c.note(subject, problem+", and is left alone, because nothing says whose it is")
		return
	case v.Encrypted && class == nil:
		c.note(subject, fmt.Sprintf("%s, and only StorageClass %q can name its key: make that again first", problem, v.Class))
		return
	}
	pv := persistentFor(v, class)
	done := "made its PersistentVolume again, as Retain, " + reserve(pv, claim, sole)
	c.mend(subject, problem, done, func() error {
		_, err := c.PersistentVolumes.Create(ctx, pv)
		return err
	})
}

func persistentFor(v storage.Volume, class *storagev1.StorageClass) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: v.Name, Annotations: map[string]string{provisionedBy: v1alpha1.CSIDriverName}},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:               corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(v.SizeBytes, resource.BinarySI)},
			PersistentVolumeSource: v.Source(), StorageClassName: v.Class, PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimRetain,
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			ClaimRef:    &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: v.ClaimNamespace, Name: v.ClaimName},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: v1alpha1.TopologyKey, Operator: corev1.NodeSelectorOpIn, Values: []string{v.Node}}},
			}}}},
		},
	}
	if v.FSType == "" {
		pv.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	if class != nil {
		pv.Spec.MountOptions, pv.Spec.CSI.NodeStageSecretRef = class.MountOptions, v.KeySecret(class)
	}
	return pv
}

// reserve says which claim may have the PersistentVolume, and returns that in
// words. Where that is in doubt it names the claim that is gone, so that no other binds.
func reserve(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim, sole bool) string {
	ref := pv.Spec.ClaimRef
	name := ref.Namespace + "/" + ref.Name
	switch {
	case claim != nil && (claim.Spec.VolumeName == pv.Name || claim.Spec.VolumeName == "" && sole):
		if pv.Spec.AccessModes = claim.Spec.AccessModes; claim.Spec.VolumeName != "" {
			ref.UID = claim.UID
		}
		return "for claim " + name
	case claim == nil && sole:
		return "for the next claim named " + name
	}
	ref.UID = types.UID(strings.TrimPrefix(pv.Name, "pvc-"))
	return "and left it Released, because it is not certain that claim " + name + " should have it"
}
