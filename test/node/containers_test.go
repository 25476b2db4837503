package node_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestContainers(t *testing.T) {
	node := berthnode.New(t).Start("--node-name", "here")
	shared(t, node, "init containers and sidecars start and stop in order", testOrder)
	shared(t, node, "a crashing container backs off", testBackOff)
	shared(t, node, "OnFailure restarts until a success", testOnFailure)
	shared(t, node, "variables come from every source", testEnvironment)
	shared(t, node, "the security context holds", testSecurity)
	shared(t, node, "probes decide readiness and restarts", testProbes)
	shared(t, node, "hooks run, and a stubborn container is killed", testHooks)
	shared(t, node, "a deadline ends a pod", testDeadline)
	shared(t, node, "logs rotate and lose nothing", testLogs)
	shared(t, node, "exec passes streams and status", testExec)
}

// journal returns a host directory, and the fields that put it at /journal.
func journal(t *testing.T) (file, volume, mount string) {
	dir := t.TempDir()
	check(t, os.Chmod(dir, 0o777))
	return filepath.Join(dir, "log"), `volumes: [{name: j, hostPath: {path: "` + dir + `"}}]`, "volumeMounts: [{name: j, mountPath: /journal}]"
}

func words(file string) string {
	text, _ := os.ReadFile(file)
	return strings.Join(strings.Fields(string(text)), " ")
}

func testOrder(t *testing.T, b *berthnode.Berth) {
	file, volume, mount := journal(t)
	sidecar := func(name string) string {
		script := "trap 'echo " + name + "-down >> /journal/log; exit' TERM; echo " + name + "-up >> /journal/log; touch /tmp/up; sleep 9999 & wait"
		return container(name, script, mount, "restartPolicy: Always", "startupProbe: {exec: {command: [cat, /tmp/up]}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 99}")
	}
	inits := []string{sidecar("a"), container("init", "echo init >> /journal/log", mount), sidecar("b")}
	b.Apply(pod("order", once, volume, "initContainers: ["+strings.Join(inits, ", ")+"]", only("echo app >> /journal/log", mount)))
	b.AwaitPod("order", inPhase(corev1.PodSucceeded))
	equal(t, "the order", words(file), "a-up init b-up app b-down a-down")
}

func testBackOff(t *testing.T, b *berthnode.Berth) {
	b.MustWith(pod("crash", only("echo dying; echo -n why > /dev/termination-log; exit 7")), "apply", "-f", "-")
	s := status(b.AwaitPod("crash", waitingFor("CrashLoopBackOff")))
	equal(t, "the exit code", s.LastTerminationState.Terminated.ExitCode, 7)
	equal(t, "the message", s.LastTerminationState.Terminated.Message, "why")
	equal(t, "the last log", b.Must("logs", "crash", "--previous"), "dying\n")
	b.AwaitPod("crash", func(pod *corev1.Pod) bool { return status(pod).RestartCount > s.RestartCount })
	eventuallyPrints(t, b, []string{"pods", "crash"}, "CrashLoopBackOff", "0/1")
}

func testOnFailure(t *testing.T, b *berthnode.Berth) {
	b.Apply(pod("twice", "restartPolicy: OnFailure", "volumes: [{name: e}]",
		only("test -e /e/tried || { touch /e/tried; exit 1; }", "volumeMounts: [{name: e, mountPath: /e}]")))
	equal(t, "the restarts", status(b.AwaitPod("twice", inPhase(corev1.PodSucceeded))).RestartCount, 1)
}

func testEnvironment(t *testing.T, b *berthnode.Berth) {
	b.Apply(`{apiVersion: v1, kind: ConfigMap, metadata: {name: env}, data: {COLOUR: blue}}
---
{apiVersion: v1, kind: Secret, metadata: {name: env}, stringData: {word: "a; rm -rf $x"}}
` + pod("env", once, "hostname: box, subdomain: lab, hostAliases: [{ip: 192.0.2.7, hostnames: [other]}]",
		only(`echo "$MY_COLOUR|$WORD|$BOTH|$(NAME)|$NODE|$MEMORY"; hostname; hostname -f; grep -c other /etc/hosts`,
			"resources: {limits: {memory: 64Mi}}", "envFrom: [{prefix: MY_, configMapRef: {name: env}}]", `env: [
{name: WORD, valueFrom: {secretKeyRef: {name: env, key: word}}},
{name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}},
{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}},
{name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}},
{name: BOTH, value: "$(MY_COLOUR) $$(NAME)"}]`)))
	b.AwaitPod("env", podspec.Ended)
	contains(t, b.Must("logs", "env"), "blue|a; rm -rf $x|blue $(NAME)|env|here|64\nbox\n", "\n1\n")
}

