package standalone

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/schedule"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/store"
)

// runSnapshotPolicies takes and erases the snapshots that are due, and brings due forward to the next time on a schedule. It needs n.changing.
func (n *Node) runSnapshotPolicies(ctx context.Context, now time.Time, due *time.Time) (err error) {
	if n.config.Transient || n.life.Err() != nil {
		return nil
	}
	for _, policy := range store.List[*v1alpha1.SnapshotPolicy](n.store.Snapshot()) {
		plan := n.policySnapshots(n.store.Snapshot()).Plan(policy, now)
		if !plan.Next.IsZero() && plan.Next.Before(*due) {
			*due = plan.Next
		}
		err = errors.Join(err, n.carryOut(ctx, policy, plan, now))
	}
	return err
}

// carryOut stores a plan in one commit, and begins its snapshots.
func (n *Node) carryOut(ctx context.Context, policy *v1alpha1.SnapshotPolicy, plan schedule.SnapshotPlan, now time.Time) error {
	next, begun := *policy, store.Items{}
	next.Status = plan.Status
	for _, s := range plan.Create {
		if failure := checkScheduled(s, n.store.Snapshot()); failure != nil {
			next.Status = schedule.Failing(policy, now, failure)
		} else {
			begun = append(begun, stamp(s))
		}
	}
	if err := n.store.Edit(func(objects store.Objects) {
		if !equality.Semantic.DeepEqual(policy.Status, next.Status) {
			objects.Put(&next)
		}
		for _, s := range plan.Delete {
			markForErasure(objects, s)
		}
		objects.Put(begun...)
	}); err != nil {
		return err
	}
	if trouble := schedule.Trouble(next.Status); trouble != "" && trouble != schedule.Trouble(policy.Status) {
		n.log.Warn("scheduled snapshots are failing", "policy", policy.Name, "error", trouble)
	}
	c := n.newCopier(n.store.Snapshot())
	for _, key := range begun.Keys() {
		_ = c.make(ctx, key) // A failure is stored in the snapshot.
	}
	return nil
}

func (n *Node) policySnapshots(objects store.Objects) schedule.Snapshots {
	var needed map[manifest.Key]manifest.Object
	return schedule.Snapshots{
		Claims: store.List[*corev1.PersistentVolumeClaim](objects), Existing: store.List[*snapshot.VolumeSnapshot](objects),
		Failed: func(s *snapshot.VolumeSnapshot) bool { return copyFailure(s) != "" },
		Needed: func(s *snapshot.VolumeSnapshot) bool {
			if needed == nil {
				needed = neededSources(objects)
			}
			return needed[manifest.KeyOf(s)] != nil || n.checkStill(snapshotName(s)) != nil
		},
	}
}

// checkScheduled refuses a policy's snapshot where Apply would refuse it.
func checkScheduled(s *snapshot.VolumeSnapshot, objects store.Objects) error {
	key, class := manifest.KeyOf(s), s.Spec.VolumeSnapshotClassName
	if objects.At(key) != nil {
		return fmt.Errorf("%s exists, and is not this policy's", key)
	}
	if _, exists := store.Get[*snapshot.VolumeSnapshotClass](objects, "", class); class != "" && !exists {
		return fmt.Errorf("VolumeSnapshotClass %s does not exist", class)
	}
	return conflicts(s, objects, objects).ToAggregate()
}
