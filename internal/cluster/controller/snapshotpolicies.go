package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/schedule"
	"berth.io/berth/internal/model/snapshot"
)

// A policy is looked at this often, which also notices a clock that has jumped, and at most that often while its snapshots are taken.
const (
	policyPeriod = time.Minute
	takingPeriod = time.Second
)

// runSnapshotPolicies carries out the SnapshotPolicies until ctx ends.
func (c *controller) runSnapshotPolicies(ctx context.Context, tasks *sync.WaitGroup) {
	work := kube.NewQueue("snapshotpolicy")
	policies := c.Client.SnapshotPolicies.Cache(kube.CacheOptions[*v1alpha1.SnapshotPolicy]{OnChange: func(old, current *v1alpha1.SnapshotPolicy) {
		if current != nil && (old == nil || old.UID != current.UID || old.Generation != current.Generation) {
			work.Add(current.Name)
		}
	}})
	_ = kube.Follow(ctx, tasks, policies) // Work ends with ctx too.
	work.Work(ctx, c.Log, 1, func(ctx context.Context, name string) error {
		// No cache will do before a snapshot is taken or deleted.
		policy, err := c.Client.SnapshotPolicies.Find(ctx, name)
		if err != nil || policy == nil || policy.DeletionTimestamp != nil {
			return err
		}
		now := time.Now()
		plan, err := c.advancePolicy(ctx, policy, now)
		if err != nil {
			plan.Status = schedule.Failing(policy, now, err)
		}
		pause := policyPeriod
		if plan.Taking && plan.Status.LastScheduleTime != nil {
			pause = min(pause, max(takingPeriod, now.Sub(plan.Status.LastScheduleTime.Time)/4))
		}
		if !plan.Next.IsZero() {
			pause = min(pause, time.Until(plan.Next))
		}
		work.AddAfter(name, pause)
		return errors.Join(err, c.reportPolicy(ctx, policy, plan.Status))
	})
}

func (c *controller) advancePolicy(ctx context.Context, policy *v1alpha1.SnapshotPolicy, now time.Time) (schedule.SnapshotPlan, error) {
	existing, err := c.Client.Snapshots.Labelled(v1alpha1.SnapshotPolicyLabel + "=" + policy.Name).List(ctx)
	if apierrors.IsNotFound(err) {
		return schedule.SnapshotPlan{}, errors.New("the cluster has no snapshot CRDs: install them, as the chart's snapshots.install does")
	} else if err != nil {
		return schedule.SnapshotPlan{}, err
	}
	claims, restoring := c.claims.List(), map[placement.DataSource]bool{}
	for _, claim := range claims {
		if source, _ := placement.DataSourceOf(claim); source != nil && claim.Spec.VolumeName == "" {
			restoring[*source] = true
		}
	}
	plan := schedule.Snapshots{
		Claims: slices.DeleteFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool {
			pv := c.persistent.Get(claim.Spec.VolumeName)
			return pv == nil || inspect.Handle(pv) == ""
		}),
		Existing: existing, Failed: c.snapshotFailed,
		Needed: func(s *snapshot.VolumeSnapshot) bool {
			return restoring[placement.DataSource{Namespace: s.Namespace, Name: s.Name, Snapshot: true}]
		},
	}.Plan(policy, now)
	for _, s := range plan.Delete {
		if failure := c.Client.Snapshots.Delete(ctx, s); failure != nil {
			err = errors.Join(err, fmt.Errorf("delete VolumeSnapshot %s: %w", kube.Key(s), failure))
		}
	}
	for _, s := range plan.Create {
		if _, failure := c.Client.Snapshots.Create(ctx, s); failure != nil {
			err = errors.Join(err, fmt.Errorf("create VolumeSnapshot %s: %w", kube.Key(s), failure))
		}
	}
	return plan, err
}

// snapshotFailed tells a refusal from an error after which the snapshot goes on, such as the timeout of a call.
func (c *controller) snapshotFailed(s *snapshot.VolumeSnapshot) bool {
	contents, name := c.contents.Load(), s.Status.BoundVolumeSnapshotContentName
	return s.Status.Error.Message != "" && (name == "" || contents != nil && inspect.Refusal(contents.Get(name)) != "")
}

func (c *controller) reportPolicy(ctx context.Context, policy *v1alpha1.SnapshotPolicy, status v1alpha1.SnapshotPolicyStatus) error {
	if equality.Semantic.DeepEqual(policy.Status, status) {
		return nil
	}
	if trouble := schedule.Trouble(status); trouble != "" && trouble != schedule.Trouble(policy.Status) {
		c.events.Event(policy, corev1.EventTypeWarning, "SnapshotsFailing", trouble)
	}
	policy.Status = status
	_, err := c.Client.SnapshotPolicies.UpdateStatus(ctx, policy)
	return kube.IgnoreNotFound(err)
}
