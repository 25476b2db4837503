package fuse_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/fusepod"
)

// sharingPod has a sidecar, fuse, that runs a script which mounts at /data/mnt, and those other containers.
func sharingPod(name, script string, others ...string) string {
	return fusepod.Pod(name, fusepod.Volume, "terminationGracePeriodSeconds: 1", fusepod.Containers(others...),
		fusepod.Sidecars(fusepod.Container("fuse", script, fusepod.Limit, fusepod.Sidecar, fusepod.Sharing, fusepod.Mounted("/data/mnt"))))
}

var app = fusepod.Container("app", fusepod.Idle, fusepod.Sharing)

// serveOwnName mounts a directory that says which run of its container made it, and ends with its daemon.
const serveOwnName = "mkdir /tmp/source; cat /proc/sys/kernel/random/uuid > /tmp/source/run; bindfs -f /tmp/source /data/mnt; exit 1"

func restarts(pod *corev1.Pod, name string) int32 {
	for _, status := range pod.Status.InitContainerStatuses {
		if status.Name == name {
			return status.RestartCount
		}
	}
	return -1
}

func TestASidecarSharesItsMount(t *testing.T) {
	node := start(t)
	beside(t, node, "the example, whose daemon is killed", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(fusepod.Example(t, "fuse/s3.yaml"))
		testbed.Eventually(t, func() error { return lacking(b.Must("logs", "s3", "-c", "app"), " started") })
		b.Shell("s3", "echo kept > /data/mnt/file")
		b.Must("exec", "s3", "-c", "rclone", "--", "kill", "-ABRT", "1")
		b.AwaitPod("s3", func(pod *corev1.Pod) bool { return restarts(pod, "rclone") > 0 })
		testbed.Eventually(t, func() error { return lacking(run(b, "s3", "app", "cat /data/mnt/file"), "kept") })
		awaitMounts(t, b, "s3", "rclone /data/mnt Answering")
		testbed.WantEqual(t, "the app's restarts", b.AwaitPod("s3", func(*corev1.Pod) bool { return true }).Status.ContainerStatuses[0].RestartCount, 0)
	})
	beside(t, node, "no write vanishes while nothing is mounted", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(fusepod.Pod("gap", fusepod.Volume, fusepod.Containers(
			fusepod.Container("app", fusepod.Idle, fusepod.Sharing, asRoot), fusepod.Container("fuse", fusepod.Idle, fusepod.Limit, fusepod.Sharing))))
		contains(t, run(b, "gap", "app", "echo x > /data/mnt/file"), "Operation not permitted")
		contains(t, run(b, "gap", "fuse", "mkdir /tmp/source /data/own; bindfs /tmp/source /data/own"), "status 0")
		contains(t, run(b, "gap", "app", "echo x > /data/own/file"), "status 0")
		contains(t, run(b, "gap", "fuse", "cat /tmp/source/file; fusermount -u /data/own"), "x\nstatus 0")
		contains(t, run(b, "gap", "app", "echo x > /data/own/file"), "Operation not permitted")
		contains(t, run(b, "gap", "fuse", "bindfs /tmp/source /data/own"), "status 0")
	})
	beside(t, node, "a privileged sidecar that left a dead mount on an emptyDir's root starts again", func(t *testing.T, b *berthnode.Berth) {
		const script = "mkdir /tmp/source; if [ -e /state/ran ]; then bindfs /tmp/source /m; touch /m/second; " + fusepod.Idle + "; fi; " +
			"bindfs /tmp/source /m; touch /state/ran; exit 1"
		b.MustWith(fusepod.Pod("dead", "volumes: [{name: m, emptyDir: {}}, {name: state, emptyDir: {}}]", fusepod.Containers(
			fusepod.Container("app", fusepod.Idle, "volumeMounts: [{name: state, mountPath: /state}]"),
			fusepod.Container("fuse", script, "securityContext: {privileged: true, runAsUser: 0, runAsNonRoot: false}",
				"volumeMounts: [{name: m, mountPath: /m, mountPropagation: Bidirectional}, {name: state, mountPath: /state}]"))), "apply", "-f", "-")
		testbed.Eventually(t, func() error { return lacking(run(b, "dead", "fuse", "ls /m"), "second") })
	})
}

