package standalone

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/node/moves"
	"berth.io/berth/internal/standalone/store"
)

// pauses implements moves.Pods. It stores nothing, so no pod stays stopped after a crash.
type pauses struct {
	store *store.Store
	// wake asks for a reconcile, which tells the kubelet.
	wake func()

	mu sync.Mutex
	// volumes are those whose pods are to be stopped, by name.
	volumes map[string]model.Volume
	untold  bool
}

// uses takes a claim that the store has lost for the one that the volume's record names.
func uses(pod *corev1.Pod, v model.Volume, objects store.Objects) bool {
	if pod.Namespace != v.ClaimNamespace || podspec.Ended(pod) || !slices.Contains(podspec.ClaimNames(pod), v.ClaimName) {
		return false
	}
	claim, stored := store.Get[*corev1.PersistentVolumeClaim](objects, v.ClaimNamespace, v.ClaimName)
	return !stored || claim.Spec.VolumeName == "" || claim.Spec.VolumeName == v.Name
}

func (p *pauses) Users(v model.Volume) (users moves.Users) {
	objects := p.store.Snapshot()
	for _, pod := range store.List[*corev1.Pod](objects) {
		if !uses(pod, v, objects) {
			continue
		}
		users.Names = append(users.Names, pod.Name)
		users.Grace = max(users.Grace, time.Duration(min(ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, 0), 1<<31))*time.Second)
		if !slices.ContainsFunc(podspec.ContainerStatuses(pod), func(s corev1.ContainerStatus) bool { return s.ContainerID != "" }) {
			continue
		}
		if !podspec.Resumable(pod) {
			users.Obstacle = fmt.Sprintf("pod %s is a Job's or is never restarted, so it is left to end", pod.Name)
		}
		for _, name := range podspec.ClaimNames(pod) {
			if _, stored := store.Get[*corev1.PersistentVolumeClaim](objects, pod.Namespace, name); !stored {
				users.Obstacle = fmt.Sprintf("pod %s could not start again, since claim %s is not in the store; apply the manifests again", pod.Name, name)
			}
		}
	}
	return users
}

func (p *pauses) Pause(v model.Volume) (resume func()) {
	p.edit(func() { p.volumes[v.Name] = v })
	return func() { p.edit(func() { delete(p.volumes, v.Name) }) }
}

func (p *pauses) edit(change func()) {
	defer p.wake()
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.untold = true
}

// news says whether anything has changed since the last call.
func (p *pauses) news() (changed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	changed, p.untold = p.untold, false
	return changed
}

func (p *pauses) moving() []model.Volume {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.volumes))
}

// Paused implements kubelet.Pauses.
func (c *cluster) Paused(pod *corev1.Pod) string {
	for _, v := range c.pauses.moving() {
		switch {
		case !uses(pod, v, c.store.Snapshot()):
		case v.RollingBackTo != "":
			return fmt.Sprintf("claim %s is being rolled back, and the pod starts once that is done", v.ClaimName)
		default:
			return fmt.Sprintf("claim %s is moving, and the pod starts once its last changes are copied", v.ClaimName)
		}
	}
	return ""
}

// checkStill refuses to erase a volume that a move has.
func (n *Node) checkStill(volume string) error {
	if n.agent.Moves.Moving(volume) {
		return fmt.Errorf("volume %s is moving; wait until it has, or cancel that first: see berth jobs", volume)
	}
	return nil
}
