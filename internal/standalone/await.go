package standalone

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
)

// patience is how long a pod may be held up while nothing happens that could help it.
const patience = 20 * time.Second

// Goal reports whether an object with these pods needs no more waiting for, and
// how it failed if it did.
type Goal func(object manifest.Object, pods []*corev1.Pod) (reached bool, failure error)

// Ended is the goal of a pod or Job that has run to its end. No other workload reaches it.
func Ended(object manifest.Object, _ []*corev1.Pod) (bool, error) {
	switch o := object.(type) {
	case *corev1.Pod:
		if o.Status.Phase == corev1.PodFailed {
			return true, fmt.Errorf("pod %s failed: %s", o.Name, failureOf(o))
		}
		return podspec.Ended(o), nil
	case *batchv1.Job:
		condition, finished := workload.Finished(o)
		if condition.Type == batchv1.JobFailed {
			return true, fmt.Errorf("job %s failed: %s", o.Name, condition.Message)
		}
		return finished, nil
	}
	return workload.Size(object) == 0, nil
}

// Ready is the goal of an object whose pods are all ready, or which has Ended.
func Ready(object manifest.Object, pods []*corev1.Pod) (bool, error) {
	if ended, failure := Ended(object, pods); ended {
		return true, failure
	}
	ready := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !podspec.Ready(pod) || workload.Outdated(object, pod) })
	return len(ready) >= int(workload.Size(object)), nil
}

func failureOf(pod *corev1.Pod) string {
	if pod.Status.Message != "" {
		return pod.Status.Message
	}
	for _, s := range podspec.ContainerStatuses(pod) {
		if end := s.State.Terminated; end != nil && end.ExitCode != 0 {
			if end.Message != "" {
				return fmt.Sprintf("container %s exited with %d: %s", s.Name, end.ExitCode, end.Message)
			}
			return fmt.Sprintf("container %s exited with %d", s.Name, end.ExitCode)
		}
		if end := s.State.Terminated; end != nil && end.Reason == podspec.ReasonInterrupted {
			return fmt.Sprintf("container %s was stopped before it had finished", s.Name)
		}
	}
	return "its sandbox was lost"
}

// Await returns once the pods and workloads among keys have reached the goal,
// with their failures. It gives up on a pod that will not start without help.
func (n *Node) Await(ctx context.Context, keys []manifest.Key, goal Goal) error {
	var giveUp <-chan time.Time
	for {
		objects, outdated := n.store.Watch()
		waiting, reached, failures := survey(objects, keys, goal)
		if reached {
			return failures
		}
		hopeless, obstacle := obstacleOf(waiting)
		switch {
		case hopeless:
			return errors.Join(failures, obstacle)
		case obstacle == nil:
			giveUp = nil
		case giveUp == nil:
			giveUp = time.After(patience)
		}
		_ = async.Sleep(ctx, time.Duration(len(keys)+len(waiting))*pausePerObject) // The select sees ctx end.
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-outdated:
		case <-giveUp:
			if !n.busy() {
				return errors.Join(failures, obstacle)
			}
			giveUp = nil
		}
	}
}

// survey returns the pods of the objects that have yet to reach the goal.
func survey(objects store.Objects, keys []manifest.Key, goal Goal) (waiting []*corev1.Pod, reached bool, failures error) {
	owned := sync.OnceValue(func() map[types.UID][]*corev1.Pod { return podsByOwner(objects) })
	reached = true
	for _, key := range keys {
		object := objects.At(key)
		if object == nil || !Runs(key.Kind) {
			continue
		}
		var pods []*corev1.Pod
		if pod, ok := object.(*corev1.Pod); ok {
			pods = append(pods, pod)
		} else {
			pods = owned()[object.GetUID()]
		}
		done, failure := goal(object, pods)
		if failures = errors.Join(failures, failure); !done {
			reached, waiting = false, append(waiting, pods...)
		}
	}
	return waiting, reached, failures
}

// podsByOwner returns the pods of each workload, by its UID.
func podsByOwner(objects store.Objects) map[types.UID][]*corev1.Pod {
	owned := map[types.UID][]*corev1.Pod{}
	for _, pod := range store.List[*corev1.Pod](objects) {
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
			owned[owner.UID] = append(owned[owner.UID], pod)
		}
	}
	return owned
}

// obstacleOf returns whether waiting is no use, and what holds one of the pods up.
func obstacleOf(pods []*corev1.Pod) (hopeless bool, obstacle error) {
	for _, pod := range slices.DeleteFunc(pods, podspec.Ended) {
		if pod.Status.Reason != "" && !strings.HasSuffix(pod.Status.Message, errCopying.Error()) {
			obstacle = fmt.Errorf("pod %s cannot start: %s", pod.Name, pod.Status.Message)
		}
		for _, s := range podspec.ContainerStatuses(pod) {
			if s.State.Waiting == nil {
				continue
			}
			cause := fmt.Errorf("pod %s cannot start: %s", pod.Name, s.State.Waiting.Message)
			switch s.State.Waiting.Reason {
			case "ErrImageNeverPull":
				return true, fmt.Errorf("%w; load it with --image-archive", cause)
			case "ErrImagePull", "ImagePullBackOff", "CreateContainerConfigError":
				return true, cause
			case "CreateContainerError", "ImageInspectError", "WaitingForDevices":
				obstacle = cause
			}
		}
	}
	return false, obstacle
}

// busy reports whether something is under way that may free a port, device or disk.
func (n *Node) busy() bool {
	leaving, _ := n.cluster.departures()
	ending := func(pod *corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodRunning && pod.Spec.RestartPolicy != corev1.RestartPolicyAlways
	}
	return len(leaving) > 0 || len(n.cluster.pauses.moving()) > 0 || n.agent.View().Reading() || slices.ContainsFunc(store.List[*corev1.Pod](n.store.Snapshot()), ending) ||
		slices.ContainsFunc(n.agent.Capacity().Pools, func(pool placement.Pool) bool { return pool.Wiping > 0 })
}
