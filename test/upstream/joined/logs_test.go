package joined_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// The nodes share the test bed's /var/log, as several roots on one machine would.
func aShipperReadsLogsFromVarLogAlone(s *scene) {
	s.pod("shipper", s.a, `volumes: [{name: l, hostPath: {path: /var/log}}],
  containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], volumeMounts: [{name: l, mountPath: /var/log, readOnly: true}]}]`)
	s.awaitReady("shipper")
	ships := func(pod *corev1.Pod, words ...string) {
		s.Helper()
		_, id, _ := strings.Cut(containerOf(pod), "://")
		for _, path := range []string{
			fmt.Sprintf("/var/log/containers/%s_%s_c-%s.log", pod.Name, s.name, id),
			fmt.Sprintf("/var/log/pods/%s_%s_%s/c/%d.log", s.name, pod.Name, pod.UID, pod.Status.ContainerStatuses[0].RestartCount),
		} {
			s.awaitOutput([]string{"exec", "shipper", "--", "cat", path}, words...)
		}
	}

	s.pod("chatty", s.b, `containers: [{name: c, IMAGE, command: [sh, -c, 'echo hello; IDLE']}]`)
	chatty := s.awaitReady("chatty")
	ships(chatty, "stdout F hello")
	s.shell("chatty", "yes $(seq 200 | tr -d '\\n') | head -c 11000000 >/proc/1/fd/1")
	s.eventually(func() error {
		_, err := os.Stat(fmt.Sprintf("/var/log/pods/%s_chatty_%s/c/0.log.1", s.name, chatty.UID))
		return err
	})
	s.shell("chatty", "printf '\\nrotated\\n' >/proc/1/fd/1")
	ships(chatty, "stdout F rotated")

	// Logs that could not be published are in the kubelet's directory, as under release 0.1.0. They move when their container next starts.
	s.check(os.Rename("/var/log/pods", "/var/log/aside"))
	s.write("/var/log/pods", "")
	s.pod("private", s.a, `containers: [{name: c, IMAGE, command: [sh, -c, 'echo up; IDLE']}]`)
	first := s.awaitReady("private")
	s.awaitOutput([]string{"describe", "pod", "private"}, "FailedLogPublish")
	s.awaitOutput([]string{"logs", "private"}, "up")
	s.check(os.Remove("/var/log/pods"))
	s.check(os.Rename("/var/log/aside", "/var/log/pods"))
	_, _ = s.Kubectl("", "-n", s.name, "exec", "private", "--", "kill", "1") // The command may end with its container.
	ships(s.await("private", func(pod *corev1.Pod) bool {
		return containerOf(pod) != containerOf(first) && pod.Status.ContainerStatuses[0].Ready
	}), "stdout F up")
	ships(first, "stdout F up")
	s.want(s.kubectl("logs", "private", "--previous"), "up")

	s.kubectl("delete", "pod", "private", "--timeout=2m")
	ships(chatty, "stdout F rotated")
	s.kubectl("delete", "pod", "chatty", "shipper", "--timeout=2m")
	s.eventually(func() error {
		if left := must(filepath.Glob("/var/log/*/*" + s.name + "_*")); len(left) > 0 {
			return fmt.Errorf("%q are left", left)
		}
		return nil
	})
}
