// Package lifecycle holds Kubernetes' rules for a pod's life: what to start or
// stop next, and what status to report. It decides from a State, and does no I/O.
package lifecycle

import (
	"iter"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// State is what the runtime holds of one pod.
type State struct {
	// Sandboxes has the newest first.
	Sandboxes []Sandbox
	// Runs has each container's runs by its name, the newest first.
	Runs map[string][]*Run
}

// Sandbox is one set of namespaces for a pod's containers.
type Sandbox struct {
	ID      string
	Attempt uint32
	Ready   bool
	IPs     []string
}

// Stage is how far a Run has come.
type Stage int

// The stages of a Run.
const (
	// Created was never started, so it has had no effect.
	Created Stage = iota
	// Running includes a run that the runtime has lost track of.
	Running
	Exited
)

// Run is one execution of a container.
type Run struct {
	ID, SandboxID string
	Container     string
	Attempt       uint32
	// Round is what Round returned when the run was made.
	Round uint32
	Stage Stage
	// Image is the name in the spec, and ImageID what it resolved to.
	Image, ImageID        string
	StartedAt, FinishedAt time.Time
	ExitCode              int32
	Reason, Message       string

	// Started and Ready are the verdicts of the startup and readiness probes.
	Started, Ready bool
	// Unhealthy says that a probe or hook has failed for good, or that the runtime has lost track of it.
	Unhealthy bool
	// Interrupted says that a kubelet began to stop it, so its exit code proves no success.
	Interrupted bool
}

// Sandbox returns the sandbox in which containers can start.
func (s State) Sandbox() (Sandbox, bool) {
	if len(s.Sandboxes) > 0 && s.Sandboxes[0].Ready {
		return s.Sandboxes[0], true
	}
	return Sandbox{}, false
}

// Last returns the container's newest run, or nil.
func (s State) Last(container string) *Run {
	if runs := s.Runs[container]; len(runs) > 0 {
		return runs[0]
	}
	return nil
}

// All yields every run of every container.
func (s State) All() iter.Seq[*Run] {
	return func(yield func(*Run) bool) {
		for _, runs := range s.Runs {
			for _, run := range runs {
				if !yield(run) {
					return
				}
			}
		}
	}
}

// current returns the container's newest run if it is in the newest sandbox and round.
func current(pod *corev1.Pod, s State, container string) *Run {
	if run := s.Last(container); run != nil && len(s.Sandboxes) > 0 && run.SandboxID == s.Sandboxes[0].ID && !Superseded(pod, s, run) {
		return run
	}
	return nil
}

// anyRan reports whether one of the containers has ever been started.
func (s State) anyRan(containers []corev1.Container) bool {
	return slices.ContainsFunc(containers, func(c corev1.Container) bool { return s.hasRun(c.Name) })
}

func (s State) hasRun(container string) bool {
	return slices.ContainsFunc(s.Runs[container], (*Run).ran)
}

func (r *Run) ran() bool       { return r != nil && r.Stage != Created }
func (r *Run) running() bool   { return r != nil && r.Stage == Running }
func (r *Run) exited() bool    { return r != nil && r.Stage == Exited }
func (r *Run) succeeded() bool { return r.exited() && r.ExitCode == 0 && !r.Interrupted }

// Container finds a container of any kind by name, or returns nil.
func Container(pod *corev1.Pod, name string) *corev1.Container {
	for _, c := range AllContainers(pod) {
		if c.Name == name {
			return c
		}
	}
	return nil
}

// AllContainers returns the init containers, the app containers and the ephemeral ones.
func AllContainers(pod *corev1.Pod) []*corev1.Container {
	return append(slices.Collect(Containers(pod)), ephemeral(pod)...)
}

func ephemeral(pod *corev1.Pod) (containers []*corev1.Container) {
	for i := range pod.Spec.EphemeralContainers {
		containers = append(containers, (*corev1.Container)(&pod.Spec.EphemeralContainers[i].EphemeralContainerCommon))
	}
	return containers
}

// Containers yields the init containers, then the app containers.
func Containers(pod *corev1.Pod) iter.Seq[*corev1.Container] {
	return func(yield func(*corev1.Container) bool) {
		for _, list := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
			for i := range list {
				if !yield(&list[i]) {
					return
				}
			}
		}
	}
}
