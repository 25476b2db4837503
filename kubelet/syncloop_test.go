package kubelet_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/kubelet"
)

// recorder writes down what it is asked to do.
type recorder []string

func (r *recorder) note(verb string, pods []*corev1.Pod) {
	for _, pod := range pods {
		*r = append(*r, verb+" "+pod.Name)
	}
}

func (r *recorder) HandlePodAdditions(pods []*corev1.Pod) { r.note("add", pods) }
func (r *recorder) HandlePodUpdates(pods []*corev1.Pod)   { r.note("update", pods) }
func (r *recorder) HandlePodRemoves(pods []*corev1.Pod)   { r.note("remove", pods) }
func (r *recorder) HandlePodReconcile(pods []*corev1.Pod) { r.note("reconcile", pods) }
func (r *recorder) HandlePodSyncs([]*corev1.Pod)          {}
func (r *recorder) HandlePodCleanups(context.Context) error {
	*r = append(*r, "clean up")
	return nil
}

func TestSyncLoopTurnsUpdatesIntoCalls(t *testing.T) {
	pod := func(name string, created int64) *corev1.Pod {
		return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), CreationTimestamp: metav1.NewTime(time.Unix(created, 0))}}
	}
	update := func(source string, op kubelet.PodOperation, pods ...*corev1.Pod) kubelet.PodUpdate {
		return kubelet.PodUpdate{Source: source, Op: op, Pods: pods}
	}
	a, b := pod("a", 1), pod("b", 2)
	for name, c := range map[string]struct {
		updates []kubelet.PodUpdate
		want    string
	}{
		"the oldest pod comes first, and nothing is cleaned up before a SET": {
			[]kubelet.PodUpdate{update("x", kubelet.ADD, b, a)}, "add a, add b",
		},
		"a SET changes only what differs": {
			[]kubelet.PodUpdate{update("x", kubelet.SET, a, b), update("x", kubelet.SET, a, b), update("x", kubelet.SET, pod("b", 2))},
			"add a, add b, clean up, remove a, update b",
		},
		"one source never touches another's pods": {
			[]kubelet.PodUpdate{update("x", kubelet.RESTORE, a), update("y", kubelet.SET), update("y", kubelet.DELETE, a), update("y", kubelet.UPDATE, pod("a", 1))},
			"add a, clean up",
		},
		"only known pods are reconciled": {
			[]kubelet.PodUpdate{update("x", kubelet.ADD, a), update("x", kubelet.RECONCILE, a, b), update("x", kubelet.REMOVE, a), update("x", kubelet.RECONCILE, a)},
			"add a, reconcile a, remove a",
		},
	} {
		updates := make(chan kubelet.PodUpdate, len(c.updates))
		for u := range slices.Values(c.updates) {
			updates <- u
		}
		close(updates)
		var calls recorder
		new(kubelet.Kubelet).SyncLoop(t.Context(), updates, &calls)
		if got := strings.Join(calls, ", "); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", name, got, c.want)
		}
	}
}