func TestAHungDaemonHoldsUpOnlyItsOwnPod(t *testing.T) {
	const address = "127.0.0.1:9808"
	b := start(t, "--listen", address)
	reader := fusepod.Container("app", "cat /data/mnt/file", fusepod.Sharing)
	b.Apply(sharingPod("hung", "exec fuse-tenant hang /data/mnt", reader) +
		fusepod.Pod("deadlock", "terminationGracePeriodSeconds: 1", fusepod.Containers(
			fusepod.Container("main", "mkdir /tmp/m; exec fuse-tenant deadlock /tmp/m", fusepod.Limit, fusepod.Mounted("/tmp/m")))))
	b.MustWith(sharingPod("subpath", "exec fuse-tenant hang /data/mnt",
		fusepod.Container("app", fusepod.Idle, "volumeMounts: [{name: data, mountPath: /part, subPath: mnt/part}]")), "apply", "-f", "-")
	testbed.Eventually(t, func() error { return lacking(b.Run("", "logs", "subpath", "-c", "fuse").Stdout, "ignored a request") })

	b.Apply(sharingPod("sound", serveOwnName, app, fusepod.Container("part", fusepod.Idle, "volumeMounts: [{name: data, mountPath: /run-id, subPath: mnt/run}]")))
	contains(t, run(b, "sound", "part", "cat /run-id"), b.Shell("sound", "cat /data/mnt/run"))
	awaitMounts(t, b, "hung", "fuse /data/mnt Hung")
	contains(t, b.Must("who"), "fuse.tenant", "/tmp/m (Hung)")
	testbed.Eventually(t, func() error {
		response, err := http.Get("http://" + address + "/metrics")
		testbed.Check(t, err)
		defer response.Body.Close()
		metrics, err := io.ReadAll(response.Body)
		testbed.Check(t, err)
		const sample = `berth_fuse_mounts{container="fuse",daemon=%q,namespace="default",path="/data/mnt",pod=%q,type=%q} 1`
		return lacking(string(metrics), fmt.Sprintf(sample, "Hung", "hung", "fuse.tenant"), fmt.Sprintf(sample, "Answering", "sound", "fuse"))
	})
	b.AwaitPod("subpath", func(pod *corev1.Pod) bool {
		return lacking(fmt.Sprint(pod.Status.ContainerStatuses[0].State.Waiting), "does not answer") == nil
	})

	// Neither the subPath nor the probes, which all still wait, keep berth from ending.
	b.Detach()
	b.Start()
	b.Must("delete", "pod", "hung", "deadlock", "subpath")
	awaitMounts(t, b, "sound", "fuse /data/mnt Answering")
}

func TestMountsOutliveTheAgent(t *testing.T) {
	b := start(t)
	const late = "until [ -e /state/go ]; do sleep 0.1; done; mkdir /tmp/late; touch /state/asking; bindfs /tmp/source /tmp/late; "
	state := t.TempDir()
	testbed.Command(t, "chmod", "777", state)
	b.Apply(sharingPod("kept", serveOwnName, app) + sharingPod("dies", strings.Replace(serveOwnName, "-f", "-f -o fsname=dies", 1), app) +
		fusepod.Pod("own", fmt.Sprintf("volumes: [{name: state, hostPath: {path: %q}}]", state), fusepod.Containers(
			fusepod.Container("main", bind+"; "+late+fusepod.Idle, fusepod.Limit, fusepod.Mounted("/tmp/m"), "volumeMounts: [{name: state, mountPath: /state}]"))))
	kept, first := b.Shell("kept", "cat /data/mnt/run"), b.Shell("dies", "cat /data/mnt/run")

	b.Kill()
	testbed.Command(t, "pkill", "-KILL", "-f", "^bindfs -f -o fsname=dies ")
	testbed.Command(t, "touch", state+"/go")
	testbed.Command(t, "sh", "-c", `until [ -e "$0/asking" ]; do sleep 0.1; done`, state)
	b.Start()
	awaitMounts(t, b, "own", "main /tmp/late Answering", "main /tmp/m Answering")
	b.Shell("own", "fusermount -u /tmp/m")
	testbed.WantEqual(t, "the run that serves the mount", b.Shell("kept", "cat /data/mnt/run"), kept)
	testbed.Eventually(t, func() error {
		now := run(b, "dies", "app", "cat /data/mnt/run")
		if lacking(now, first) == nil {
			return fmt.Errorf("the first daemon still answers: %s", now)
		}
		return lacking(now, "status 0")
	})
}
