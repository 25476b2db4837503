package kubelet

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/member"
	"berth.io/berth/kubelet/internal/worker"
)

// HandlePodAdditions starts a worker for each pod. One that is still being
// removed under the same UID is left to go.
func (k *Kubelet) HandlePodAdditions(pods []*corev1.Pod) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, pod := range pods {
		if !plainName(string(pod.UID)) {
			k.options.Logger.Error("ignoring a pod whose UID cannot name a directory", "pod", pod.Name, "uid", pod.UID)
		} else if k.workerOf(pod.UID) == nil {
			k.workers = append(k.workers, k.launch(k.newWorker(k.bound(pod))))
		}
	}
}

func plainName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.ContainsRune(name, '/')
}

// HandlePodUpdates gives each pod to its worker.
func (k *Kubelet) HandlePodUpdates(pods []*corev1.Pod) {
	k.each(pods, func(w *worker.Worker, pod *corev1.Pod) { w.Update(k.bound(pod)) })
}

// HandlePodRemoves stops the pods gracefully, and removes all that the node holds of them.
func (k *Kubelet) HandlePodRemoves(pods []*corev1.Pod) {
	k.each(pods, func(w *worker.Worker, pod *corev1.Pod) {
		if pod.DeletionGracePeriodSeconds != nil {
			hurried := *w.Pod()
			hurried.DeletionGracePeriodSeconds = pod.DeletionGracePeriodSeconds
			w.Update(&hurried)
		}
		w.Remove()
	})
}

// HandlePodReconcile is HandlePodSyncs: a worker looks at everything whenever it wakes.
func (k *Kubelet) HandlePodReconcile(pods []*corev1.Pod) { k.HandlePodSyncs(pods) }

// HandlePodSyncs wakes the pods' workers.
func (k *Kubelet) HandlePodSyncs(pods []*corev1.Pod) {
	k.each(pods, func(w *worker.Worker, _ *corev1.Pod) { w.Wake() })
}

func (k *Kubelet) bound(pod *corev1.Pod) *corev1.Pod {
	if pod.Spec.NodeName != "" {
		return pod
	}
	named := *pod
	named.Spec.NodeName = k.options.Nodename
	return &named
}

// newWorker needs k.mu.
func (k *Kubelet) newWorker(pod *corev1.Pod) *worker.Worker {
	w := worker.New(k.node, pod)
	delete(k.orphans, pod.UID)
	if k.inherited[pod.UID] != nil {
		delete(k.inherited, pod.UID)
		w.Inherit()
	}
	return w
}

func (k *Kubelet) launch(w *worker.Worker) *worker.Worker {
	k.working.Go(func() {
		select {
		case <-k.started:
		case <-k.life.Done():
			return
		}
		removed := w.Run(k.life)
		k.mu.Lock()
		k.workers = slices.DeleteFunc(k.workers, func(other *worker.Worker) bool { return other == w })
		k.mu.Unlock()
		if removed {
			k.wakeWaiting()
			k.node.Images.Used(k.life, imagesOf(w.Pod()))
			k.options.Cluster.PodRemoved(w.Pod())
		}
	})
	return w
}

// workerOf needs k.mu.
func (k *Kubelet) workerOf(uid types.UID) *worker.Worker {
	if i := slices.IndexFunc(k.workers, func(w *worker.Worker) bool { return w.UID() == uid }); i >= 0 {
		return k.workers[i]
	}
	return nil
}

func (k *Kubelet) each(pods []*corev1.Pod, do func(*worker.Worker, *corev1.Pod)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, pod := range pods {
		if w := k.workerOf(pod.UID); w != nil {
			do(w, pod)
		}
	}
}

func (k *Kubelet) snapshot() []*worker.Worker {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.workers)
}

// wakeWaiting wakes the pods that have something to wait for.
func (k *Kubelet) wakeWaiting() {
	for _, w := range k.snapshot() {
		w.Retry()
	}
}

// wakeClaimUsers wakes the pods that have ResourceClaims, and those that are waiting.
func (k *Kubelet) wakeClaimUsers() {
	for _, w := range k.snapshot() {
		if w.Retry(); podspec.HasResourceClaims(w.Pod()) {
			w.Wake()
		}
	}
}

// staticPods is the SyncHandler that passes Options.Updates on to a Member, which
// gives them to the kubelet together with the cluster's.
type staticPods struct {
	member *member.Member
	pods   []*corev1.Pod
	// given is called after the first SET, and periodically from then on.
	given func()
}

func (s *staticPods) replace(old, next []*corev1.Pod) {
	s.pods = append(slices.DeleteFunc(s.pods, func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(old, func(other *corev1.Pod) bool { return other.UID == pod.UID })
	}), next...)
	s.member.SetStatic(s.pods)
}

func (s *staticPods) HandlePodAdditions(pods []*corev1.Pod) { s.replace(nil, pods) }
func (s *staticPods) HandlePodUpdates(pods []*corev1.Pod)   { s.replace(pods, pods) }
func (s *staticPods) HandlePodRemoves(pods []*corev1.Pod)   { s.replace(pods, nil) }
func (s *staticPods) HandlePodReconcile([]*corev1.Pod)      {}
func (s *staticPods) HandlePodSyncs([]*corev1.Pod)          {}

func (s *staticPods) HandlePodCleanups(context.Context) error {
	s.given()
	return nil
}
