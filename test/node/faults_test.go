package node_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/podresources"
)

// fuseOfHolder returns the shares of /dev/fuse that the pod "holder" holds, as PodResources has them.
func fuseOfHolder(t *testing.T, b *berthnode.Berth) string {
	t.Helper()
	held, err := podresources.NewClient(filepath.Join(b.Root, "kubelet", "pod-resources", "kubelet.sock")).Get(context.Background(), "default", "holder")
	check(t, err)
	var ids []string
	for _, devices := range held.Containers[0].Devices {
		ids = append(ids, devices.DeviceIds...)
	}
	return strings.Join(ids, ",")
}

// undisturbed checks that a pod is ready, with the container that it had before.
func undisturbed(t *testing.T, b *berthnode.Berth, before *corev1.Pod) {
	t.Helper()
	equal(t, "the container of "+before.Name, status(b.AwaitPod(before.Name, podspec.Ready)).ContainerID, status(before).ContainerID)
}

func TestAStartThatFailsLeavesAdoptedPodsRunning(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(pod("holder", only(idle, fuse)))
	before := b.AwaitPod("holder", podspec.Ready)
	b.Detach()
	archive := filepath.Join(t.TempDir(), "torn.tar")
	check(t, os.WriteFile(archive, []byte("not an archive"), 0o600))
	result := b.Run("", "node", "--network", "none", "--image-archive", archive)
	equal(t, "the status", result.Status, 1)
	contains(t, result.Stderr, "torn.tar", "leaving the pods running")
	b.Start()
	undisturbed(t, b, before)
}

func TestASignalAtAnyMomentOfAStartIsObeyed(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("c", "16Mi") + usingClaim("p", "c", idle))
	interrupt := func(after time.Duration, signal func()) {
		b.Kill()
		b.Launch("node", "--network", "none", "--image-archive", testbed.Built(t, "example.tar"))
		testbed.Eventually(t, func() error { return lacking(fmt.Sprint(standalone.Present(b.Root)), "true") })
		time.Sleep(after)
		signal()
	}
	for _, after := range []time.Duration{0, 30 * time.Millisecond, 150 * time.Millisecond} {
		before := b.AwaitPod("p", podspec.Ready)
		interrupt(after, b.Detach)
		undisturbed(t, b.Start(), before)
		interrupt(after, b.Stop)
		testbed.AssertNoLeaks(t, b.Root)
		b.Start()
	}
}

func TestContainersOutliveBerthEvenIfTheirPluginIsLate(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(pod("holder", only(idle, fuse)) + pod("done", once, only("echo once")))
	before, devices := b.AwaitPod("holder", podspec.Ready), fuseOfHolder(t, b)
	done := b.AwaitPod("done", podspec.Ended)
	b.Kill()
	b.Start("--fuse", "0")
	undisturbed(t, b, before)
	equal(t, "the devices", fuseOfHolder(t, b), devices)
	b.Shell("holder", "test -c /dev/fuse")

	b.Stop()
	b.Start().AwaitPod("holder", podspec.Ready)
	equal(t, "the devices after a full stop", fuseOfHolder(t, b), devices)
	equal(t, "a finished pod's container", status(b.AwaitPod("done", podspec.Ended)).ContainerID, status(done).ContainerID)
	equal(t, "a finished pod's log", b.Must("logs", "done"), "once\n")
}

func TestStoppingTheNodeNeverPassesForSuccess(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(pod("never", once, only("echo up; "+idle)) + pod("again", "restartPolicy: OnFailure", only("echo up; "+idle)) +
		pod("own", only("echo up; "+idle, "restartPolicy: OnFailure")))
	b.Stop()
	b.Start()
	equal(t, "the reason", b.AwaitPod("never", inPhase(corev1.PodFailed)).Status.Reason, "Terminated")
	b.AwaitPod("again", podspec.Ready)
	b.AwaitPod("own", podspec.Ready)
}

func TestAPodThatHasBegunOutlastsAChangeOfTheNodesLabels(t *testing.T) {
	b := berthnode.New(t).Start("--node-labels=disk=ssd")
	b.Apply(pod("p", "nodeSelector: {disk: ssd}, volumes: [{name: v, emptyDir: {}}]", only(idle, "volumeMounts: [{name: v, mountPath: /v}]")))
	b.Shell("p", "echo precious > /v/f")
	b.Stop()
	b.Start()
	b.AwaitPod("p", podspec.Ready)
	contains(t, b.Shell("p", "cat /v/f"), "precious")
}

