package cri

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

func namespaces(pod *corev1.Pod) *runtimeapi.NamespaceOption {
	options := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
	switch {
	case pod.Spec.HostPID:
		options.Pid = runtimeapi.NamespaceMode_NODE
	case ptr.Deref(pod.Spec.ShareProcessNamespace, false):
		options.Pid = runtimeapi.NamespaceMode_POD
	}
	if pod.Spec.HostNetwork {
		options.Network = runtimeapi.NamespaceMode_NODE
	}
	if pod.Spec.HostIPC {
		options.Ipc = runtimeapi.NamespaceMode_NODE
	}
	return options
}

func (r *Runtime) sandboxSecurity(pod *corev1.Pod) *runtimeapi.LinuxSandboxSecurityContext {
	shared := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	security := &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: namespaces(pod), SelinuxOptions: r.seLinux(shared.SELinuxOptions)}
	// A seccomp filter adds a sixth to a pod's start. The sandbox's one process takes
	// no input, so it needs a filter only where a container can see it, and so trace it.
	if security.NamespaceOptions.Pid != runtimeapi.NamespaceMode_CONTAINER {
		security.Seccomp = &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}
	}
	for c := range lifecycle.Containers(pod) {
		if c.SecurityContext != nil && ptr.Deref(c.SecurityContext.Privileged, false) {
			security.Privileged = true
		}
	}
	return security
}

// containerSecurity merges the pod's security context into the container's.
func (r *Runtime) containerSecurity(pod *corev1.Pod, c *corev1.Container, image Image, seccompDir string) (*runtimeapi.LinuxContainerSecurityContext, error) {
	shared := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	own := ptr.Deref(c.SecurityContext, corev1.SecurityContext{})
	security := &runtimeapi.LinuxContainerSecurityContext{
		NamespaceOptions:   namespaces(pod),
		Privileged:         ptr.Deref(own.Privileged, false),
		ReadonlyRootfs:     ptr.Deref(own.ReadOnlyRootFilesystem, false),
		NoNewPrivs:         !ptr.Deref(own.AllowPrivilegeEscalation, true),
		Capabilities:       capabilities(own.Capabilities),
		SupplementalGroups: slices.Clone(shared.SupplementalGroups),
		Seccomp:            seccomp(cmp.Or(own.SeccompProfile, shared.SeccompProfile), seccompDir),
		Apparmor:           appArmor(appArmorOf(pod, c)),
		SelinuxOptions:     r.seLinux(cmp.Or(own.SELinuxOptions, shared.SELinuxOptions)),
		MaskedPaths: []string{
			"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats", "/proc/sched_debug",
			"/proc/scsi", "/proc/timer_list", "/proc/timer_stats", "/sys/devices/virtual/powercap", "/sys/firmware",
		},
		ReadonlyPaths: []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"},
	}
	if shared.FSGroup != nil {
		security.SupplementalGroups = append(security.SupplementalGroups, *shared.FSGroup)
	}
	if group := cmp.Or(own.RunAsGroup, shared.RunAsGroup); group != nil {
		security.RunAsGroup = &runtimeapi.Int64Value{Value: *group}
	}
	switch user := cmp.Or(own.RunAsUser, shared.RunAsUser, image.uid); {
	case user != nil:
		security.RunAsUser = &runtimeapi.Int64Value{Value: *user}
	case image.username != "":
		security.RunAsUsername = image.username
	default:
		security.RunAsUser = &runtimeapi.Int64Value{}
	}
	if ptr.Deref(cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot), false) {
		if security.RunAsUser == nil {
			return nil, fmt.Errorf("runAsNonRoot is set, and the image's user %q is not a number, so it may be root: set runAsUser", image.username)
		}
		if security.RunAsUser.Value == 0 {
			return nil, errors.New("runAsNonRoot is set, and the container would run as root: set runAsUser")
		}
	}
	return security, nil
}

func capabilities(asked *corev1.Capabilities) *runtimeapi.Capability {
	result := new(runtimeapi.Capability)
	if asked == nil {
		return result
	}
	// The runtime adds the prefix, and would ignore a name that has it twice.
	for _, c := range asked.Add {
		result.AddCapabilities = append(result.AddCapabilities, podspec.PlainCapability(c))
	}
	for _, c := range asked.Drop {
		result.DropCapabilities = append(result.DropCapabilities, podspec.PlainCapability(c))
	}
	return result
}

func (r *Runtime) seLinux(options *corev1.SELinuxOptions) *runtimeapi.SELinuxOption {
	if options == nil || !r.SELinux {
		return nil
	}
	return &runtimeapi.SELinuxOption{User: options.User, Role: options.Role, Type: options.Type, Level: options.Level}
}

func seccomp(profile *corev1.SeccompProfile, dir string) *runtimeapi.SecurityProfile {
	switch {
	case profile == nil || profile.Type == corev1.SeccompProfileTypeUnconfined:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Unconfined}
	case profile.Type == corev1.SeccompProfileTypeLocalhost:
		path := filepath.Join(dir, filepath.Join("/", ptr.Deref(profile.LocalhostProfile, "")))
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: path}
	default:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}
	}
}

// NeedsAppArmor reports whether one of the pod's containers asks to be confined.
func NeedsAppArmor(pod *corev1.Pod) bool {
	for c := range lifecycle.Containers(pod) {
		if profile := appArmorOf(pod, c); profile != nil && profile.Type != corev1.AppArmorProfileTypeUnconfined {
			return true
		}
	}
	return false
}

// appArmorOf is nil for a container that names no profile. A runtime gives that its default, if the machine has AppArmor.
func appArmorOf(pod *corev1.Pod, c *corev1.Container) *corev1.AppArmorProfile {
	own, shared := ptr.Deref(c.SecurityContext, corev1.SecurityContext{}), ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{})
	return cmp.Or(own.AppArmorProfile, annotatedAppArmor(pod, c), shared.AppArmorProfile)
}

func appArmor(profile *corev1.AppArmorProfile) *runtimeapi.SecurityProfile {
	switch {
	case profile == nil:
		return nil
	case profile.Type == corev1.AppArmorProfileTypeUnconfined:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Unconfined}
	case profile.Type == corev1.AppArmorProfileTypeLocalhost:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: ptr.Deref(profile.LocalhostProfile, "")}
	default:
		return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}
	}
}

// annotatedAppArmor reads the annotation that came before the appArmorProfile field. A value that is not understood still confines.
func annotatedAppArmor(pod *corev1.Pod, c *corev1.Container) *corev1.AppArmorProfile {
	value := pod.Annotations[corev1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix+c.Name]
	if value == "" {
		return nil
	}
	return cmp.Or(podspec.AnnotatedAppArmor(value), &corev1.AppArmorProfile{Type: corev1.AppArmorProfileTypeRuntimeDefault})
}
