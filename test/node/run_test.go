package node_test

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestTheQuickstartKeepsItsDataBetweenRuns(t *testing.T) {
	b := berthnode.New(t)
	b.Root = filepath.Join(b.Root, "with spaces, and a comma", strings.Repeat("long", 40))
	first := b.Must(run(t, example("quickstart.yaml"))...)
	contains(t, first, "/mnt fuse ", "run 1 at")
	testbed.AssertNoLeaks(t, b.Root)
	contains(t, b.Must(run(t, example("quickstart.yaml"))...), strings.Split(first, "\n")[1], "run 2 at")
	contains(t, b.Must("volumes"), "default/quickstart", "64Mi", "ext4", "Ready")
}

func TestAPodRunsOnContainerd2(t *testing.T) {
	b := berthnode.New(t)
	b.Env = []string{"PATH=" + filepath.Dir(testbed.Built(t, "tools/containerd2/containerd")) + ":" + os.Getenv("PATH")}
	b.Start("--network", "bridge")
	b.Apply(pod("idle", only(idle)))
	equal(t, "the echo", b.Shell("idle", "echo hello"), "hello")
	if len(processes(t, testbed.Built(t, "tools/containerd2/containerd"))) != 1 {
		t.Error("containerd 2 is not the one that runs")
	}
	b.Must("apply", "--wait", "-f", example("quickstart.yaml"))
	b.AwaitPod("quickstart", inPhase(corev1.PodSucceeded))
	contains(t, b.Must("logs", "quickstart"), "/mnt fuse ", "run 1 at")
}

func TestRunSucceedsOnlyIfEveryPodDoes(t *testing.T) {
	b := berthnode.New(t)
	good := pod("good", once, "initContainers: ["+container("first", "echo before")+"]", only("exec >&2; echo fine; printf unfinished"))
	result := b.Run(good+pod("bad", once, only("echo oops; exit 3")), run(t, "-")...)
	fails(t, result, 1, "pod bad failed: container main exited with 3")
	contains(t, result.Stdout, "[good/first] before\n", "[good/main] fine\n", "[good/main] unfinished\n", "[bad/main] oops\n")
}

func TestRunGivesUpOnAPodThatCannotStart(t *testing.T) {
	b := berthnode.New(t)
	for manifest, want := range map[string]string{
		pod("p", "containers: [{name: c, image: localhost/absent:1, imagePullPolicy: Never}]"):   `"localhost/absent:1" is not on the node`,
		pod("p", "securityContext: {runAsNonRoot: true}", only("true")):                          "would run as root",
		pod("p", once, `containers: [{name: c, image: "`+berthnode.Image+`", command: [nope]}]`): "nope",
	} {
		fails(t, b.Run(manifest, run(t, "-")...), 1, want)
	}
}

func TestInterruptingRunStopsGracefullyAndThenKills(t *testing.T) {
	b := berthnode.New(t)
	cmd := b.Command(run(t, "-")...)
	stubborn := "trap 'echo asked' TERM; echo up; while :; do sleep 0.1; done"
	cmd.Stdin = strings.NewReader(claim("c", "16Mi") + usingClaim("p", "c", stubborn, "terminationGracePeriodSeconds: 9999"))
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	lines := bufio.NewScanner(stdout)
	for _, want := range []string{"up", "asked"} {
		lines.Scan()
		equal(t, "the next line", lines.Text(), want)
		check(t, cmd.Process.Signal(os.Interrupt))
	}
	_, _ = io.Copy(io.Discard, stdout)
	_ = cmd.Wait()
	equal(t, "the exit status", cmd.ProcessState.ExitCode(), 1)
}

