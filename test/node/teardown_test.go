package node_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

const (
	impatient  = "terminationGracePeriodSeconds: 1"
	privileged = "securityContext: {privileged: true}"
)

// publishedAt returns where a pod has its one claim mounted on the node.
func publishedAt(t *testing.T, b *berthnode.Berth, name string) string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(b.Root, "kubelet/pods", string(b.AwaitPod(name, podspec.Ready).UID), "volumes/kubernetes.io~csi/*/mount"))
	check(t, err)
	return paths[0]
}

// hold keeps a directory busy, and returns how berth is to name the process that does.
func hold(t *testing.T, path string) (*os.File, string) {
	t.Helper()
	held, err := os.Open(path)
	check(t, err)
	t.Cleanup(func() { _ = held.Close() }) // The test may have closed it.
	return held, fmt.Sprintf("in use by process %d (", os.Getpid())
}

func wantNothingMounted(t *testing.T, b *berthnode.Berth) {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(b.Root))
	check(t, err)
	for _, m := range mounts {
		t.Errorf("%s is still mounted", m.Mountpoint)
	}
}

// awaitBlocked returns a process whose arguments contain text, once it waits for a FUSE daemon or a thaw.
func awaitBlocked(t *testing.T, text string) (pid int) {
	t.Helper()
	testbed.Eventually(t, func() error {
		all, err := procfs.AllProcs()
		for _, p := range all {
			argv, _ := p.CmdLine()
			wait, _ := p.Wchan()
			if strings.Contains(strings.Join(argv, " "), text) && (strings.HasPrefix(wait, "request_wait") || strings.HasPrefix(wait, "percpu_rwsem")) {
				pid = p.PID
				return nil
			}
		}
		return errors.Join(fmt.Errorf("no process with %s waits in the kernel", text), err)
	})
	return pid
}

// unlessFreed calls free if berth leaves the process stuck, since not even the end of the test bed would end it.
func unlessFreed(t *testing.T, pid int, free func()) {
	rescue := sync.OnceFunc(func() {
		if syscall.Kill(pid, 0) == nil {
			t.Errorf("process %d is still stuck", pid)
			free()
		}
	})
	timer := time.AfterFunc(2*time.Minute, rescue)
	t.Cleanup(func() { timer.Stop(); rescue() })
}

func TestRunEndsThoughItsPodLeavesFUSEMounts(t *testing.T) {
	b := berthnode.New(t)
	script := "mkdir /tmp/s; echo kept > /whole/rows; for d in /whole /part /local; do mkdir $d/f; bindfs /tmp/s $d/f; done"
	mounts := "volumeMounts: [{name: data, mountPath: /whole, mountPropagation: Bidirectional}, " +
		"{name: data, mountPath: /part, subPath: part, mountPropagation: Bidirectional}, {name: local, mountPath: /local, mountPropagation: Bidirectional}]"
	volumes := "volumes: [{name: data, persistentVolumeClaim: {claimName: c}}, {name: local, emptyDir: {}}]"
	b.MustWith(claim("c", "16Mi")+pod("p", once, volumes, only(script, privileged, mounts)), run(t, "-")...)
	testbed.AssertNoLeaks(t, b.Root)
}

