package model

import (
	"cmp"
	"crypto/rand"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
)

// RollbackRequest asks for a volume to get the bytes of one of its snapshots.
type RollbackRequest struct {
	// ID is a DNS label that no other rollback has.
	ID string
	// Volume and Snapshot are CSI handles.
	Volume, Snapshot string
	// KeepAs names the VolumeSnapshot, in the claim's namespace, that gets the volume's present state.
	KeepAs string
	// KeepIn is that one's pool. The default is the volume's if it fits there, and otherwise the snapshot's.
	KeepIn string
}

// KeptName returns the CSI handle of the snapshot that has the volume's state from before the rollback.
func (r RollbackRequest) KeptName() string { return "rollback-" + r.ID }

// RollbackPatience is how long a rollback waits for pods to let go of its volume, beyond their grace period.
const RollbackPatience = 5 * time.Minute

// NewRollback returns a request with an ID of its own. Without a name to keep the present state under, it makes one from the claim's.
func NewRollback(claim, keepAs, keepIn string) RollbackRequest {
	const longest = 200
	id := strings.ToLower(rand.Text()[:16])
	return RollbackRequest{ID: id, KeepIn: keepIn, KeepAs: cmp.Or(keepAs, strings.TrimRight(claim[:min(len(claim), longest)], ".-")+"-before-rollback-"+id[:5])}
}

// RollbackOf returns what a Volume object's rollback asks for.
func RollbackOf(v *v1alpha1.Volume) RollbackRequest {
	r := v.Spec.Rollback
	return RollbackRequest{ID: r.ID, Volume: v.Name, Snapshot: r.Snapshot, KeepAs: r.KeepAs, KeepIn: r.KeepIn}
}

// RollbackCondition returns how far the rollback in a Volume's spec has come. It is zero if there is none, or its agent has yet to answer.
func RollbackCondition(v *v1alpha1.Volume) metav1.Condition {
	if c := meta.FindStatusCondition(v.Status.Conditions, v1alpha1.ConditionRolledBack); c != nil && v.Spec.Rollback != nil && v.Spec.Rollback.ID == v.Status.RollbackID {
		return *c
	}
	return metav1.Condition{}
}

// RollbackOrder is a rollback as a user names it.
type RollbackOrder struct {
	// Claim, Snapshot and KeepAs are objects in the Namespace.
	Namespace, Claim, Snapshot, KeepAs string
	KeepIn                             string
	// Force lets a cluster evict a pod that has no controller to make it again.
	Force bool
	// Begun is the ID of a rollback that is under way, and is only to be followed.
	Begun string
}

// RollbackSummary is what a user is told of a rollback.
type RollbackSummary struct {
	RollbackOrder
	// Taken is the snapshot's time, and Pods are those that are stopped.
	Taken time.Time
	Pods  []string
	// Unfinished says that it replaces one that is under way, so that there is no present state to keep.
	Unfinished bool
}

// Doing says what a rollback is at, for the reason of its condition and the failure that its job is trying again after, if any.
func (s RollbackSummary) Doing(reason, failure string) string {
	const namedPods = 4
	doing := "waiting for its agent"
	switch reason {
	case v1alpha1.RollbackStoppingPods:
		if doing = "waiting until nothing uses the volume"; len(s.Pods) > 0 {
			doing = "stopping pod " + units.List(s.Pods, namedPods)
		}
	case v1alpha1.RollbackSnapshotting, v1alpha1.RollbackKeeping:
		doing = "keeping the present state"
	case v1alpha1.RollbackWriting:
		doing = "rolling back"
	}
	if failure != "" {
		doing += ", and trying again: " + failure
	}
	return doing
}
