package podspec

import (
	"math"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec/check"
)

func (v *validator) podSecurity(path *field.Path) {
	s := ptr.Deref(v.spec.SecurityContext, corev1.PodSecurityContext{})
	v.id(s.RunAsUser, path.Child("runAsUser"))
	v.id(s.RunAsGroup, path.Child("runAsGroup"))
	v.id(s.FSGroup, path.Child("fsGroup"))
	for i := range s.SupplementalGroups {
		v.id(&s.SupplementalGroups[i], path.Child("supplementalGroups").Index(i))
	}
	check.OneOf(&v.List, path.Child("fsGroupChangePolicy"), s.FSGroupChangePolicy, corev1.FSGroupChangeAlways, corev1.FSGroupChangeOnRootMismatch)
	check.OneOf(&v.List, path.Child("seLinuxChangePolicy"), s.SELinuxChangePolicy, corev1.SELinuxChangePolicyMountOption, corev1.SELinuxChangePolicyRecursive)
	v.profiles(s.SeccompProfile, s.AppArmorProfile, path)
	names := map[string]bool{}
	for i, sysctl := range s.Sysctls {
		at := path.Child("sysctls").Index(i).Child("name")
		v.Name(at, sysctl.Name, isSysctl)
		v.Unique(at, sysctl.Name, names)
		space := sysctlNamespace(sysctl.Name)
		v.Forbid(at, space == "net" && v.spec.HostNetwork, "with hostNetwork it would change the machine; remove one of them")
		v.Forbid(at, space == "ipc" && v.spec.HostIPC, "with hostIPC it would change the machine; remove one of them")
	}
}

func (v *validator) containerSecurity(s *corev1.SecurityContext, path *field.Path) {
	v.id(s.RunAsUser, path.Child("runAsUser"))
	v.id(s.RunAsGroup, path.Child("runAsGroup"))
	v.profiles(s.SeccompProfile, s.AppArmorProfile, path)
	// Kubernetes objects only to the spelling with the prefix.
	escalates := ptr.Deref(s.Privileged, false) || s.Capabilities != nil && slices.Contains(s.Capabilities.Add, "CAP_SYS_ADMIN")
	v.Forbid(path.Child("allowPrivilegeEscalation"), escalates && !ptr.Deref(s.AllowPrivilegeEscalation, true),
		"cannot be false in a container that is privileged or adds CAP_SYS_ADMIN")
}

func (v *validator) id(id *int64, path *field.Path) {
	check.Between(&v.List, path, id, 0, math.MaxInt32)
}

func (v *validator) profiles(seccomp *corev1.SeccompProfile, appArmor *corev1.AppArmorProfile, path *field.Path) {
	if seccomp != nil {
		v.profile(string(seccomp.Type), seccomp.LocalhostProfile, path.Child("seccompProfile"), isInside)
	}
	if appArmor != nil {
		v.profile(string(appArmor.Type), appArmor.LocalhostProfile, path.Child("appArmorProfile"), isAppArmorName)
	}
}

func (v *validator) profile(kind string, local *string, path *field.Path, is func(string) []string) {
	check.OneOf(&v.List, path.Child("type"), &kind, "RuntimeDefault", "Localhost", "Unconfined")
	if at := path.Child("localhostProfile"); kind == "Localhost" {
		v.Name(at, ptr.Deref(local, ""), is)
	} else {
		v.Forbid(at, local != nil, "needs type Localhost")
	}
}

func isAppArmorName(name string) []string {
	if name != strings.TrimSpace(name) || len(name) > 4095 {
		return []string{"must be at most 4095 characters, with no white space around them"}
	}
	return nil
}

var sysctlName = regexp.MustCompile(`^[a-z0-9]([-_a-z0-9]*[a-z0-9])?([./][a-z0-9]([-_a-z0-9]*[a-z0-9])?)*$`)

func isSysctl(name string) []string {
	if len(name) > 253 || !sysctlName.MatchString(name) {
		return []string{"must be a name such as net.ipv4.tcp_syncookies"}
	}
	return nil
}