func TestContainersThatSIGKILLDoesNotEnd(t *testing.T) {
	node := berthnode.New(t).Start()
	// A daemon that serves /tmp/s never answers a request for /tmp/s/stopped.
	const stuckDaemon = `mkdir -p /tmp/e /tmp/s/stopped /tmp/s/self; bindfs -f /tmp/e /tmp/s/stopped & first=$!
		until grep -q stopped /proc/mounts; do sleep 0.1; done; kill -STOP $first; `
	shared(t, node, "its claim is frozen", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(claim("c", "16Mi") + usingClaim("frozen", "c", "until [ -e /tmp/go ]; do sleep 0.1; done; mkdir /data/frozen", impatient))
		path := publishedAt(t, b, "frozen")
		testbed.Command(t, "fsfreeze", "--freeze", path)
		b.Shell("frozen", "echo > /tmp/go")
		unlessFreed(t, awaitBlocked(t, "/data/frozen"), func() { _, _ = command.Run(context.Background(), "fsfreeze", "--unfreeze", path) })
		b.Must("delete", "pod", "frozen")
		contains(t, b.Log(), "thawed /data")
	})
	shared(t, node, "its FUSE daemon waits for itself", func(t *testing.T, b *berthnode.Berth) {
		script := stuckDaemon + "bindfs --multithreaded /tmp/s /tmp/s/self; ls /tmp/s/self/self/stopped/deadlock & wait"
		b.Apply(pod("deadlocked", impatient, only(script, privileged)))
		pid := awaitBlocked(t, "/tmp/s/self/self/stopped/deadlock")
		mounts, err := procfs.GetProcMounts(pid)
		check(t, err)
		self := slices.IndexFunc(mounts, func(m *procfs.MountInfo) bool { return m.MountPoint == "/tmp/s/self" })
		_, connection, _ := strings.Cut(mounts[self].MajorMinorVer, ":")
		control := t.TempDir()
		check(t, syscall.Mount("fusectl", control, "fusectl", 0, ""))
		t.Cleanup(func() { check(t, syscall.Unmount(control, 0)) })
		unlessFreed(t, pid, func() { _ = os.WriteFile(filepath.Join(control, connection, "abort"), []byte("1"), 0) })
		b.Must("delete", "pod", "deadlocked")
		contains(t, b.Log(), "aborted the FUSE connection of /tmp/s/self")
	})
	shared(t, node, "its sidecar's FUSE daemon is stuck", func(t *testing.T, b *berthnode.Berth) {
		sidecar := container("fuse", stuckDaemon+"mkdir /v/f; bindfs /tmp/s /v/f; echo > /v/ready; "+idle, privileged, "restartPolicy: Always",
			"volumeMounts: [{name: v, mountPath: /v, mountPropagation: Bidirectional}]")
		main := only("until [ -e /v/ready ]; do sleep 0.1; done; ls /v/f/stopped/sidecar", "volumeMounts: [{name: v, mountPath: /v, mountPropagation: HostToContainer}]")
		b.Apply(pod("served", impatient, "volumes: [{name: v, emptyDir: {}}]", "initContainers: ["+sidecar+"]", main))
		awaitBlocked(t, "/v/f/stopped/sidecar")
		b.Must("delete", "pod", "served")
	})
	shared(t, node, "the machine's FUSE daemon is stuck", func(t *testing.T, b *berthnode.Berth) {
		dir := t.TempDir()
		source, served := dir+"/source", dir+"/served"
		check(t, os.MkdirAll(source+"/stopped", 0o755))
		check(t, os.Mkdir(served, 0o755))
		testbed.Command(t, "bindfs", t.TempDir(), source+"/stopped")
		testbed.Command(t, "bindfs", "--multithreaded", source, served)
		stopped := processes(t, source+"/stopped")[0]
		check(t, syscall.Kill(stopped, syscall.SIGSTOP))
		// The runtime sees only what is mounted under the root.
		shown := filepath.Join(b.Root, "kubelet", "served")
		check(t, os.Mkdir(shown, 0o755))
		check(t, syscall.Mount(served, shown, "", syscall.MS_BIND, ""))
		volumes := fmt.Sprintf("volumes: [{name: v, hostPath: {path: %q}}]", shown)
		b.Apply(pod("guest", impatient, volumes, only("ls /v/stopped/machine; "+idle, "volumeMounts: [{name: v, mountPath: /v}]")))
		awaitBlocked(t, "/v/stopped/machine")
		fails(t, b.Run("", "delete", "pod", "guest"), 1, "cannot be killed", "waits in the kernel")

		check(t, syscall.Kill(stopped, syscall.SIGCONT))
		eventuallyPrints(t, b, []string{"pods", "guest"}, "there is no pod")
		_, err := os.ReadDir(served)
		check(t, err)
		for _, path := range []string{shown, served, source + "/stopped"} {
			check(t, syscall.Unmount(path, syscall.MNT_DETACH))
		}
	})
}

func TestABusyVolumeIsExplainedAndDoesNotKeepTheNodeFromStopping(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("c", "16Mi") + usingClaim("p", "c", idle) + claim("d", "16Mi") + usingClaim("q", "d", "echo start >> /data/starts; "+idle))
	held, culprit := hold(t, publishedAt(t, b, "p"))
	fails(t, b.Run("", "delete", "pod", "p"), 1, culprit)
	contains(t, b.Must("pods"), "Terminating", culprit)
	contains(t, b.Must("why", "p"), culprit)
	contains(t, b.Run("", "check").Stdout, "pod default/p", culprit)
	check(t, held.Close())
	eventuallyPrints(t, b, []string{"pods", "p"}, "there is no pod")

	held, _ = hold(t, publishedAt(t, b, "q"))
	equal(t, "the node's exit status", b.Signal(syscall.SIGTERM), 1)
	contains(t, b.Log(), "the volumes of pod default/q were detached while in use")
	wantNothingMounted(t, b)
	check(t, held.Close())
	b.Start().AwaitPod("q", podspec.Ready)
	eventuallyPrints(t, b, []string{"exec", "q", "--", "cat", "/data/starts"}, "start\nstart\n")
}

func TestASecondSignalAlwaysEndsTheNode(t *testing.T) {
	manifests := claim("c", "16Mi") + usingClaim("p", "c", "trap '' TERM; sleep 9999", "terminationGracePeriodSeconds: 9999")
	for name, c := range map[string]struct {
		command, stopping string
		runtimeHangs      bool
	}{
		"run":                     {"run", "stopping the pods", false},
		"node":                    {"node", "stopping the node", false},
		"run with a hung runtime": {"run", "stopping the pods", true},
	} {
		t.Run(name, func(t *testing.T) {
			b := berthnode.New(t)
			if c.command == "node" {
				b.Start().Apply(manifests)
			} else {
				b.StartDaemon(run(t, write(t, filepath.Join(t.TempDir(), "in.yaml"), manifests))...)
			}
			hold(t, publishedAt(t, b, "p"))
			if c.runtimeHangs {
				check(t, syscall.Kill(processes(t, "/run/containerd/config.toml")[0], syscall.SIGSTOP))
			}
			b.Interrupt(c.stopping)
			equal(t, "the exit status", b.Signal(syscall.SIGINT), 1)
			wantNothingMounted(t, b)
		})
	}
}

func TestCheckFindsAndRemovesMountsThatNoNodeUses(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("c", "16Mi") + usingClaim("p", "c", idle))
	b.Detach()
	b.Must("check")
	b.Start().Stop()

	left := filepath.Join(b.Root, "kubelet/pods/gone/volumes/kubernetes.io~csi/v/mount")
	check(t, os.MkdirAll(left, 0o750))
	check(t, syscall.Mount("tmpfs", left, "tmpfs", 0, ""))
	contains(t, b.Run("", "check").Stdout, "mount "+left)
	contains(t, b.Must("check", "--repair"), left+": unmounted")
}
