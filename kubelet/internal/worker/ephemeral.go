package worker

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// unsupported judges the pod with one ephemeral container or none, since one
// that is refused must hold back neither the pod nor the others.
func (w *Worker) unsupported(debug *corev1.EphemeralContainer) field.ErrorList {
	spec := w.pod.Spec
	spec.EphemeralContainers = make([]corev1.EphemeralContainer, len(spec.EphemeralContainers))
	for i, c := range w.pod.Spec.EphemeralContainers {
		if debug != nil && c.Name == debug.Name {
			spec.EphemeralContainers[i] = c
		}
	}
	refused := podspec.UnsupportedInCluster(&spec, field.NewPath("spec"))
	if !w.node.Confines.Enabled() {
		refused = append(refused, podspec.UnsupportedWithoutCgroups(&spec, field.NewPath("spec"))...)
	}
	return refused
}

// debugTarget checks c if it is an ephemeral container, and returns the run
// whose processes it is to see, if any.
func (w *Worker) debugTarget(c *corev1.Container, state lifecycle.State) (id string, err error) {
	i := slices.IndexFunc(w.pod.Spec.EphemeralContainers, func(e corev1.EphemeralContainer) bool { return e.Name == c.Name })
	if i < 0 {
		return "", nil
	}
	debug := &w.pod.Spec.EphemeralContainers[i]
	if refused := w.unsupported(debug); len(refused) > 0 {
		return "", because("UnsupportedField", refused.ToAggregate())
	}
	if debug.TargetContainerName == "" {
		return "", nil
	}
	run := state.Last(debug.TargetContainerName)
	if run == nil || run.Stage != lifecycle.Running {
		return "", because(configError, fmt.Errorf("container %s: its target %s is not running", c.Name, debug.TargetContainerName))
	}
	return run.ID, nil
}
