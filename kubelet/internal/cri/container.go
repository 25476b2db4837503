package cri

import (
	"context"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/host/apparmor"
)

// ContainerSpec is what one run of a container is made from.
type ContainerSpec struct {
	Sandbox   SandboxSpec
	SandboxID string
	// TargetID, if set, is the run whose PID namespace this one joins.
	TargetID      string
	Container     *corev1.Container
	Attempt       uint32
	Round         uint32
	Image         Image
	Command, Args []string
	Env           []*runtimeapi.KeyValue
	Mounts        []*runtimeapi.Mount
	// MountOptions has the Protective options that CDI gives mounts, by their path in the container.
	MountOptions map[string][]string
	// VolumePaths are the sources of the Mounts whose content is a tenant's: all volumes but hostPaths.
	VolumePaths []string
	Devices     []*runtimeapi.Device
	CDIDevices  []*runtimeapi.CDIDevice
	Annotations map[string]string
	// Resources is nil unless the pod has a cgroup.
	Resources *runtimeapi.LinuxContainerResources
	// NodeDir is the container's own, for device nodes that are mounted in it.
	NodeDir string
	// SeccompDir holds the profiles that a pod may name.
	SeccompDir string
}

// LogFile is where a run's log lies, below its pod's log directory.
func LogFile(container string, attempt uint32) string {
	return filepath.Join(container, fmt.Sprintf("%d.log", attempt))
}

// ConfigError means that the container's spec cannot be honoured with its image.
type ConfigError struct{ error }

// CreateContainer prepares a run, and returns its id. After an error a run may exist, which must not be started.
func (r *Runtime) CreateContainer(ctx context.Context, spec ContainerSpec) (string, error) {
	pod, c := spec.Sandbox.Pod, spec.Container
	security, err := r.containerSecurity(pod, c, spec.Image, spec.SeccompDir)
	if err != nil {
		return "", ConfigError{err}
	}
	if apparmor.Usable() == nil && needsMountFilter(c, security) {
		if security.Seccomp, err = mountFilter(spec.SeccompDir); err != nil {
			return "", err
		}
	}
	if spec.Sandbox.Cgroup == "" {
		// Nothing else then keeps the container from making a node for any of the machine's disks.
		security.Capabilities.DropCapabilities = append(security.Capabilities.DropCapabilities, "MKNOD")
	}
	name, err := r.Name(ctx)
	if err != nil {
		return "", err
	}
	protection, err := protectionFor(spec, security.Privileged)
	if err == nil && !IsContainerd(name) {
		err = protection.refusal(spec)
	}
	if err != nil {
		return "", ConfigError{err}
	}
	if spec.TargetID != "" {
		security.NamespaceOptions.Pid, security.NamespaceOptions.TargetId = runtimeapi.NamespaceMode_TARGET, spec.TargetID
	}
	config := &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: c.Name, Attempt: spec.Attempt},
		Image:    &runtimeapi.ImageSpec{Image: spec.Image.ID, UserSpecifiedImage: c.Image},
		Command:  spec.Command, Args: spec.Args, WorkingDir: c.WorkingDir, Envs: spec.Env,
		Mounts: spec.Mounts, Devices: spec.Devices, CDIDevices: spec.CDIDevices,
		Labels: r.labels(pod), Annotations: map[string]string{},
		LogPath: LogFile(c.Name, spec.Attempt),
		Stdin:   c.Stdin, StdinOnce: c.StdinOnce, Tty: c.TTY,
		Linux: &runtimeapi.LinuxContainerConfig{Resources: spec.Resources, SecurityContext: security},
	}
	config.Labels[labelContainerName] = c.Name
	maps.Copy(config.Annotations, spec.Annotations)
	config.Annotations[annotationImage], config.Annotations[annotationRound] = c.Image, fmt.Sprint(spec.Round)
	reply, err := change(ctx, r.runtime.CreateContainer, &runtimeapi.CreateContainerRequest{
		PodSandboxId: spec.SandboxID, SandboxConfig: r.sandboxConfig(spec.Sandbox), Config: config,
	})
	if err == nil && IsContainerd(name) {
		err = r.protect(ctx, reply.ContainerId, protection)
	}
	return reply.GetContainerId(), err
}

// StartContainer starts a run. One that fails to start has exited.
func (r *Runtime) StartContainer(ctx context.Context, id string) error {
	_, err := change(ctx, r.runtime.StartContainer, &runtimeapi.StartContainerRequest{ContainerId: id})
	return err
}

// StopContainer sends the stop signal, and kills the run if it outlasts grace.
// Cancelling ctx abandons the wait, and the kill with it.
func (r *Runtime) StopContainer(ctx context.Context, id string, grace time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, grace+callTimeout)
	defer cancel()
	_, err := r.runtime.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: wholeSeconds(grace)})
	return ignoreGone(plain(err))
}

// RemoveContainer removes a run that is not running.
func (r *Runtime) RemoveContainer(ctx context.Context, id string) error {
	_, err := change(ctx, r.runtime.RemoveContainer, &runtimeapi.RemoveContainerRequest{ContainerId: id})
	return ignoreGone(err)
}

// ReopenLog makes a run write to a new file at its log path.
func (r *Runtime) ReopenLog(ctx context.Context, id string) error {
	_, err := change(ctx, r.runtime.ReopenContainerLog, &runtimeapi.ReopenContainerLogRequest{ContainerId: id})
	return err
}

func wholeSeconds(d time.Duration) int64 { return int64(math.Ceil(d.Seconds())) }
