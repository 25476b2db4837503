package lifecycle_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/lifecycle"
)

func TestAnotherSystemsPodIsRefused(t *testing.T) {
	for name, want := range map[corev1.OSName]string{corev1.Linux: "", corev1.Windows: "PodOSNotSupported"} {
		cause, refused := lifecycle.Refusal(&corev1.Pod{Spec: corev1.PodSpec{OS: &corev1.PodOS{Name: name}}}, nil)
		if cause.Reason != want || refused != (want != "") {
			t.Errorf("%s: got %v, %t", name, cause, refused)
		}
	}
}

func TestAnUnsafeSysctlNeedsTheNodesLeave(t *testing.T) {
	allowed := []string{"kernel.msg*", "net/core/somaxconn"}
	for name, want := range map[string]string{
		"kernel.shm_rmid_forced": "", "kernel/shm_rmid_forced": "", "net.ipv4.tcp_syncookies": "",
		"kernel.msgmax": "", "net.core.somaxconn": "",
		"kernel.shmmax": "SysctlForbidden", "net.core.somaxconn2": "SysctlForbidden", "net.ipv6.tcp_syncookies": "SysctlForbidden",
	} {
		pod := &corev1.Pod{Spec: corev1.PodSpec{SecurityContext: &corev1.PodSecurityContext{Sysctls: []corev1.Sysctl{{Name: name}}}}}
		if cause, refused := lifecycle.Refusal(pod, allowed); cause.Reason != want || refused != (want != "") {
			t.Errorf("%s: got %v, %t", name, cause, refused)
		}
	}
}
