package schedule

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/robfig/cron/v3"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/snapshot"
)

const (
	// mostAhead is how far the last run may be in the future. Beyond that, the clock was wrong then or is now, and the schedule starts afresh.
	mostAhead = 24 * time.Hour
	// mostNamed bounds the failures that a condition spells out.
	mostNamed = 3
)

// The reasons of a SnapshotPolicy's Ready condition.
const (
	ReasonScheduled = "Scheduled"
	ReasonSuspended = "Suspended"
	ReasonInvalid   = "Invalid"
	ReasonNoClaims  = "NoClaims"
	ReasonFailing   = "Failing"
)

// Snapshots is what a SnapshotPolicy acts on.
type Snapshots struct {
	// Claims are all that have a volume of berth's, and Existing at least the snapshots with the policy's label.
	Claims   []*corev1.PersistentVolumeClaim
	Existing []*snapshot.VolumeSnapshot
	// Failed says whether one that is not ready has failed. Otherwise it is still being taken.
	Failed func(*snapshot.VolumeSnapshot) bool
	// Needed says whether one must stay for now, as for a restore.
	Needed func(*snapshot.VolumeSnapshot) bool
}

// SnapshotPlan is a policy's next step. If it is cut short before Status is stored, the next plan has only the rest.
type SnapshotPlan struct {
	Create, Delete []*snapshot.VolumeSnapshot
	Status         v1alpha1.SnapshotPolicyStatus
	// Next is the next time on the schedule, or zero if there is none.
	Next time.Time
	// Taking says that a snapshot is under way, whose end may change the plan.
	Taking bool
}

// scheduled is a snapshot that a policy has made.
type scheduled struct {
	*snapshot.VolumeSnapshot
	at time.Time
}

// Plan says what a policy has to do now. However many times on its schedule have passed, it runs once, for the latest.
func (in Snapshots) Plan(policy *v1alpha1.SnapshotPolicy, now time.Time) SnapshotPlan {
	plan := SnapshotPlan{Status: *policy.Status.DeepCopy()}
	cron, err := Parse(policy.Spec.Schedule, policy.Spec.TimeZone)
	if _, malformed := metav1.LabelSelectorAsSelector(policy.Spec.Claims.Selector); malformed != nil {
		err = fmt.Errorf("claims.selector: %w", malformed)
	}
	if err != nil {
		setState(&plan.Status, policy, now, ReasonInvalid, "spec."+err.Error())
		return plan
	}
	claims := slices.DeleteFunc(slices.Clone(in.Claims), func(claim *corev1.PersistentVolumeClaim) bool { return !Selects(policy.Spec.Claims, claim) })
	if plan.Status.Claims = int32(len(claims)); policy.Spec.Suspend {
		setState(&plan.Status, policy, now, ReasonSuspended, "")
		return plan
	}
	last := cmp.Or(policy.Status.LastScheduleTime, &policy.CreationTimestamp).Time
	if last.Sub(now) > mostAhead {
		last = now.Truncate(time.Second)
		plan.Status.LastScheduleTime = &metav1.Time{Time: last}
	}
	due := cron.latest(last, now)
	if !due.IsZero() {
		last, plan.Status.LastScheduleTime = due, &metav1.Time{Time: due}
	}
	plan.Next = cron.Next(last)

	made := in.madeBy(policy)
	var failures []string
	for _, claim := range claims {
		own := made[string(claim.UID)]
		taking := slices.ContainsFunc(own, in.taking)
		if !due.IsZero() && !taking && !slices.ContainsFunc(own, func(s scheduled) bool { return s.at.Equal(due) }) {
			plan.Create, taking = append(plan.Create, newSnapshot(policy, claim, due)), true
		}
		if plan.Taking = plan.Taking || taking; len(own) > 0 {
			if trouble := in.trouble(own, last); trouble != "" {
				failures = append(failures, trouble)
			}
		}
	}
	for _, own := range made {
		plan.Delete = append(plan.Delete, in.expired(own, policy.Spec.Keep, cron.Zone, now)...)
	}
	switch slices.Sort(failures); {
	case len(failures) > mostNamed:
		setState(&plan.Status, policy, now, ReasonFailing, fmt.Sprintf("%s; and %d more", strings.Join(failures[:mostNamed], "; "), len(failures)-mostNamed))
	case len(failures) > 0:
		setState(&plan.Status, policy, now, ReasonFailing, strings.Join(failures, "; "))
	case len(claims) == 0:
		setState(&plan.Status, policy, now, ReasonNoClaims, "it selects no bound claim of berth's")
	default:
		setState(&plan.Status, policy, now, ReasonScheduled, "")
	}
	return plan
}

// Failing returns a policy's status after a plan could not be made or carried out. The run stays due.
func Failing(policy *v1alpha1.SnapshotPolicy, now time.Time, failure error) v1alpha1.SnapshotPolicyStatus {
	const longest = 2000
	status, message := *policy.Status.DeepCopy(), failure.Error()
	setState(&status, policy, now, ReasonFailing, strings.ToValidUTF8(message[:min(len(message), longest)], ""))
	return status
}

// Trouble says what is wrong with a policy, or "".
func Trouble(status v1alpha1.SnapshotPolicyStatus) string {
	if ready := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionReady); ready != nil && (ready.Reason == ReasonFailing || ready.Reason == ReasonInvalid) {
		return ready.Message
	}
	return ""
}