// sysctlNamespace is "net", "ipc", or empty for a setting of the whole machine.
func sysctlNamespace(name string) string {
	switch name = strings.ReplaceAll(name, "/", "."); {
	case strings.HasPrefix(name, "net."):
		return "net"
	case name == "kernel.sem", strings.HasPrefix(name, "kernel.shm"), strings.HasPrefix(name, "kernel.msg"), strings.HasPrefix(name, "fs.mqueue."):
		return "ipc"
	}
	return ""
}

func machineSysctls(s *corev1.PodSecurityContext, path *field.Path) (errs field.ErrorList) {
	for i, sysctl := range ptr.Deref(s, corev1.PodSecurityContext{}).Sysctls {
		if isSysctl(sysctl.Name) == nil && sysctlNamespace(sysctl.Name) == "" {
			errs = append(errs, Refuse(path.Child("sysctls").Index(i).Child("name"), "the setting belongs to the whole machine; set it there"))
		}
	}
	return errs
}

const linuxCapabilities = `ALL AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF CHECKPOINT_RESTORE CHOWN DAC_OVERRIDE
	DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN
	NET_BIND_SERVICE NET_BROADCAST NET_RAW PERFMON SETFCAP SETGID SETPCAP SETUID SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_MODULE
	SYS_NICE SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG SYSLOG WAKE_ALARM`

// PlainCapability spells a capability as a runtime takes it: in upper case, without CAP_.
func PlainCapability(c corev1.Capability) string {
	return strings.TrimPrefix(strings.ToUpper(string(c)), "CAP_")
}

// refusedCapabilities finds names that the runtime would pass over, leaving a capability undropped.
func refusedCapabilities(s *corev1.SecurityContext, path *field.Path) (errs field.ErrorList) {
	if s == nil || s.Capabilities == nil {
		return nil
	}
	refuseUnknown := func(list string, capabilities []corev1.Capability) {
		for i, c := range capabilities {
			if !lists(linuxCapabilities, PlainCapability(c)) {
				errs = append(errs, Refuse(path.Child("capabilities", list).Index(i), "Linux has no such capability; check its spelling"))
			}
		}
	}
	refuseUnknown("drop", s.Capabilities.Drop)
	refuseUnknown("add", s.Capabilities.Add)
	return errs
}

// UnsupportedWithoutCgroups names what a node must also refuse if it has no cgroups. Only a PID namespace
// of its own then holds a container's processes together, and only a privileged container keeps MKNOD.
func UnsupportedWithoutCgroups(spec *corev1.PodSpec, path *field.Path) (errs field.ErrorList) {
	const unstoppable = "with no cgroup a container's processes could not all be stopped; remove it, or run the node on cgroup v2 without --no-cgroups"
	if spec.HostPID {
		errs = append(errs, Refuse(path.Child("hostPID"), unstoppable))
	}
	if ptr.Deref(spec.ShareProcessNamespace, false) {
		errs = append(errs, Refuse(path.Child("shareProcessNamespace"), unstoppable))
	}
	judge := func(s *corev1.SecurityContext, path *field.Path) {
		isMknod := func(c corev1.Capability) bool { return PlainCapability(c) == "MKNOD" }
		if s == nil || s.Capabilities == nil || ptr.Deref(s.Privileged, false) || slices.ContainsFunc(s.Capabilities.Drop, isMknod) {
			return
		}
		for i, c := range s.Capabilities.Add {
			if lists("MKNOD ALL", PlainCapability(c)) {
				errs = append(errs, Refuse(path.Child("securityContext", "capabilities", "add").Index(i),
					"with MKNOD and no cgroup the container could open any disk; add only the other capabilities, or set privileged"))
			}
		}
	}
	for c, at := range Containers(spec, path) {
		judge(c.SecurityContext, at)
	}
	for i, c := range spec.EphemeralContainers {
		judge(c.SecurityContext, path.Child("ephemeralContainers").Index(i))
	}
	return errs
}
