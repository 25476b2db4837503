//go:build vm

package resources_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
)

// ownProfile lets processes signal only their own kind, as a strict profile would.
const ownProfile = `profile berth-test flags=(attach_disconnected) {
  file,
  capability,
  network,
  signal (receive) peer=unconfined,
  signal peer=berth-test,
  deny /tmp/forbidden w,
}
`

// confinement is a script that prints its profile, and what that allows.
const confinement = `cat /proc/self/attr/current
sleep 999 >/dev/null 2>&1 & if kill $!; then echo signals; fi
if touch /tmp/forbidden 2>/dev/null; then echo writes; fi
if mount -t tmpfs x /mnt 2>/dev/null; then umount /mnt; echo mounts; fi`

func TestGuestConfinesContainersWithAppArmor(t *testing.T) {
	profile := filepath.Join(t.TempDir(), "profile")
	check(t, os.WriteFile(profile, []byte(ownProfile), 0o600))
	testbed.Command(t, "apparmor_parser", "--replace", "--skip-cache", profile)
	t.Cleanup(func() { testbed.Command(t, "apparmor_parser", "--remove", profile) })
	b := newBerth(t).Start()

	const (
		admin        = "capabilities: {add: [SYS_ADMIN]}"
		noEscalation = "allowPrivilegeEscalation: false"
		own          = "appArmorProfile: {type: Localhost, localhostProfile: berth-test}"
		byDefault    = "cri-containerd.apparmor.d (enforce) signals writes"
		byOwn        = "berth-test (enforce) signals"
		unconfined   = "unconfined signals writes mounts"
	)
	cases := map[string]struct{ security, annotation, want string }{
		"default":        {admin, "", byDefault},
		"no-escalation":  {noEscalation, "", byDefault},
		"named-default":  {noEscalation + ", runAsUser: 1000, appArmorProfile: {type: RuntimeDefault}", "", byDefault},
		"own":            {noEscalation + ", " + own, "", byOwn},
		"unconfined":     {admin + ", appArmorProfile: {type: Unconfined}", "", unconfined},
		"privileged":     {"privileged: true", "", unconfined},
		"old-own":        {admin, "localhost/berth-test", byOwn},
		"old-unconfined": {admin, "unconfined", unconfined},
	}
	var containers, annotations []string
	for name, c := range cases {
		containers = append(containers, container(name, confinement+"; echo done; "+idle, "", "securityContext: {"+c.security+"}"))
		if c.annotation != "" {
			annotations = append(annotations, corev1.DeprecatedAppArmorBetaContainerAnnotationKeyPrefix+name+": "+c.annotation)
		}
	}
	b.Apply(fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: p, annotations: {%s}}, spec: {containers: [%s]}}",
		strings.Join(annotations, ", "), strings.Join(containers, ", ")))
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	for name, c := range cases {
		var log string
		testbed.Eventually(t, func() error {
			if log = words(b.Must("logs", "p", "-c", name)); !strings.HasSuffix(log, "done") {
				return fmt.Errorf("container %s has logged %q", name, log)
			}
			return nil
		})
		equal(t, name, log, c.want+" done")
	}
	for _, name := range []string{"no-escalation", "own"} {
		equal(t, "exec in "+name, words(b.Must("exec", "p", "-c", name, "--", "sh", "-c", confinement)), cases[name].want)
	}

	submit(b, pod("missing", only("", "securityContext: {appArmorProfile: {type: Localhost, localhostProfile: absent}}")))
	b.AwaitPod("missing", func(pod *corev1.Pod) bool {
		all := pod.Status.ContainerStatuses
		return len(all) == 1 && all[0].State.Waiting != nil && strings.Contains(all[0].State.Waiting.Message, "apparmor profile not found absent")
	})

	// With no seccomp profile, AppArmor's refusal of mount(2) would keep libfuse from trying fusermount.
	b.Apply(pod("fuse", only("limits: {berth.io/fuse: 1}")))
	contains(t, b.Shell("fuse", "bindfs /tmp /mnt; cat /proc/self/attr/current; grep ' /mnt ' /proc/mounts; fusermount -u /mnt"), "(enforce)", "/mnt fuse ")

	b.Must("apply", "-f", filepath.Join(testbed.Checkout(), "examples", "quickstart.yaml"))
	b.AwaitPod("quickstart", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodSucceeded })
	contains(t, b.Must("logs", "quickstart"), "/mnt fuse ", "run 1 at")
}
