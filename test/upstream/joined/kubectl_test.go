package joined_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/test/upstream/controlplane"
)

func kubectlReachesAPod(s *scene) {
	s.pod("web", s.a, `containers: [{name: c, IMAGE, stdin: true, command: [sh, -c,
    'trap exit TERM; echo first; echo second; echo served > /tmp/index.html; httpd -p 80 -h /tmp; while read l; do echo "heard $l"; done']}]`)
	pod := s.awaitReady("web")
	if subnet := strings.TrimSuffix(s.a.AwaitReady(s).Spec.PodCIDR, "0/24"); !strings.HasPrefix(pod.Status.PodIP, subnet) || pod.Status.HostIP != s.a.IP {
		s.Errorf("the pod has %s on %s, want one of %s0/24 on %s", pod.Status.PodIP, pod.Status.HostIP, subnet, s.a.IP)
	}
	s.awaitOutput([]string{"logs", "web"}, "first\nsecond")
	if got := s.kubectl("logs", "web", "--tail=1", "--since-time=2001-01-01T00:00:00Z"); got != "second" {
		s.Errorf("the log's last line is %q", got)
	}
	if _, err := s.Kubectl("", "-n", s.name, "exec", "web", "--", "sh", "-c", "exit 7"); err == nil || !strings.Contains(err.Error(), "exit status 7") {
		s.Errorf("exec of a failing command gave %v", err)
	}
	input := strings.Repeat("0123456789abcde\n", 1<<19)
	if _, err := s.Kubectl(input, "-n", s.name, "exec", "-i", "web", "--", "sh", "-c", "exec cat >/tmp/input"); err != nil {
		s.Error(err)
	}
	if got := s.kubectl("exec", "web", "--", "cat", "/tmp/input"); got+"\n" != input {
		s.Errorf("%d of %d bytes came back", len(got)+1, len(input))
	}
	if _, err := s.Kubectl(input, "-n", s.name, "exec", "-i", "web", "--", "sh", "-c", "sleep 1; exit 3"); err == nil || !strings.Contains(err.Error(), "exit status 3") {
		s.Errorf("exec of a command that left its input unread gave %v", err)
	}
	s.wantCopies("web")
	s.wantForwarded("web", "served")

	attach := s.Command("-n", s.name, "attach", "--stdin", "web")
	typed := must(attach.StdinPipe())
	defer controlplane.Run(s, attach).Kill()
	must(io.WriteString(typed, "hello\n"))
	s.awaitOutput([]string{"logs", "web"}, "heard hello")

	s.kubectl("debug", "web", "--image="+pod.Spec.Containers[0].Image, "--container=debug", "--target=c", "--profile=baseline", "--", "ps")
	s.await("web", func(pod *corev1.Pod) bool {
		all := pod.Status.EphemeralContainerStatuses
		return len(all) == 1 && all[0].State.Terminated != nil
	})
	s.want(s.kubectl("logs", "web", "--container=debug"), "httpd")
	s.awaitOutput([]string{"describe", "pod", "web"}, "started container c", "started container debug")
}

func (s *scene) wantCopies(pod string) {
	s.Helper()
	there, back, text := filepath.Join(s.TempDir(), "there"), filepath.Join(s.TempDir(), "back"), strings.Repeat("a line to copy\n", 1<<16)
	s.write(there, text)
	s.kubectl("cp", there, pod+":/tmp/copy")
	s.kubectl("cp", pod+":/tmp/copy", back)
	if got := string(must(os.ReadFile(back))); got != text {
		s.Errorf("%d bytes went to the pod, and %d came back", len(text), len(got))
	}
}

func (s *scene) wantForwarded(pod, page string) {
	s.Helper()
	port := controlplane.FreePorts(s, 1)[0]
	defer controlplane.Run(s, s.Command("-n", s.name, "port-forward", "--address=127.0.0.1", pod, port+":80")).Kill()
	s.eventually(func() error {
		reply, err := http.Get("http://127.0.0.1:" + port)
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		if body, err := io.ReadAll(reply.Body); err != nil || strings.TrimSpace(string(body)) != page {
			return fmt.Errorf("the forwarded port gives %q, %w", body, err)
		}
		return nil
	})
}
