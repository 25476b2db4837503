package worker

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/environment"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/probe"
)

const configError = "CreateContainerConfigError"

// start runs a container unless it is backing off, and reports whether a new
// run exists.
func (w *Worker) start(ctx context.Context, c *corev1.Container, state lifecycle.State) (bool, error) {
	last, backOff := state.Last(c.Name), w.starts[c.Name]
	attempt := uint32(0)
	if last != nil {
		attempt, backOff = last.Attempt+1, backOff.After(last, c.Image)
		if due := backOff.Due(last.FinishedAt); backOff.Holds(last.FinishedAt, time.Now()) {
			w.progress.Waiting[c.Name] = lifecycle.Cause{Reason: "CrashLoopBackOff", Message: fmt.Sprintf("waiting %v to restart container %s", backOff, c.Name)}
			w.retryAt(due)
			return false, nil
		}
	}
	id, err := w.create(ctx, c, attempt, state)
	if err != nil {
		if ctx.Err() == nil {
			w.progress.Waiting[c.Name] = causeOf(err)
		}
		return false, err
	}
	delete(w.progress.Waiting, c.Name)
	if last != nil {
		w.starts[c.Name] = backOff.Longer()
	}
	if err := w.node.Runtime.StartContainer(ctx, id); err != nil {
		// Whether it left an exited run or none, the next step follows a pause.
		return false, because("RunContainerError", fmt.Errorf("start container %s: %w", c.Name, err))
	}
	w.note("Started", "started container "+c.Name)
	if c.Lifecycle != nil && c.Lifecycle.PostStart != nil {
		w.postStart(ctx, c, id, state)
	}
	return true, nil
}

// postStart marks the run as failed if its hook fails.
func (w *Worker) postStart(ctx context.Context, c *corev1.Container, id string, state lifecycle.State) {
	err := probe.Hook(ctx, w.target(c, id, state), c.Lifecycle.PostStart)
	if err == nil || ctx.Err() != nil {
		return
	}
	w.mu.Lock()
	w.watchOf(id).verdict.Failed = &probe.Failure{Message: err.Error()}
	w.mu.Unlock()
	w.warn("FailedPostStartHook", fmt.Sprintf("container %s: %v", c.Name, err))
}

func (w *Worker) create(ctx context.Context, c *corev1.Container, attempt uint32, state lifecycle.State) (string, error) {
	target, err := w.debugTarget(c, state)
	if err != nil {
		return "", err
	}
	image, err := w.image(ctx, c, state)
	if err != nil {
		return "", err
	}
	spec, err := w.containerSpec(ctx, c, attempt, state)
	if err != nil {
		return "", because(configError, fmt.Errorf("container %s: %w", c.Name, err))
	}
	spec.Image, spec.TargetID, spec.Round = image, target, lifecycle.Round(w.pod, state)
	id, err := w.node.Runtime.CreateContainer(ctx, spec)
	if err == nil {
		return id, nil
	}
	reason := "CreateContainerError"
	if _, bad := errors.AsType[cri.ConfigError](err); bad {
		reason = configError
	}
	return "", because(reason, fmt.Errorf("container %s: %w", c.Name, err))
}

func (w *Worker) containerSpec(ctx context.Context, c *corev1.Container, attempt uint32, state lifecycle.State) (cri.ContainerSpec, error) {
	sandbox, _ := state.Sandbox()
	pod := w.withStatus(w.pod, state)
	services, err := w.node.Cluster.Services(ctx, pod)
	if err != nil {
		return cri.ContainerSpec{}, fmt.Errorf("read the Services: %w", err)
	}
	variables, err := environment.Build(ctx, w.node.Cluster, pod, c, w.node.Allocatable, services...)
	if err != nil {
		return cri.ContainerSpec{}, err
	}
	mounts, blockDevices, err := w.node.Volumes.Mounts(pod, c, variables.Map())
	if err != nil {
		return cri.ContainerSpec{}, err
	}
	if err := w.node.Volumes.MakeMountPoints(pod, mounts); err != nil {
		return cri.ContainerSpec{}, err
	}
	files, err := w.containerFiles(pod, c, attempt)
	if err != nil {
		return cri.ContainerSpec{}, err
	}
	files = slices.DeleteFunc(files, func(file *runtimeapi.Mount) bool {
		return slices.ContainsFunc(mounts, func(m *runtimeapi.Mount) bool { return filepath.Clean(m.ContainerPath) == file.ContainerPath })
	})
	edits, err := w.node.Devices.Prepare(ctx, pod, c)
	if err == nil {
		edits.CDIDevices = append(edits.CDIDevices, w.node.Claims.CDIDevices(w.uid, c)...)
		err = w.node.CDI.Resolve(&edits)
	}
	if err != nil {
		return cri.ContainerSpec{}, because("WaitingForDevices", fmt.Errorf("container %s: %w", c.Name, err))
	}
	sandboxSpec, err := w.sandboxSpec(sandbox.Attempt)
	sandboxSpec.LogDir = w.Logs().Holding(c.Name)
	return cri.ContainerSpec{
		Sandbox: sandboxSpec, SandboxID: sandbox.ID, Container: c, Attempt: attempt,
		Command: variables.Expand(c.Command), Args: variables.Expand(c.Args),
		Env:    slices.Concat(edits.Envs, variables.CRI()),
		Mounts: slices.Concat(edits.Mounts, mounts, files), MountOptions: edits.MountOptions, VolumePaths: volumePaths(pod, c, mounts),
		Devices: slices.Concat(edits.Devices, blockDevices), CDIDevices: edits.CDIDevices,
		Resources:   w.node.Cgroups.Container(pod, c),
		Annotations: edits.Annotations, SeccompDir: filepath.Join(w.node.Dir, "seccomp"),
		NodeDir: filepath.Join(w.node.Volumes.PodDir(w.uid), "device-nodes", c.Name),
	}, err
}

// volumePaths returns the sources of the container's volume mounts, which are in the order of its spec, but for hostPaths.
func volumePaths(pod *corev1.Pod, c *corev1.Container, mounts []*runtimeapi.Mount) (paths []string) {
	for i, mount := range c.VolumeMounts {
		if !slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name && v.HostPath != nil }) {
			paths = append(paths, mounts[i].HostPath)
		}
	}
	return paths
}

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
	if !w.node.Cgroups.Enabled() {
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
