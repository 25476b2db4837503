package kubelet

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/kubelet/internal/worker"
)

// HandlePodCleanups removes the pods that have containers, a directory, devices or CPUs
// on the node, and no worker. It spares those that a cluster which is away may still want.
func (k *Kubelet) HandlePodCleanups(ctx context.Context) error {
	if err := k.findOrphans(ctx); err != nil {
		return err
	}
	k.removeUnwanted()
	k.start()
	return nil
}

func (k *Kubelet) findOrphans(ctx context.Context) error {
	before := k.snapshot()
	remains, err := k.remains(ctx)
	if err != nil {
		return err
	}
	for _, w := range before {
		delete(remains, w.UID())
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for uid, pod := range remains {
		if k.workerOf(uid) != nil || slices.Contains(k.options.Dormant, uid) || !plainName(string(uid)) {
			continue
		}
		if saved, ok := k.node.SavedPod(uid); ok {
			pod = saved
		}
		k.orphans[uid] = pod
	}
	return nil
}

func (k *Kubelet) remains(ctx context.Context) (map[types.UID]*corev1.Pod, error) {
	pods, err := k.node.Runtime.Pods(ctx)
	if err != nil {
		return nil, err
	}
	uids, err := k.node.Volumes.Pods()
	if err != nil {
		return nil, err
	}
	logDirs, err := files.Names(k.node.LogRoot())
	if files.IgnoreMissing(err) != nil {
		return nil, err
	}
	for _, dir := range logDirs {
		uids = append(uids, types.UID(dir))
	}
	for _, uid := range slices.Concat(uids, k.node.Devices.Pods(), k.node.Claims.Pods(), k.node.Cgroups.Pods()) {
		if pods[uid] == nil {
			pods[uid] = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid}}
		}
	}
	return pods, nil
}

func (k *Kubelet) removeUnwanted() {
	k.endOrphans(func(pod *corev1.Pod) bool { return k.membership == nil || !k.membership.MayWant(pod) }, (*worker.Worker).Remove)
}

// endOrphans gives each chosen orphan a worker, and tells it how to end.
func (k *Kubelet) endOrphans(chosen func(*corev1.Pod) bool, end func(*worker.Worker)) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, pod := range k.orphans {
		if chosen(pod) {
			w := k.newWorker(pod)
			end(w)
			k.workers = slices.Insert(k.workers, 0, k.launch(w))
		}
	}
}

// leaveOrphans keeps any more of them from getting a worker, once SyncLoop has ended.
func (k *Kubelet) leaveOrphans() {
	k.mu.Lock()
	defer k.mu.Unlock()
	clear(k.orphans)
}
