package main

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/kube"
)

// history is the changes that the API server has shown, in turn.
type history struct {
	mu      sync.Mutex
	changes []change
}

type change struct {
	at   time.Time
	text string
}

// watch notes nothing without -timeline, since watching takes processor time too.
func (s *stage) watch(t *testing.T) *history {
	h := new(history)
	if !*timeline {
		return h
	}
	var tasks sync.WaitGroup
	t.Cleanup(tasks.Wait)
	must(t, kube.Follow(t.Context(), &tasks,
		s.API.Pods.In(namespace).Cache(noting(h, "pod", func(pod *corev1.Pod) string {
			return fmt.Sprintf("%.4s on %q is %s, deleted: %t", pod.UID, pod.Spec.NodeName, pod.Status.Phase, pod.DeletionTimestamp != nil)
		})),
		s.API.Moves.Cache(noting(h, "move", func(move *v1alpha1.VolumeMove) string {
			return fmt.Sprintf("%s, with %s sent: %s", move.Status.Phase, units.Bytes(move.Status.SentBytes), move.Status.Message)
		})),
		s.API.Volumes.Cache(noting(h, "volume", func(v *v1alpha1.Volume) string {
			return fmt.Sprintf("on %s at epoch %d is %s at epoch %d", v.Spec.Node, v.Spec.Epoch, v.Status.Phase, v.Status.Epoch)
		})),
		s.API.NodeStorages.Cache(noting(h, "node", func(storage *v1alpha1.NodeStorage) string {
			parts := []string{storage.Name}
			for _, order := range storage.Spec.Transfers {
				parts = append(parts, fmt.Sprintf("is to %s %s", order.Step, order.PeerAddress))
			}
			for _, report := range storage.Status.Transfers {
				parts = append(parts, fmt.Sprintf("open: %t, stage: %q, done: %q", report.Open, report.Stage, report.Done))
			}
			return strings.Join(parts, " ")
		}))))
	return h
}

func noting[T interface {
	kube.Object
	comparable
}](h *history, kind string, describe func(T) string) kube.CacheOptions[T] {
	return kube.CacheOptions[T]{OnChange: func(old, current T) {
		var none T
		text := "is gone"
		if current != none {
			text = describe(current)
		}
		if old == none || text != describe(old) {
			h.mu.Lock()
			defer h.mu.Unlock()
			h.changes = append(h.changes, change{time.Now(), kind + " " + text})
		}
	}}
}

// print counts from the writer's last write on the old copy.
func (h *history) print(stopped time.Time, pause time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range h.changes {
		mark := " "
		if since := c.at.Sub(stopped); since > 0 && since < pause {
			mark = "|"
		}
		fmt.Fprintf(os.Stderr, "%8.3f s %s %s\n", c.at.Sub(stopped).Seconds(), mark, c.text)
	}
}
