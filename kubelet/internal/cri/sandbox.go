package cri

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// SandboxSpec is what a sandbox is made from.
type SandboxSpec struct {
	Pod      *corev1.Pod
	Attempt  uint32
	Hostname string
	DNS      *runtimeapi.DNSConfig
	LogDir   string
	// Cgroup is the pod's, if it has one.
	Cgroup string
	// Handler names the runtime's way of running the pod, unless that is its default.
	Handler string
}

// RunSandbox makes the pod's namespaces and connects its network.
func (r *Runtime) RunSandbox(ctx context.Context, spec SandboxSpec) error {
	reply, err := change(ctx, r.runtime.RunPodSandbox, &runtimeapi.RunPodSandboxRequest{Config: r.sandboxConfig(spec), RuntimeHandler: spec.Handler})
	if err != nil && spec.Handler != "" {
		if strings.Contains(err.Error(), "no runtime for") { // containerd gives it no code.
			err = fmt.Errorf("%w; start the node with --runtime-handler %s=PATH, or add the handler to the runtime at --cri-socket", err, spec.Handler)
		}
		return fmt.Errorf("with the runtime handler %s: %w", spec.Handler, err)
	}
	if err != nil || spec.Cgroup != "" {
		return err
	}
	ctx, id := context.WithoutCancel(ctx), reply.PodSandboxId
	name, err := r.Name(ctx)
	if err == nil && IsContainerd(name) { // Others cannot run without cgroups.
		err = r.checkDevicesClosed(ctx, id)
	}
	if err != nil {
		return errors.Join(err, r.StopSandbox(ctx, id), r.RemoveSandbox(ctx, id))
	}
	return nil
}

// StopSandbox kills what still runs in a sandbox, and disconnects its network.
func (r *Runtime) StopSandbox(ctx context.Context, id string) error {
	_, err := change(ctx, r.runtime.StopPodSandbox, &runtimeapi.StopPodSandboxRequest{PodSandboxId: id})
	return ignoreGone(err)
}

// RemoveSandbox removes a stopped sandbox with its containers.
func (r *Runtime) RemoveSandbox(ctx context.Context, id string) error {
	_, err := change(ctx, r.runtime.RemovePodSandbox, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id})
	return ignoreGone(err)
}

func (r *Runtime) labels(pod *corev1.Pod) map[string]string {
	return map[string]string{labelKubelet: r.owner, labelPodName: pod.Name, labelPodNamespace: pod.Namespace, labelPodUID: string(pod.UID)}
}

func (r *Runtime) sandboxConfig(spec SandboxSpec) *runtimeapi.PodSandboxConfig {
	pod := spec.Pod
	config := &runtimeapi.PodSandboxConfig{
		Metadata:     &runtimeapi.PodSandboxMetadata{Name: pod.Name, Namespace: pod.Namespace, Uid: string(pod.UID), Attempt: spec.Attempt},
		LogDirectory: spec.LogDir,
		DnsConfig:    spec.DNS,
		Labels:       map[string]string{},
		Annotations:  pod.Annotations,
		Linux:        &runtimeapi.LinuxPodSandboxConfig{CgroupParent: spec.Cgroup, SecurityContext: r.sandboxSecurity(pod), Sysctls: sysctls(pod)},
	}
	maps.Copy(config.Labels, pod.Labels)
	maps.Copy(config.Labels, r.labels(pod))
	if pod.Spec.HostNetwork {
		return config
	}
	config.Hostname = spec.Hostname
	for _, port := range podspec.HostPorts(pod) {
		config.PortMappings = append(config.PortMappings, &runtimeapi.PortMapping{
			Protocol: runtimeapi.Protocol(runtimeapi.Protocol_value[string(port.Protocol)]),
			HostIp:   port.HostIP, HostPort: port.HostPort, ContainerPort: port.ContainerPort,
		})
	}
	return config
}

func sysctls(pod *corev1.Pod) map[string]string {
	values := map[string]string{}
	for _, s := range ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{}).Sysctls {
		values[lifecycle.DottedSysctl(s.Name)] = s.Value
	}
	return values
}
