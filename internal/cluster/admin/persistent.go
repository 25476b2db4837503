package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/cluster/mover"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// provisionedBy lets the provisioner erase a volume whose policy is later set to Delete.
const provisionedBy = "pv.kubernetes.io/provisioned-by"

const lostMoveRunbook = `"A move whose record is lost" in docs/guides/moving.md has the steps`

// objects is what Kubernetes says about volumes.
type objects struct {
	claims  map[string]*corev1.PersistentVolumeClaim
	classes map[string]*storagev1.StorageClass
	// persistent is by the names of their Volumes.
	persistent map[string][]*corev1.PersistentVolume
	// taken holds the names of all Volumes and PersistentVolumes, and wanted those that claims name.
	taken, wanted map[string]bool
	// namesakes counts the Volumes of each claim.
	namesakes map[string]int
}

// checkPersistent compares the Volumes with the PersistentVolumes and claims.
func (c *checker) checkPersistent(ctx context.Context) error {
	// In this order, a volume that is being provisioned has a waiting claim or a PersistentVolume.
	volumes, err1 := c.settledVolumes(ctx)
	claims, err2 := c.Claims.Map(ctx)
	persistent, err3 := c.PersistentVolumes.List(ctx)
	classes, err4 := c.Classes.Map(ctx)
	// And one that has a PersistentVolume has a Volume.
	later, err5 := c.Volumes.Map(ctx)
	if err := cmp.Or(err1, err2, err3, err4, err5); err != nil {
		return err
	}
	o := objects{claims, classes, map[string][]*corev1.PersistentVolume{}, map[string]bool{}, map[string]bool{}, map[string]int{}}
	for _, pv := range persistent {
		o.persistent[inspect.Handle(pv)], o.taken[pv.Name] = append(o.persistent[inspect.Handle(pv)], pv), true
	}
	for _, claim := range claims {
		o.wanted[claim.Spec.VolumeName] = true
	}
	for _, v := range volumes {
		o.namesakes[claimKey(v)]++
		o.taken[v.Name] = true
	}
	for _, v := range volumes {
		c.checkVolume(ctx, v, o)
	}
	for _, pv := range persistent {
		switch v := later[inspect.Handle(pv)]; {
		case inspect.Handle(pv) == "" || pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed:
		case v == nil:
			c.note("persistentvolume "+pv.Name, "it has no Volume")
		case v.Spec.Erase:
			c.note("persistentvolume "+pv.Name, "its volume is being erased")
		case !beingRepointed(v) && slices.ContainsFunc(volumes, func(was *v1alpha1.Volume) bool { return was.UID == v.UID && was.Generation == v.Generation }) && model.NodeOf(pv) != "" && model.NodeOf(pv) != v.Spec.Node:
			problem := fmt.Sprintf("it sends pods to node %s, and its volume is on node %s", model.NodeOf(pv), v.Spec.Node)
			c.repair("persistentvolume "+pv.Name, problem, "made it again, on node "+v.Spec.Node+"; delete any pod that waits for it on the other", func() error {
				return mover.Remake(ctx, c.Client, pv, pv, v.Spec.Node, v.Spec.Pool)
			})
		}
	}
	for _, key := range slices.Sorted(maps.Keys(claims)) {
		claim := claims[key]
		class := classes[ptr.Deref(claim.Spec.StorageClassName, "")]
		if class != nil && class.Provisioner == v1alpha1.CSIDriverName && claim.Spec.VolumeName != "" && !o.taken[claim.Spec.VolumeName] && claim.DeletionTimestamp == nil {
			c.note("claim "+key, fmt.Sprintf("it names %s, which is no PersistentVolume or Volume, and it gets no empty one instead", claim.Spec.VolumeName))
		}
	}
	return nil
}

// beingRepointed says whether a move or a rollback may be making a volume's PersistentVolume again.
func beingRepointed(v *v1alpha1.Volume) bool {
	return v.Spec.Move != "" || v.Annotations[v1alpha1.ParkedAnnotation] != ""
}

func (c *checker) checkVolume(ctx context.Context, v *v1alpha1.Volume, o objects) {
	subject, found, claim := "volume "+v.Name, model.VolumeOf(v), o.claims[claimKey(v)]
	ready := meta.FindStatusCondition(v.Status.Conditions, v1alpha1.ConditionReady)
	switch _, reported := c.working[v.Spec.Node]; {
	case v.Spec.Forgotten:
	case !reported:
		c.note(subject, fmt.Sprintf("it cannot be checked, because node %s has no NodeStorage", v.Spec.Node))
	case v.Spec.Erase && ready != nil && (ready.Reason == v1alpha1.ReasonInUse || ready.Reason == v1alpha1.ReasonEraseFailed):
		c.note(subject, fmt.Sprintf("on node %s it is not erased yet: %s", v.Spec.Node, ready.Message))
	case !v.Spec.Published || v.Spec.Erase || beingRepointed(v):
	case v.Status.Phase == v1alpha1.VolumeLost || found.State == model.VolumeMissing:
		c.note(subject, fmt.Sprintf("on node %s it is %s: %s", v.Spec.Node, found.State, found.Reason))
	case found.IsSnapshot():
	case len(o.persistent[v.Name]) > 0:
		c.rebind(ctx, subject, v, func(v *v1alpha1.Volume) *v1alpha1.Volume { return inspect.Rebound(v, o.persistent[v.Name]) })
		c.checkClaims(ctx, v, o.persistent[v.Name], o.claims)
	case claim != nil && claim.Spec.VolumeName == "" && nodecapacity.VolumeName(claim) == v.Name:
	case c.undisputed(subject, v):
		sole := o.namesakes[claimKey(v)] == 1 && !o.wanted[v.Name]
		name := o.persistentName(v, claim, sole)
		c.restore(ctx, name, found, o.classes[v.Spec.Class], claim, sole)
		o.taken[name] = true
	}
}

// persistentName returns the name for a volume's PersistentVolume: its own, unless its claim has it under another.
func (o objects) persistentName(v *v1alpha1.Volume, claim *corev1.PersistentVolumeClaim, sole bool) string {
	if claim == nil || claim.Spec.VolumeName == "" || o.taken[claim.Spec.VolumeName] {
		return v.Name
	}
	followed := v.Spec.BoundBy != nil && v.Spec.BoundBy.Name == claim.Spec.VolumeName
	// A name that the provisioner chose is another volume's, perhaps on a node that is away.
	if followed || sole && !strings.HasPrefix(claim.Spec.VolumeName, "pvc-") && ptr.Deref(claim.Spec.StorageClassName, "") == v.Spec.Class {
		return claim.Spec.VolumeName
	}
	return v.Name
}

func claimKey(v *v1alpha1.Volume) string { return v.Spec.ClaimNamespace + "/" + v.Spec.ClaimName }

// restore makes a volume's PersistentVolume. The class and the claim of its name may be nil.
func (c *checker) restore(ctx context.Context, name string, v model.Volume, class *storagev1.StorageClass, claim *corev1.PersistentVolumeClaim, sole bool) {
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
	pv := v.PersistentVolume(class)
	pv.Name, pv.Annotations, pv.Spec.NodeAffinity = name, map[string]string{provisionedBy: v1alpha1.CSIDriverName}, v.NodeAffinity()
	done := "made its PersistentVolume again, as Retain, " + reserve(pv, claim, sole)
	c.repair(subject, problem, done, func() error {
		_, err := c.PersistentVolumes.Create(ctx, pv)
		return err
	})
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
