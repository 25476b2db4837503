package kubelet

import (
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/host/apparmor"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/podnet"
	"berth.io/berth/kubelet/internal/worker"
)

// admit says why a pod cannot be admitted to the node. Calls come one at a time.
func (k *Kubelet) admit(w *worker.Worker) error {
	pod, workers := w.Pod(), k.snapshot()
	if err := awaitEarlier(w, workers); err != nil {
		return worker.Postpone("WaitingForPod", err)
	}
	if err := k.awaitNetwork(w); err != nil {
		return err
	}
	if w.Ran() {
		return nil
	}
	if cause, refused := lifecycle.Refusal(pod, k.options.AllowedUnsafeSysctls); refused && k.membership != nil {
		return w.TurnAway(cause.Reason, errors.New(cause.Message))
	}
	if cri.NeedsAppArmor(pod) {
		if err := apparmor.Usable(); err != nil {
			return w.TurnAway("AppArmor", fmt.Errorf("cannot enforce the pod's appArmorProfile: %w", err))
		}
	}
	if err := k.admitUnderPressure(w); err != nil {
		return err
	}
	now, soon := k.capacity(w, workers)
	requests := w.Requests()
	if shortage := soon.Lacks(requests); shortage != nil {
		return k.reject(pod, shortage.Reason(), shortage)
	}
	if shortage := now.Lacks(requests); shortage != nil {
		return worker.Postpone("WaitingForPod", fmt.Errorf("%w, until some have stopped", shortage))
	}
	return nil
}

// reject fails a pod, so that it can be made again elsewhere. One that has only this node waits.
func (k *Kubelet) reject(pod *corev1.Pod, reason string, why error) error {
	if k.hasOnlyThisNode(pod) {
		return worker.Postpone(reason, why)
	}
	return worker.Refuse(reason, why)
}

// hasOnlyThisNode reports whether failing a pod would gain nothing: it is not a
// cluster's, or its controller would send copy after copy to this same node.
func (k *Kubelet) hasOnlyThisNode(pod *corev1.Pod) bool {
	if static := pod.ResourceVersion == ""; k.membership == nil || static {
		return true
	}
	// A pod that names its node itself comes with no condition.
	scheduled := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodScheduled })
	return podspec.ReplacedWithoutLimit(pod) && (!scheduled || metav1.GetControllerOfNoCopy(pod).Kind == "DaemonSet")
}

// rejectUnaligned rejects a pod that cannot get its own CPUs and memory, unless one that is stopping may yet make space.
func (k *Kubelet) rejectUnaligned(w *worker.Worker, reason string, why error) error {
	for _, other := range k.snapshot() {
		if other.Leaving() && k.node.Cgroups.Nodes(other.UID()) != nil {
			return worker.Postpone("WaitingForPod", why)
		}
	}
	if k.hasOnlyThisNode(w.Pod()) {
		return worker.Postpone(reason, why)
	}
	return w.TurnAway(reason, why) // The scheduler knows nothing of NUMA, and would choose this node again.
}

// awaitEarlier makes a pod wait for the earlier ones that have its name or one of its host ports, and
// for vanished ones that have one of its claims: whoever made the pod took those for gone.
func awaitEarlier(w *worker.Worker, workers []*worker.Worker) error {
	pod := w.Pod()
	for _, other := range workers {
		if other == w {
			break
		}
		earlier := other.Pod()
		if earlier.Name == pod.Name && earlier.Namespace == pod.Namespace {
			return errors.New("an earlier pod of the same name is still stopping")
		}
		if claim := sharedClaim(pod, other); claim != "" {
			return fmt.Errorf("pod %s has claim %s, and is still stopping", earlier.Name, claim)
		}
		if port, shared := podnet.SharedHostPort(pod, earlier); shared && !other.Released() {
			return fmt.Errorf("pod %s/%s has host port %d", earlier.Namespace, earlier.Name, port)
		}
	}
	return nil
}

// sharedClaim returns a claim of the pod's that another, which has vanished, may still be using.
func sharedClaim(pod *corev1.Pod, other *worker.Worker) string {
	if !other.Vanished() || other.Released() {
		return ""
	}
	for _, name := range podspec.ClaimNames(pod) {
		if pod.Namespace == other.Pod().Namespace && slices.Contains(podspec.ClaimNames(other.Pod()), name) {
			return name
		}
	}
	return ""
}

// capacity returns what other pods leave for w: now, and once those that are stopping have
// gone. An earlier pod that is yet to be admitted counts if it fits, so the older one wins.
func (k *Kubelet) capacity(w *worker.Worker, workers []*worker.Worker) (now, soon allocatable.Capacity) {
	now, soon = allocatable.NewCapacity(k.node.Allocatable), allocatable.NewCapacity(k.node.Allocatable)
	var queue []corev1.ResourceList
	earlier := true
	for _, other := range workers {
		switch {
		case other == w:
			earlier = false
		case other.Admitted():
			requests := other.Requests()
			if now.Take(requests); !other.Leaving() {
				soon.Take(requests)
			}
		case earlier && !other.Leaving():
			queue = append(queue, other.Requests())
		}
	}
	for _, requests := range queue {
		if soon.Lacks(requests) == nil {
			now.Take(requests)
			soon.Take(requests)
		}
	}
	return now, soon
}

// awaitNetwork makes a cluster's pod wait until it can be put on the pod network. A
// runtime cannot remove a sandbox that it began to make with no network.
func (k *Kubelet) awaitNetwork(w *worker.Worker) error {
	if k.membership == nil || w.Pod().Spec.HostNetwork {
		return nil
	}
	_, err := k.node.Runtime.Health(k.life)
	if err == nil {
		err = k.networkClosed()
	}
	if err != nil {
		return worker.Postpone("NetworkNotReady", fmt.Errorf("the pod network is not ready: %w", err))
	}
	return nil
}

func (k *Kubelet) networkClosed() error {
	if k.options.NetworkClosed == nil {
		return nil
	}
	return k.options.NetworkClosed()
}