func TestBadInputStartsNothing(t *testing.T) {
	b := berthnode.New(t)
	pool := "{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: default}, spec: {file: {directory: " + b.Root + "/p, size: 64Mi}}}\n"
	deployment := func(name, replicas string) string {
		return "---\n{apiVersion: apps/v1, kind: Deployment, metadata: {name: " + name + "}, spec: {replicas: " + replicas +
			", selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {" + only("true") + "}}}}\n"
	}
	for name, c := range map[string]struct {
		manifest string
		want     []string
	}{
		"misspelt":      {pod("p", only("true", "workingDirr: /")), []string{"in.yaml:2:", "spec.containers[0].workingDirr", "workingDir"}},
		"wrong type":    {pod("p", "hostNetwork: [yes]", only("true")), []string{"in.yaml:2:", "spec.hostNetwork"}},
		"duplicate key": {pod("p", once, once, only("true")), []string{"in.yaml:2:", "restartPolicy"}},
		"no ConfigMap":  {pod("p", only("true", "envFrom: [{configMapRef: {name: settings}}]")), []string{"in.yaml:2:", "settings does not exist"}},
		"unsupported":   {pod("p", "hostUsers: false", only("true")), []string{"in.yaml:2:", "spec.hostUsers", "remove it"}},
		"too large":     {pod("p", only(strings.Repeat("x", 3<<20))), []string{"in.yaml", "3 MiB"}},
		"no space":      {pool + claim("c", "100Mi") + usingClaim("p", "c", "true"), []string{"in.yaml:3:", "36Mi (37748736 bytes) missing"}},
		"another node":  {pod("p", "nodeSelector: {disk: ssd}", only("true")), []string{"in.yaml:2:", "--node-labels"}},
		"too many pods": {deployment("d", "2000000000"), []string{"in.yaml:2:", "at most 250 pods"}},
		"a taken name":  {deployment("d", "1") + pod("d-0", only("true")), []string{"in.yaml:4:", "same name"}},
		"no pod":        {claim("c", "16Mi"), []string{"nothing to run"}},
	} {
		t.Run(name, func(t *testing.T) {
			fails(t, b.For(t).Run("", run(t, write(t, filepath.Join(t.TempDir(), "in.yaml"), c.manifest))...), 2, c.want...)
		})
	}
	for _, args := range [][]string{{"run"}, {"rn"}, {"run", "--network", "wifi", "x"}, {"run", "absent.yaml"}, {"pods", "-o", "xml"}, {"delete", "gizmo", "x"}} {
		fails(t, b.Run("", args...), 2)
	}
	if _, err := os.Stat(b.Root); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the root was touched: %v", err)
	}
}

func TestADryRunNeedsNoPrivilegeAndChangesNothing(t *testing.T) {
	b := berthnode.New(t)
	// The checkout may lie where only root can look.
	program, err := os.ReadFile(berthnode.Binary(t))
	check(t, err)
	cmd := b.Command("run", "--dry-run", "-o", "json", "-")
	cmd.Path, cmd.Dir = filepath.Join(os.TempDir(), "berth"), "/"
	check(t, os.WriteFile(cmd.Path, program, 0o755))
	cmd.Stdin, cmd.Stderr = strings.NewReader(claim("c", "16Mi")+usingClaim("p", "c", "true")), t.Output()
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	output, err := cmd.Output()
	check(t, err)
	var list struct{ Items []corev1.Pod }
	check(t, json.Unmarshal(output, &list))
	if len(list.Items) != 2 || list.Items[1].Spec.RestartPolicy != corev1.RestartPolicyAlways {
		t.Errorf("the defaulted objects are %s", output)
	}
	contains(t, b.Must("run", "--dry-run", example("quickstart.yaml")), `would get 64Mi of pool "default"`)
	if _, err := os.Stat(b.Root); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the root was touched: %v", err)
	}
}

func TestOneBerthHasARootAtATime(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("c", "16Mi") + usingClaim("stored", "c", "echo start >> /data/starts; "+idle))
	reader := usingClaim("reader", "c", "cat /data/starts", once)
	fails(t, b.Run("", "node", "--network", "none"), 1, "another berth")
	fails(t, b.Run(reader, run(t, "-")...), 1, "another berth")
	fails(t, b.Run("", "node", "--network", "none", "--root", t.TempDir(), "--kubelet-dir", filepath.Join(b.Root, "kubelet")), 1, "another kubelet")

	b.Kill()
	fails(t, b.Run(reader, run(t, "-")...), 1, "still running")
	b.Start().Stop()
	equal(t, "what berth run read", b.MustWith(reader, run(t, "-")...), "start\n")

	b.Start().AwaitPod("stored", podspec.Ready)
	equal(t, "the number of pods", len(berthnode.Items[corev1.Pod](b, "pods")), 1)
}

func TestCommandsThatNeedNoNode(t *testing.T) {
	b := berthnode.New(t)
	contains(t, b.Must("version"), "berth ", "linux/")
	contains(t, b.Must("doctor"), "containerd", "ok")
	contains(t, b.Must("completion", "bash"), "__start_berth")
	equal(t, "no volumes", strings.Join(strings.Fields(b.Must("volumes", "-o", "json")), ""), `{"items":[]}`)
	fails(t, b.Run("", "pods"), 1, "no berth is running")

	b.Env = []string{"PATH=/nowhere"}
	result := b.Run("", "doctor")
	fails(t, result, 1)
	contains(t, result.Stdout, "install the package crun")
	fails(t, b.Run("", run(t, example("quickstart.yaml"))...), 1, "install the package crun")
}
