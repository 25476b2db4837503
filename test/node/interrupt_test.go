package node_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestAStopThatBerthDidNotOutliveIsNoSuccess(t *testing.T) {
	b, dir := berthnode.New(t).Start(), t.TempDir()
	obeying := func(name string) string {
		script := "trap 'touch /v/told-" + name + "; until test -e /v/go; do sleep 0.1; done; exit 0' TERM; touch /v/up-" + name + "; sleep 1d & wait"
		return container(name, script, "volumeMounts: [{name: v, mountPath: /v}]")
	}
	const patient = "terminationGracePeriodSeconds: 300"
	volume := "volumes: [{name: v, hostPath: {path: " + dir + "}}]"
	exist := func(prefix string) {
		for _, name := range []string{"never", "again", "init"} {
			testbed.Eventually(t, func() error { _, err := os.Stat(filepath.Join(dir, prefix+name)); return err })
		}
	}
	b.MustWith(pod("never", once, patient, volume, "containers: ["+obeying("never")+"]")+
		pod("again", "restartPolicy: OnFailure", patient, volume, "containers: ["+obeying("again")+"]")+
		pod("init", once, patient, volume, "initContainers: ["+obeying("init")+"]", only("true")), "apply", "-f", "-")
	exist("up-")
	check(t, syscall.Kill(b.PID(), syscall.SIGTERM))
	exist("told-")
	b.Kill()
	write(t, filepath.Join(dir, "go"), "")

	b.Start()
	for _, name := range []string{"never", "init"} {
		ended := b.AwaitPod(name, podspec.Ended).Status
		equal(t, "the end of "+name, string(ended.Phase)+" "+ended.Reason, "Failed Terminated")
	}
	again := b.AwaitPod("again", func(pod *corev1.Pod) bool { return podspec.Ended(pod) || status(pod).RestartCount > 0 })
	equal(t, "the phase under OnFailure", again.Status.Phase, corev1.PodRunning)
}

func TestAContainerThatObeysItsFailedProbeIsNoSuccess(t *testing.T) {
	b := berthnode.New(t).Start()
	probe := "livenessProbe: {exec: {command: [test, '!', -e, /tmp/up]}, periodSeconds: 1, failureThreshold: 1}"
	b.MustWith(pod("p", once, only("trap 'exit 0' TERM; touch /tmp/up; sleep 1d & wait", probe)), "apply", "-f", "-")
	equal(t, "the phase", b.AwaitPod("p", podspec.Ended).Status.Phase, corev1.PodFailed)
	contains(t, b.Must("pods"), "Interrupted")
}