func TestCriticalPodsStopLast(t *testing.T) {
	b, dir := berthnode.New(t).Start(), t.TempDir()
	leaver := func(name, pause, class string) string {
		return pod(name, "priorityClassName: "+class, "volumes: [{name: v, hostPath: {path: "+dir+"}}]",
			only("trap 'sleep "+pause+"; echo "+name+" >> /v/order; exit' TERM; touch /v/"+name+"; sleep 1d & wait", "volumeMounts: [{name: v, mountPath: /v}]"))
	}
	b.Apply(leaver("driver", "0", "system-node-critical") + leaver("database", "1", `""`))
	b.Shell("driver", "until test -e /v/driver -a -e /v/database; do sleep 0.1; done")
	b.Stop()
	order, err := os.ReadFile(filepath.Join(dir, "order"))
	check(t, err)
	equal(t, "the order", string(order), "database\ndriver\n")
}

func TestThePodsOfAKilledRunAreRemovedByTheNext(t *testing.T) {
	b := berthnode.New(t)
	killed := b.Command(run(t, "-")...)
	killed.Stdin = strings.NewReader(claim("c", "16Mi") + usingClaim("p", "c", "trap 'sleep 1; echo goodbye > /data/f; exit' TERM; echo up; sleep 9999 & wait"))
	check(t, killed.Start())
	eventuallyPrints(t, b, []string{"logs", "p"}, "up\n")
	check(t, killed.Process.Kill())
	_ = killed.Wait()
	equal(t, "what its successor read", b.MustWith(usingClaim("other", "c", "cat /data/f", once), run(t, "-")...), "goodbye\n")
}

func TestContainerdIsRestartedAndPodsGoOn(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("c", "16Mi") + usingClaim("steady", "c", idle) + pod("brief", once, only("until test -e /tmp/go; do sleep 0.1; done")))
	before := b.AwaitPod("steady", podspec.Ready)
	daemons := processes(t, "/run/containerd/config.toml")
	equal(t, "the number of containerds", len(daemons), 1)
	check(t, syscall.Kill(daemons[0], syscall.SIGKILL))

	b.Apply(usingClaim("later", "c", idle))
	b.Shell("later", "echo seen > /data/f")
	equal(t, "the shared file", b.Shell("steady", "cat /data/f"), "seen")
	undisturbed(t, b, before)
	b.Run("", "exec", "brief", "--", "touch", "/tmp/go")
	b.AwaitPod("brief", inPhase(corev1.PodSucceeded))
}

func TestAPluginThatHangsHoldsUpOnlyItsOwnPods(t *testing.T) {
	b := berthnode.New(t).Start()
	asked, answer := make(chan struct{}, 100), make(chan struct{})
	plugin := server.New(server.Config{
		Resource: "example.com/slow", Dir: filepath.Join(b.Root, "kubelet", "device-plugins"), Socket: "slow.sock", Log: slog.New(slog.DiscardHandler),
		Allocate: func(ctx context.Context, _ []string) (*pluginapi.ContainerAllocateResponse, error) {
			asked <- struct{}{}
			select {
			case <-answer:
			case <-ctx.Done():
			}
			return &pluginapi.ContainerAllocateResponse{Envs: map[string]string{"SLOW": "at last"}}, ctx.Err()
		},
	})
	check(t, errors.Join(plugin.SetDevices([]*pluginapi.Device{{ID: "a", Health: pluginapi.Healthy}}), plugin.Serve()))
	defer func() { check(t, plugin.Stop()) }()
	b.MustWith(pod("held", only(idle, "resources: {limits: {example.com/slow: 1}}")), "apply", "-f", "-")
	<-asked
	b.Apply(pod("free", only(idle, fuse)))
	close(answer)
	b.AwaitPod("held", podspec.Ready)
	equal(t, "the plugin's variable", b.Shell("held", "echo $SLOW"), "at last")
}

func TestALostSandboxIsReplacedOrFailsItsPod(t *testing.T) {
	restarted := func(pod *corev1.Pod) bool { return status(pod).RestartCount == 1 && podspec.Ready(pod) }
	failed := func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodFailed }
	// The container obeys its stop signal, which must not pass for a success.
	for policy, want := range map[string]func(*corev1.Pod) bool{"Always": restarted, "OnFailure": restarted, "Never": failed} {
		t.Run(policy, func(t *testing.T) {
			b := berthnode.New(t).Start()
			b.Apply(pod("p", "restartPolicy: "+policy, only(idle)))
			sandboxes := processes(t, "-P")
			equal(t, "the number of sandboxes", len(sandboxes), 1)
			check(t, syscall.Kill(sandboxes[0], syscall.SIGKILL))
			b.AwaitPod("p", want)
		})
	}
}

