package schedule_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/schedule"
	"berth.io/berth/internal/model/snapshot"
)

var noon = time.Date(2030, 5, 1, 12, 0, 0, 0, time.UTC)

// world carries out the plans of an hourly policy that was made at noon, for one claim.
type world struct {
	*testing.T
	schedule.Snapshots
	policy v1alpha1.SnapshotPolicy
	// outcome is the status of each new snapshot.
	outcome snapshot.Status
}

func newWorld(t *testing.T, keep int32) *world {
	w := &world{T: t, outcome: snapshot.Status{ReadyToUse: true}, policy: v1alpha1.SnapshotPolicy{
		ObjectMeta: metav1.ObjectMeta{Name: "p", CreationTimestamp: metav1.NewTime(noon)},
		Spec:       v1alpha1.SnapshotPolicySpec{Schedule: "@hourly", Keep: v1alpha1.Retention{Last: keep}},
	}}
	w.Claims = []*corev1.PersistentVolumeClaim{{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "db", UID: "first"}, Spec: corev1.PersistentVolumeClaimSpec{VolumeName: "v"}}}
	w.Failed = func(s *snapshot.VolumeSnapshot) bool { return s.Status.Error.Message != "" }
	w.Needed = func(*snapshot.VolumeSnapshot) bool { return false }
	return w
}

// at plans until nothing is left to do, at so many hours after noon, and expects that many new snapshots.
func (w *world) at(hours float64, want int) {
	w.Helper()
	made := 0
	for range 3 {
		plan := w.Plan(&w.policy, noon.Add(time.Duration(hours*float64(time.Hour))))
		for _, s := range plan.Create {
			s.Status, made = w.outcome, made+1
		}
		w.Existing = append(slices.DeleteFunc(w.Existing, func(s *snapshot.VolumeSnapshot) bool { return slices.Contains(plan.Delete, s) }), plan.Create...)
		w.policy.Status = plan.Status
	}
	if made != want {
		w.Errorf("%v hours after noon it made %d snapshots, want %d", hours, made, want)
	}
}

func (w *world) want(reason string, times ...string) {
	w.Helper()
	var got []string
	for _, s := range w.Existing {
		got = append(got, strings.TrimSuffix(strings.TrimPrefix(s.Name, "p-db-2030"), "0000"))
	}
	if ready := w.policy.Status.Conditions[0]; !slices.Equal(got, times) || ready.Reason != reason {
		w.Errorf("the snapshots are %v, want %v; the policy is %s (%s), want %s", got, times, ready.Reason, ready.Message, reason)
	}
}

func TestAPolicyRunsOncePerTimeAndOnceAfterDowntime(t *testing.T) {
	w := newWorld(t, 2)
	w.at(0.9, 0)
	w.at(1, 1)
	w.at(1.9, 0)
	w.at(2.1, 1)
	w.at(24*100+0.5, 1)
	w.want(schedule.ReasonScheduled, "0501-14", "0809-12")

	// The status was not stored, as after a crash.
	w.policy.Status.LastScheduleTime = nil
	w.at(24*100+0.6, 0)
}

func TestAClockThatJumpsNeitherRepeatsNorStopsAPolicy(t *testing.T) {
	w := newWorld(t, 1)
	w.at(1, 1)
	w.at(2, 1)
	w.at(0.5, 0)
	w.at(1.5, 0)
	w.at(2.5, 0)

	w.at(-24*365*60, 0)
	w.at(2.6, 0)
	w.want(schedule.ReasonScheduled, "0501-14")

	w.at(24*100, 1)
	w.at(2.7, 0)
	w.at(3, 1)
	w.at(4, 1)
	w.want(schedule.ReasonScheduled, "0809-12", "0501-16")
}

func TestAFailureShowsAndNeverCostsTheLastGoodSnapshot(t *testing.T) {
	w := newWorld(t, 1)
	w.at(1, 1)
	w.outcome = snapshot.Status{Error: snapshot.Failure{Message: "the pool is full"}}
	w.at(2, 1)
	w.at(3, 1)
	w.want(schedule.ReasonFailing, "0501-13", "0501-15")
	if trouble := schedule.Trouble(w.policy.Status); !strings.Contains(trouble, "ns/p-db-20300501-150000: the pool is full") {
		t.Errorf("the trouble is %q", trouble)
	}
	w.outcome = snapshot.Status{}
	w.at(4, 1)
	w.at(5, 0)
	w.want(schedule.ReasonFailing, "0501-13", "0501-15", "0501-16")
	w.Existing[2].Status.ReadyToUse = true
	w.at(5.5, 0)
	w.want(schedule.ReasonScheduled, "0501-16")
}

func TestAPolicyDeletesOnlyItsOwnThatNothingNeeds(t *testing.T) {
	w := newWorld(t, 0)
	for hour := range 5 {
		w.at(float64(hour+1), 1)
	}
	w.Existing[0].Labels = nil
	w.Existing[1].Name = "copied"
	needed := w.Existing[2]
	w.Needed = func(s *snapshot.VolumeSnapshot) bool { return s == needed }
	forged := w.Existing[4].DeepCopy()
	forged.Namespace, forged.Name, forged.Annotations[v1alpha1.ScheduledAnnotation] = "other", "p-db-20300501-171000", "2030-05-01T17:10:00Z"
	w.Existing = append(w.Existing, forged)
	w.policy.Spec.Keep.Last, w.policy.Spec.Suspend = 1, true
	w.at(6, 0)
	w.want(schedule.ReasonSuspended, "0501-13", "copied", "0501-15", "0501-16", "0501-17", "0501-171000")
	w.policy.Spec.Suspend = false
	w.at(5.5, 0)
	w.want(schedule.ReasonScheduled, "0501-13", "copied", "0501-15", "0501-17", "0501-171000")

	// A new claim of the same name does not push out what is left of the old one.
	w.Claims[0].UID, needed = "second", nil
	w.at(6, 1)
	w.at(7, 1)
	w.want(schedule.ReasonScheduled, "0501-13", "copied", "0501-17", "0501-171000", "0501-19")
}

func TestAPolicyThatCannotWorkSaysWhy(t *testing.T) {
	w := newWorld(t, 1)
	w.policy.Spec.Claims.Namespaces = []string{"elsewhere"}
	w.at(1, 0)
	w.want(schedule.ReasonNoClaims)
	w.policy.Spec.Claims, w.policy.Spec.Schedule = v1alpha1.ClaimSelector{}, "often"
	w.at(2, 0)
	if w.want(schedule.ReasonInvalid); !strings.HasPrefix(schedule.Trouble(w.policy.Status), "spec.schedule") {
		t.Errorf("the trouble is %q", schedule.Trouble(w.policy.Status))
	}
}

func TestARunThatStaysDueIsNotRepeated(t *testing.T) {
	w := newWorld(t, 2)
	w.policy.Spec.Schedule = "@every 1h"
	w.at(5000.1, 1)
	for _, hours := range []float64{5000.3, 5000.6, 5000.9} {
		w.policy.Status.LastScheduleTime = nil // Another claim's snapshot could not be created.
		w.at(hours, 0)
	}
}