func setState(status *v1alpha1.SnapshotPolicyStatus, policy *v1alpha1.SnapshotPolicy, now time.Time, reason, message string) {
	ready := metav1.ConditionFalse
	if reason == ReasonScheduled {
		ready = metav1.ConditionTrue
	}
	meta.SetStatusCondition(&status.Conditions, metav1.Condition{
		Type: v1alpha1.ConditionReady, Status: ready, Reason: reason, Message: message,
		ObservedGeneration: policy.Generation, LastTransitionTime: metav1.NewTime(now.Truncate(time.Second)),
	})
}

// latest returns the last time on the schedule that is after one and not after now, or zero.
func (c Cron) latest(after, now time.Time) (latest time.Time) {
	// Halving would give an interval other times for each now, and a run that stays due would be repeated.
	if every, ok := c.times.(cron.ConstantDelaySchedule); ok {
		if first := c.Next(after); !first.After(now) {
			return time.Unix(now.Unix()-(now.Unix()-first.Unix())%int64(every.Delay/time.Second), 0).In(c.Zone)
		}
	}
	const mostSteps = 1000 // After these it halves the distance, which may be decades.
	for steps, next := 0, c.Next(after); !next.IsZero() && !next.After(now); steps, next = steps+1, c.Next(latest) {
		if latest = next; steps > mostSteps {
			if far := c.Next(next.Add(now.Sub(next) / 2)); !far.IsZero() && !far.After(now) {
				latest = far
			}
		}
	}
	return latest
}

func snapshotName(policy *v1alpha1.SnapshotPolicy, claim string, at time.Time) string {
	return snapshot.JoinNames(policy.Name, claim, at.UTC().Format("20060102-150405"))
}

func newSnapshot(policy *v1alpha1.SnapshotPolicy, claim *corev1.PersistentVolumeClaim, at time.Time) *snapshot.VolumeSnapshot {
	return &snapshot.VolumeSnapshot{
		TypeMeta: metav1.TypeMeta{APIVersion: snapshot.APIVersion, Kind: "VolumeSnapshot"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace: claim.Namespace, Name: snapshotName(policy, claim.Name, at), Labels: map[string]string{v1alpha1.SnapshotPolicyLabel: policy.Name},
			Annotations: map[string]string{v1alpha1.ScheduledAnnotation: at.UTC().Format(time.RFC3339), v1alpha1.ClaimUIDAnnotation: string(claim.UID)},
		},
		Spec: snapshot.Spec{Source: snapshot.Source{PersistentVolumeClaimName: claim.Name}, VolumeSnapshotClassName: policy.Spec.VolumeSnapshotClassName},
	}
}

// madeBy returns a policy's snapshots by their claims' UIDs, the newest first. One that only has its marks, as a copied manifest does, is not among them.
func (in Snapshots) madeBy(policy *v1alpha1.SnapshotPolicy) map[string][]scheduled {
	namespaces, made := map[string]string{}, map[string][]scheduled{}
	for _, claim := range in.Claims {
		namespaces[string(claim.UID)] = claim.Namespace
	}
	for _, s := range in.Existing {
		claim := s.Annotations[v1alpha1.ClaimUIDAnnotation]
		at, err := time.Parse(time.RFC3339, s.Annotations[v1alpha1.ScheduledAnnotation])
		if err != nil || s.Labels[v1alpha1.SnapshotPolicyLabel] != policy.Name || s.Name != snapshotName(policy, s.Spec.Source.PersistentVolumeClaimName, at) {
			continue
		}
		// What one namespace has must never count against another's snapshots.
		if namespaces[claim] != s.Namespace {
			claim = s.Namespace + "/" + claim
		}
		made[claim] = append(made[claim], scheduled{s, at})
	}
	for _, own := range made {
		slices.SortFunc(own, func(a, b scheduled) int { return b.at.Compare(a.at) })
	}
	return made
}

func (in Snapshots) failed(s scheduled) bool {
	return !s.Status.ReadyToUse && in.Failed(s.VolumeSnapshot)
}

func (in Snapshots) taking(s scheduled) bool {
	return !s.Status.ReadyToUse && !in.failed(s) && s.DeletionTimestamp == nil
}

// trouble says why a claim's snapshots are not as the schedule has them, or "". A failure counts until a later one is ready.
func (in Snapshots) trouble(own []scheduled, last time.Time) string {
	for _, s := range own {
		switch name := "VolumeSnapshot " + s.Namespace + "/" + s.Name; {
		case s.DeletionTimestamp != nil:
		case s.Status.ReadyToUse:
			return ""
		case s.Status.Error.Message != "":
			return name + ": " + s.Status.Error.Message
		case s.at.Before(last):
			return name + " is still being taken, so later ones are skipped"
		}
	}
	return ""
}

// expired returns those of one claim's snapshots that go: the ready ones that are not kept, and the failed ones that a later one has replaced.
func (in Snapshots) expired(own []scheduled, keep v1alpha1.Retention, zone *time.Location, now time.Time) (expired []*snapshot.VolumeSnapshot) {
	var ready []*snapshot.VolumeSnapshot
	var moments []time.Time
	ended := false
	for _, s := range own {
		switch {
		case s.DeletionTimestamp != nil || s.at.After(now): // One from a wrong clock would count as the newest for good.
		case s.Status.ReadyToUse:
			ready, moments, ended = append(ready, s.VolumeSnapshot), append(moments, s.at), true
		case in.failed(s):
			if ended {
				expired = append(expired, s.VolumeSnapshot)
			}
			ended = true
		}
	}
	for i, kept := range Kept(keep, zone, moments) {
		if !kept {
			expired = append(expired, ready[i])
		}
	}
	return slices.DeleteFunc(expired, in.Needed)
}
