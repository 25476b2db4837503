package model

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
)

// In a cluster a volume passes from form to form, and these are the only conversions:
//
//	placement.Demand  ObjectFor →  Volume spec    DemandOf →  placement.Demand
//	Volume            SetStatus →  Volume status  VolumeOf →  Volume
//	Volume            Orphan    →  Orphan         Adopted  →  Volume spec

// ObjectFor returns the Volume object that asks a node for the demand.
func ObjectFor(d placement.Demand, node *v1alpha1.NodeStorage) *v1alpha1.Volume {
	v := &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: d.Name}, Spec: v1alpha1.VolumeSpec{
		Node: node.Name, Pool: d.Pool, Bytes: d.Bytes, LimitBytes: d.LimitBytes, FSType: d.FSType,
		Class: d.Class, Spread: d.Spread, Encrypted: d.Encrypted, Limits: d.Limits, Source: d.Source, SectorBytes: int32(d.SectorBytes),
	}}
	if d.Snapshot {
		v.Spec.Snapshot = &v1alpha1.SnapshotObject{Namespace: d.ClaimNamespace, Name: d.ClaimName}
	} else {
		v.Spec.ClaimNamespace, v.Spec.ClaimName = d.ClaimNamespace, d.ClaimName
	}
	if d.SourceNode != node.Name {
		v.Spec.SourceNode = d.SourceNode
	}
	if heir := node.Annotations[v1alpha1.HeirAnnotation]; heir != "" {
		v.Annotations = map[string]string{v1alpha1.HeirAnnotation: heir}
	}
	return v
}

// DemandOf returns what a Volume object asks for.
func DemandOf(v *v1alpha1.Volume) placement.Demand {
	d := placement.Demand{
		Name: v.Name, ClaimNamespace: v.Spec.ClaimNamespace, ClaimName: v.Spec.ClaimName, Class: v.Spec.Class,
		Pool: v.Spec.Pool, Bytes: v.Spec.Bytes, LimitBytes: v.Spec.LimitBytes, FSType: v.Spec.FSType, Spread: v.Spec.Spread,
		Encrypted: v.Spec.Encrypted, Limits: v.Spec.Limits, Source: v.Spec.Source, SectorBytes: uint32(v.Spec.SectorBytes),
	}
	if s := v.Spec.Snapshot; s != nil {
		d.Snapshot, d.ClaimNamespace, d.ClaimName = true, s.Namespace, s.Name
	}
	return d
}

// Admission is DemandOf as the Volume's own node meets it. A copy of what is on another node starts blank.
func Admission(v *v1alpha1.Volume) placement.Demand {
	d := DemandOf(v)
	if v.Spec.SourceNode != "" {
		d.Source, d.Incoming = "", placement.Incoming{Transfer: TransferID(v.UID, v.Name), CopyOf: d.Source}
	}
	return d
}

// TransferID names the transfer that an object, a VolumeMove or a Volume, needs of a volume.
func TransferID(object types.UID, volume string) string {
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(string(object)+"/"+volume)))
}

// SetStatus writes into a Volume object's status what only the volume's node knows of it.
func (v Volume) SetStatus(status *v1alpha1.VolumeStatus) {
	status.Size, status.UnitBytes, status.Epoch = resource.NewQuantity(v.SizeBytes, resource.BinarySI), v.UnitBytes, v.Epoch
	if status.HeldBytes = v.HeldBytes; v.IsSnapshot() {
		status.SnapshotTime = &metav1.MicroTime{Time: v.SnapshotTime.Truncate(time.Microsecond)}
	}
}

// VolumeOf describes a Volume object in the terms of one node's listings.
func VolumeOf(v *v1alpha1.Volume) Volume {
	d := DemandOf(v)
	out := Volume{
		Name: d.Name, ClaimNamespace: d.ClaimNamespace, ClaimName: d.ClaimName, Class: d.Class, Pool: d.Pool, Node: v.Spec.Node,
		SizeBytes: d.Size(), FSType: d.FSType, Encrypted: d.Encrypted, Limits: d.Limits, CopyOf: d.Source,
		UsedBytes: v.Status.UsedBytes, UnitBytes: v.Status.UnitBytes, HeldBytes: v.Status.HeldBytes, Disk: v.Status.Disk, Epoch: v.Spec.Epoch,
		State: VolumeState(cmp.Or(v.Status.Phase, v1alpha1.VolumePending)),
	}
	if v.Status.SnapshotTime != nil {
		out.SnapshotTime = v.Status.SnapshotTime.UTC()
	} else if d.Snapshot {
		out.SnapshotTime = v.CreationTimestamp.UTC()
	}
	if v.Status.Size != nil {
		out.SizeBytes = v.Status.Size.Value()
	}
	if ready := meta.FindStatusCondition(v.Status.Conditions, v1alpha1.ConditionReady); ready != nil && ready.Status != metav1.ConditionTrue {
		if out.Reason = ready.Message; v.Status.Phase == v1alpha1.VolumeReady {
			out.State = VolumeMissing
		}
	}
	switch {
	case v.Spec.Erase:
		out.State = VolumeDeleting
	case v.Spec.Forgotten:
		out.State = "Forgotten"
	}
	return out
}

// Orphan is how a node reports a volume that no Volume object describes.
func (v Volume) Orphan() v1alpha1.Orphan {
	o := v1alpha1.Orphan{
		Name: v.Name, ClaimNamespace: v.ClaimNamespace, ClaimName: v.ClaimName, Class: v.Class,
		Pool: v.Pool, SizeBytes: v.SizeBytes, FSType: v.FSType, Encrypted: v.Encrypted, Limits: v.Limits, Source: v.CopyOf, Epoch: v.Epoch,
	}
	if v.IsSnapshot() {
		o.SnapshotTime = new(metav1.NewTime(v.SnapshotTime).Rfc3339Copy())
	}
	return o
}

// Adopted returns the Volume object for one of a node's orphans. It is published, so
// that it is neither made afresh nor collected.
func Adopted(node *v1alpha1.NodeStorage, o v1alpha1.Orphan) *v1alpha1.Volume {
	v := ObjectFor(placement.Demand{
		Name: o.Name, ClaimNamespace: o.ClaimNamespace, ClaimName: o.ClaimName, Class: o.Class,
		Pool: o.Pool, Bytes: o.SizeBytes, FSType: o.FSType, Encrypted: o.Encrypted, Limits: o.Limits, Source: o.Source, Snapshot: o.SnapshotTime != nil,
	}, node)
	// The record may be later than any released PersistentVolume that is left.
	v.Spec.Published, v.Spec.BoundBy, v.Spec.Epoch = true, &v1alpha1.BoundBy{}, o.Epoch
	if o.SnapshotTime != nil {
		v.Status.SnapshotTime = &metav1.MicroTime{Time: o.SnapshotTime.Time}
	}
	return v
}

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
