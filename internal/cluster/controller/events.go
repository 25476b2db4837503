package controller

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/explain"
)

const (
	// explainDelay spares an event to the pod that is only waiting its turn.
	explainDelay = time.Second
	// explainPeriod is how often a pod that stays pending is looked at again.
	explainPeriod = time.Minute
	// repeatPeriod is how soon an unchanged reason is repeated. Events expire after an hour.
	repeatPeriod = 30 * time.Minute
	// explainRest is how many times longer than it worked the explainer rests.
	// Each explanation visits every node, and provisioning comes first.
	explainRest = 4
)

// explanation is the last event that a pod was given.
type explanation struct {
	pod     types.UID
	message string
	at      time.Time
}

func (c *controller) podChanged(old, pod *corev1.Pod) {
	if old == nil {
		c.mover.PodCreated(pod, func(claim string) *v1alpha1.Volume { return c.volumeOf(c.claims.Get(pod.Namespace + "/" + claim)) })
	}
	if pod == nil {
		c.explained.Delete(kube.Key(old))
	} else if unschedulable(pod) {
		c.podWork.AddAfter(kube.Key(pod), explainDelay)
	}
}

func unschedulable(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse && c.Reason != corev1.PodReasonSchedulingGated
	})
}

// explain gives a pod that berth's storage keeps pending the reason that "berth
// why" would. The stock scheduler says only that nodes lack free storage.
func (c *controller) explain(ctx context.Context, key string) error {
	pod := c.pods.Get(key)
	if pod == nil || !unschedulable(pod) {
		return nil
	}
	c.podWork.AddAfter(key, explainPeriod)
	began := time.Now()
	report := explain.Pod(pod, explain.Cluster{
		Nodes: c.nodes.List, Storage: c.storages.Get, VolumesOn: c.volumes.Indexed,
		Volumes: c.volumes.List, Volume: c.volumes.Get, Claim: c.claims.Get, Class: c.classes.Get,
	})
	if err := async.Sleep(ctx, explainRest*time.Since(began)); err != nil || !report.Blocked {
		return err
	}
	now := explanation{pod.UID, report.Brief(), time.Now()}
	if stored, ok := c.explained.Load(key); ok {
		if last := stored.(explanation); last.pod == now.pod && last.message == now.message && time.Since(last.at) < repeatPeriod {
			return nil
		}
	}
	c.events.Event(pod, corev1.EventTypeWarning, "StorageUnavailable", now.message)
	if c.pods.Get(key) != nil {
		c.explained.Store(key, now)
	}
	return nil
}