func testSecurity(t *testing.T, b *berthnode.Berth) {
	b.Apply(pod("plain", only(idle)) + pod("tight", "securityContext: {runAsUser: 1000, runAsGroup: 2000, supplementalGroups: [3000], seccompProfile: {type: RuntimeDefault}}",
		only(idle, "securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}")))
	contains(t, strings.Join(strings.Fields(b.Shell("tight", "id; cat /proc/1/status; touch /tmp/x 2>&1 || true")), " "),
		"uid=1000 gid=2000", "3000", "CapBnd: 0000000000000000", "NoNewPrivs: 1", "Seccomp: 2", "Read-only file system")
	for _, denied := range []string{"mknod /tmp/disk b 7 0", "mount -t tmpfs x /mnt", "test -e /dev/fuse"} {
		if b.Run("", "exec", "plain", "--", "sh", "-c", denied).Status == 0 {
			t.Errorf("a plain container may %s", denied)
		}
	}
}

func testProbes(t *testing.T, b *berthnode.Berth) {
	const often = "periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 1"
	b.MustWith(pod("probed", only("httpd -p 8080 -h /tmp; "+idle, "ports: [{name: web, containerPort: 8080}]",
		"startupProbe: {tcpSocket: {port: web}, periodSeconds: 1, failureThreshold: 99}",
		"readinessProbe: {httpGet: {port: web, path: /ready}, "+often+"}",
		"livenessProbe: {exec: {command: [test, '!', -e, /tmp/dead]}, "+often+"}")), "apply", "-f", "-")
	started := b.AwaitPod("probed", func(pod *corev1.Pod) bool { s := status(pod); return s.Started != nil && *s.Started })
	equal(t, "ready at first", podspec.Ready(started), false)
	b.Shell("probed", "touch /tmp/ready")
	b.AwaitPod("probed", podspec.Ready)
	b.Shell("probed", "rm /tmp/ready")
	b.AwaitPod("probed", func(pod *corev1.Pod) bool { return !podspec.Ready(pod) })
	b.Run("", "exec", "probed", "--", "touch", "/tmp/dead")
	b.AwaitPod("probed", func(pod *corev1.Pod) bool { return status(pod).RestartCount == 1 })
}

func testHooks(t *testing.T, b *berthnode.Berth) {
	file, volume, mount := journal(t)
	hook := func(word string) string { return "{exec: {command: [sh, -c, 'echo " + word + " >> /journal/log']}}" }
	b.Apply(pod("hooked", volume, "terminationGracePeriodSeconds: 9999",
		only("trap 'echo term >> /journal/log' TERM; echo trapped; while :; do sleep 0.1; done", mount,
			"lifecycle: {postStart: "+hook("postStart")+", preStop: "+hook("preStop")+"}")))
	eventuallyPrints(t, b, []string{"logs", "hooked"}, "trapped")
	patient := b.Command("delete", "pod", "hooked")
	check(t, patient.Start())
	testbed.Eventually(t, func() error { return lacking(words(file), "postStart preStop term") })
	contains(t, b.Must("pods", "hooked"), "Terminating")
	b.Must("delete", "pod", "hooked", "--grace-period", "0")
	check(t, patient.Wait())
	fails(t, b.Run("", "pods", "hooked"), 1, "no pod")

	b.Run(pod("unhooked", once, only(idle, "lifecycle: {postStart: {exec: {command: ['false']}}}"), "terminationGracePeriodSeconds: 1"), "apply", "-f", "-")
	b.AwaitPod("unhooked", podspec.Ended)
	contains(t, b.Log(), "FailedPostStartHook")
}

func testDeadline(t *testing.T, b *berthnode.Berth) {
	b.MustWith(pod("late", "activeDeadlineSeconds: 1, terminationGracePeriodSeconds: 1", only(idle)), "apply", "-f", "-")
	equal(t, "the reason", b.AwaitPod("late", inPhase(corev1.PodFailed)).Status.Reason, "DeadlineExceeded")
}

func testLogs(t *testing.T, b *berthnode.Berth) {
	b.Apply(pod("chatty", only("seq -w 1 12000 | sed 's/$/"+strings.Repeat("x", 1000)+"/'; until test -e /tmp/more; do sleep 0.1; done; echo last; "+idle)))
	uid := string(b.AwaitPod("chatty", podspec.Ready).UID)
	testbed.Eventually(t, func() error {
		files, _ := filepath.Glob(filepath.Join(b.Root, "kubelet", "pod-logs", uid, "main", "*"))
		return lacking(strings.Join(files, "\n"), "0.log.1")
	})
	b.Shell("chatty", "touch /tmp/more")
	eventuallyPrints(t, b, []string{"logs", "chatty", "--tail", "2"}, "12000x", "last\n")
	equal(t, "the lines", strings.Count(b.Must("logs", "chatty"), "\n"), 12001)
}

func testExec(t *testing.T, b *berthnode.Berth) {
	b.Apply(pod("entered", only(idle)))
	equal(t, "the result", b.Run("shout", "exec", "-i", "entered", "--", "sh", "-c", "tr a-z A-Z; echo aside >&2; exit 9"),
		berthnode.Result{Stdout: "SHOUT", Stderr: "aside\n", Status: 9})
	fails(t, b.Run("", "exec", "entered", "-c", "other", "--", "true"), 1, `no container "other"`)
	fails(t, b.Run("", "logs", "absent"), 1, `no pod "absent"`)
	contains(t, b.Must("__complete", "logs", ""), "entered")
}
