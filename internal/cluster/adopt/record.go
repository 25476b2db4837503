package adopt

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/host/verifiedcopy"
)

const (
	// The record is on the old PersistentVolume, where no tenant can forge one that names another's volume.
	recordAnnotation = "berth.io/adoption"
	claimLabel       = "berth.io/adopting"
	// nudgeAnnotation is changed on a claim to have Kubernetes look at it now, and not at its next resync.
	nudgeAnnotation = "berth.io/adopting"
	// adoptedAnnotation stays on the old PersistentVolume, and names the new one.
	adoptedAnnotation = "berth.io/adopted-as"

	selectedNode    = "volume.kubernetes.io/selected-node"
	claimProtection = "kubernetes.io/pvc-protection"
)

type phase string

const (
	copying   phase = "Copying"
	switching phase = "Switching"
	undoing   phase = "Undoing"
)

// Record is all that it takes to finish or undo an adoption.
type Record struct {
	// ID is random, and is in the names of the temporary objects.
	ID    string `json:"id"`
	Phase phase  `json:"phase"`
	// Claim is the claim that is to be made.
	Claim *corev1.PersistentVolumeClaim `json:"claim"`

	OldClaim  types.UID                            `json:"oldClaim"`
	OldVolume string                               `json:"oldVolume"`
	OldPolicy corev1.PersistentVolumeReclaimPolicy `json:"oldPolicy"`
	NewPolicy corev1.PersistentVolumeReclaimPolicy `json:"newPolicy"`

	Node       string `json:"node"`
	Image      string `json:"image"`
	Privileged bool   `json:"privileged,omitempty"`

	// NewVolume and Copied are set once the copy is verified.
	NewVolume string              `json:"newVolume,omitempty"`
	Copied    verifiedcopy.Totals `json:"copied,omitzero"`
	// Reason says why it is being undone.
	Reason string `json:"reason,omitempty"`
}

// Class returns the name of the new claim's StorageClass.
func (r Record) Class() string { return *r.Claim.Spec.StorageClassName }

// Size returns what the new claim requests.
func (r Record) Size() *resource.Quantity { return r.Claim.Spec.Resources.Requests.Storage() }

// Block says whether the volumes are raw devices.
func (r Record) Block() bool {
	return r.Claim.Spec.VolumeMode != nil && *r.Claim.Spec.VolumeMode == corev1.PersistentVolumeBlock
}

func (r Record) podName() string    { return "berth-adopt-" + r.ID }
func (r Record) sourceName() string { return r.podName() + "-old" }
func (r Record) targetName() string { return r.podName() + "-new" }

// claimDigest fits in a label, which a claim's name may not.
func claimDigest(namespace, name string) string {
	sum := sha256.Sum256([]byte(namespace + "/" + name))
	return fmt.Sprintf("%x", sum[:16])
}

func (r Record) storeIn(pv *corev1.PersistentVolume) error {
	text, err := json.Marshal(r)
	metav1.SetMetaDataAnnotation(&pv.ObjectMeta, recordAnnotation, string(text))
	metav1.SetMetaDataLabel(&pv.ObjectMeta, claimLabel, claimDigest(r.Claim.Namespace, r.Claim.Name))
	return err
}

func recordOf(pv *corev1.PersistentVolume) (r Record, _ error) {
	err := json.Unmarshal([]byte(pv.Annotations[recordAnnotation]), &r)
	if err != nil || r.ID == "" || r.Phase == "" || r.OldVolume != pv.Name || r.Claim == nil || r.Claim.Spec.StorageClassName == nil {
		return Record{}, fmt.Errorf("the annotation %s of PersistentVolume %s is damaged, or is another volume's", recordAnnotation, pv.Name)
	}
	return r, nil
}

// successor returns the claim that takes another's place, without what tied that one to its driver and volume.
func successor(old *corev1.PersistentVolumeClaim, class string, size resource.Quantity) *corev1.PersistentVolumeClaim {
	annotations := maps.Clone(old.Annotations)
	maps.DeleteFunc(annotations, func(key, _ string) bool {
		domain, _, _ := strings.Cut(key, "/")
		return key == nudgeAnnotation || key == corev1.LastAppliedConfigAnnotation ||
			slices.Contains([]string{"pv.kubernetes.io", "volume.kubernetes.io", "volume.beta.kubernetes.io", "volume.alpha.kubernetes.io"}, domain)
	})
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: old.Namespace, Name: old.Name, Labels: old.Labels, Annotations: annotations, OwnerReferences: old.OwnerReferences},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &class, AccessModes: old.Spec.AccessModes, VolumeMode: old.Spec.VolumeMode,
			Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: size}},
		},
	}
}

// sourceClaim is the temporary claim of the old volume.
func (r Record) sourceClaim(old *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: r.Claim.Namespace, Name: r.sourceName()},
		Spec: corev1.PersistentVolumeClaimSpec{
			VolumeName: old.Name, StorageClassName: new(old.Spec.StorageClassName), VolumeAttributesClassName: old.Spec.VolumeAttributesClassName,
			AccessModes: r.Claim.Spec.AccessModes, VolumeMode: r.Claim.Spec.VolumeMode,
			Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: *old.Spec.Capacity.Storage()}},
		},
	}
}

// targetClaim is the temporary claim of the new volume. It has the annotations, in which
// a class may look up its Secret, but no label or owner that a controller could know it by.
func (r Record) targetClaim() *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: r.Claim.Namespace, Name: r.targetName(), Annotations: maps.Clone(r.Claim.Annotations)},
		Spec:       r.Claim.Spec,
	}
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, selectedNode, r.Node)
	return claim
}

// reserve keeps a volume for the claim of that name, which need not exist yet.
func reserve(pv *corev1.PersistentVolume, namespace, claim string) {
	pv.Spec.ClaimRef = &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: namespace, Name: claim}
}

// holds says whether a volume is bound to, or kept for, the claim of that name in the adoption's namespace.
func (r Record) holds(pv *corev1.PersistentVolume, claim string) bool {
	ref := pv.Spec.ClaimRef
	return ref != nil && ref.Namespace == r.Claim.Namespace && ref.Name == claim
}

// bound says whether a claim and a volume both say that they have each other.
func bound(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) bool {
	return claim.Status.Phase == corev1.ClaimBound && claim.Spec.VolumeName == pv.Name &&
		pv.Status.Phase == corev1.VolumeBound && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID
}

// original says whether a claim is the one that the adoption began with, and nobody has deleted it.
func (r Record) original(claim *corev1.PersistentVolumeClaim) bool {
	return claim != nil && claim.UID == r.OldClaim && claim.DeletionTimestamp == nil
}
