package lifecycle

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// Refusal says why Kubernetes has a Linux node turn the pod away, whatever space it
// has. Each of unsafeSysctls is a name to allow, or the start of one followed by *.
func Refusal(pod *corev1.Pod, unsafeSysctls []string) (cause Cause, refused bool) {
	if os := pod.Spec.OS; os != nil && os.Name != corev1.Linux {
		return Cause{"PodOSNotSupported", fmt.Sprintf("spec.os.name is %s, and the node runs linux", os.Name)}, true
	}
	for i, sysctl := range ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{}).Sysctls {
		name := DottedSysctl(sysctl.Name)
		allows := func(pattern string) bool {
			prefix, open := strings.CutSuffix(DottedSysctl(pattern), "*")
			return name == prefix || open && strings.HasPrefix(name, prefix)
		}
		if !safeSysctl(name) && !slices.ContainsFunc(unsafeSysctls, allows) {
			return Cause{"SysctlForbidden", fmt.Sprintf(
				"spec.securityContext.sysctls[%d]: %s can harm other pods, and the node's --allowed-unsafe-sysctls does not list it", i, name)}, true
		}
	}
	return Cause{}, false
}

// DottedSysctl returns a sysctl's name with dots between its parts. If a slash comes
// first, slashes part it, and its dots belong to a part, such as an interface's name.
func DottedSysctl(name string) string {
	if i := strings.IndexAny(name, "./"); i >= 0 && name[i] == '/' {
		return strings.NewReplacer("/", ".", ".", "/").Replace(name)
	}
	return name
}

// safeSysctl reports whether Kubernetes holds that a setting affects no other pod.
func safeSysctl(name string) bool {
	const ipv4 = `ip_local_port_range ip_local_reserved_ports ip_unprivileged_port_start ping_group_range tcp_fin_timeout tcp_keepalive_intvl
		tcp_keepalive_probes tcp_keepalive_time tcp_notsent_lowat tcp_rmem tcp_slow_start_after_idle tcp_syncookies tcp_wmem`
	setting, isIPv4 := strings.CutPrefix(name, "net.ipv4.")
	return name == "kernel.shm_rmid_forced" || isIPv4 && slices.Contains(strings.Fields(ipv4), setting)
}