func TestAReplacedPodIsGoneBeforeItsSuccessorStarts(t *testing.T) {
	b := berthnode.New(t).Start()
	version := func(n int) string {
		script := fmt.Sprintf("trap 'sleep 1; echo down%d >> /data/log; exit' TERM; echo up%[1]d >> /data/log; echo ready; sleep 9999 & wait", n)
		return claim("c", "16Mi") + usingClaim("p", "c", script)
	}
	for n := range 2 {
		b.Apply(version(n))
		eventuallyPrints(t, b, []string{"logs", "p"}, "ready")
	}
	equal(t, "the order", b.Shell("p", "xargs < /data/log"), "up0 down0 up1")

	for n := range 8 {
		b.MustWith(claim("d", "16Mi")+usingClaim("fleeting", "d", fmt.Sprint("sleep 999", n), "terminationGracePeriodSeconds: 0"), "apply", "-f", "-")
	}
	b.Must("delete", "pod", "fleeting", "p")
	testbed.Eventually(t, func() error {
		pods, _ := os.ReadDir(filepath.Join(b.Root, "kubelet", "pods"))
		logs, _ := os.ReadDir(filepath.Join(b.Root, "kubelet", "pod-logs"))
		return lacking(fmt.Sprint(pods, logs, testbed.LoopsUnder(b.Root), processes(t, "-P")), "[] [] [] []")
	})
}

func TestADeviceIsReusedWithinAPodAndNeverSharedBetweenTwo(t *testing.T) {
	b := berthnode.New(t).Start("--fuse", "1")
	b.Apply(pod("first", "initContainers: ["+container("init", "test -c /dev/fuse", fuse)+"]", only(idle, fuse)))
	b.MustWith(pod("second", only(idle, fuse)), "apply", "-f", "-")
	contains(t, b.AwaitPod("second", waitingFor("WaitingForDevices")).Status.Message, "berth.io/fuse")
	b.Must("delete", "pod", "first")
	b.AwaitPod("second", podspec.Ready)
}

func TestRemovingAPodNeverDeletesThroughAMount(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(pod("p", "volumes: [{name: e}]", only(idle, "volumeMounts: [{name: e, mountPath: /e}]")))
	precious := write(t, filepath.Join(t.TempDir(), "precious"), "data")
	dirs, _ := filepath.Glob(filepath.Join(b.Root, "kubelet", "pods", "*", "volumes", "*", "e"))
	inside := filepath.Join(dirs[0], "inside")
	check(t, errors.Join(os.Mkdir(inside, 0o755), unix.Mount(filepath.Dir(precious), inside, "", unix.MS_BIND, "")))
	b.Must("delete", "pod", "p")
	equal(t, "the file", words(precious), "data")
}

func TestAManifestInMidSaveLeavesItsPodAlone(t *testing.T) {
	dir := t.TempDir()
	whole := claim("c", "16Mi") + usingClaim("p", "c", idle)
	file := write(t, filepath.Join(dir, "p.yaml"), whole)
	b := berthnode.New(t).Start("--manifests", dir)
	before := b.AwaitPod("p", podspec.Ready)
	// looked returns once the node has read the directory again.
	looks := 0
	looked := func() {
		looks++
		name := fmt.Sprint("mark", looks)
		write(t, filepath.Join(dir, name+".yaml"), "{apiVersion: v1, kind: ConfigMap, metadata: {name: "+name+"}}")
		testbed.Eventually(t, func() error { return lacking(b.Log(), name+" created") })
	}

	write(t, file, whole[:len(whole)-20])
	looked()
	contains(t, b.Log(), "leaving a file's objects as they are")
	open, err := os.Create(file)
	check(t, err)
	_, err = open.WriteString(pod("p", only("echo valid, but unfinished")))
	looked()
	check(t, errors.Join(err, os.Remove(file), open.Close()))
	looked()
	write(t, file, whole)
	looked()
	undisturbed(t, b, before)

	check(t, os.Remove(file))
	eventuallyPrints(t, b, []string{"pods", "p"}, "no pod")
	equal(t, "the claim's volume exists", hasVolume(b, "c"), true)
}
