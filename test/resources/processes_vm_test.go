//go:build vm

package resources_test

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

const impatient = "terminationGracePeriodSeconds: 1"

// stray returns a script that leaves a process of its own session, which ignores SIGTERM and sleeps that long.
func stray(seconds int) string {
	return fmt.Sprintf(`(trap '' TERM; exec setsid sleep %d) >/dev/null 2>&1 & `, seconds)
}

// commands returns the processes that have exactly that command line.
func commands(t *testing.T, line string) (found []procfs.Proc) {
	t.Helper()
	all, err := procfs.AllProcs()
	check(t, err)
	for _, p := range all {
		if argv, _ := p.CmdLine(); strings.Join(argv, " ") == line {
			found = append(found, p)
		}
	}
	return found
}

// awaitStray returns the one process that stray has left, once it is not old.
func awaitStray(t *testing.T, seconds, old int) (pid int) {
	t.Helper()
	testbed.Eventually(t, func() error {
		found := commands(t, fmt.Sprint("sleep ", seconds))
		if len(found) != 1 || found[0].PID == old {
			return fmt.Errorf("the processes that sleep for %d are %v, want one that is not %d", seconds, found, old)
		}
		pid = found[0].PID
		return nil
	})
	return pid
}

func TestGuestPodsShareAPIDNamespaceAndLeaveNoProcess(t *testing.T) {
	node := newBerth(t).Start()
	const untilTold = "until [ -e /tmp/end ]; do sleep 1; done"
	for i, field := range []string{"hostPID", "shareProcessNamespace"} {
		t.Run(field, func(t *testing.T) {
			b, first, second := node.For(t), 7000+i, 8000+i
			b.Apply(pod("p", field+": true", impatient,
				"containers: ["+container("main", stray(first)+untilTold, "")+", "+container("other", stray(second)+idle, "")+"]"))
			before, bystander := awaitStray(t, first, 0), awaitStray(t, second, 0)
			seen := inside(t, b, "p", "main", "ps -o stat,args")
			contains(t, seen, fmt.Sprint("sleep ", second))
			equal(t, "the pod sees containerd", strings.Contains(seen, "/run/containerd/config.toml"), field == "hostPID")

			// A container's processes end with its first, and its neighbour's do not.
			inside(t, b, "p", "main", "echo > /tmp/end")
			awaitStray(t, first, before)
			equal(t, "the other container's process", awaitStray(t, second, 0), bystander)
			testbed.Eventually(t, func() error {
				if _, err := procfs.NewProc(before); err == nil {
					return fmt.Errorf("nobody has reaped process %d", before)
				}
				return nil
			})

			b.Must("delete", "pod", "p")
			equal(t, "the processes left", len(commands(t, fmt.Sprint("sleep ", first)))+len(commands(t, fmt.Sprint("sleep ", second))), 0)
			none(t, tops+"/besteffort/pod*")
		})
	}

	t.Run("a child waits on a frozen claim", func(t *testing.T) {
		b := node.For(t)
		b.Apply(claim("c", "") + pod("frozen", "hostPID: true", impatient, "volumes: [{name: v, persistentVolumeClaim: {claimName: c}}]",
			"containers: ["+container("main", "("+untilTold+"; mkdir /v/frozen) & "+idle, "", "volumeMounts: [{name: v, mountPath: /v}]")+"]"))
		path := one(t, b.Root+"/kubelet/pods/"+string(b.AwaitPod("frozen", running).UID)+"/volumes/kubernetes.io~csi/*/mount")
		testbed.Command(t, "fsfreeze", "--freeze", path)
		b.Shell("frozen", "echo > /tmp/end")
		testbed.Eventually(t, func() error {
			all, err := procfs.AllProcs()
			for _, p := range all {
				argv, _ := p.CmdLine()
				if stat, _ := p.Stat(); stat.State == "D" && strings.Contains(strings.Join(argv, " "), "/v/frozen") {
					return nil
				}
			}
			return fmt.Errorf("nothing waits for the thaw (%w)", err)
		})
		b.Must("delete", "pod", "frozen")
		contains(t, b.Log(), "thawed /v")
	})

	// As node-exporter does, it sees the whole machine. It outlives berth, and not a stop that containerd ignores.
	node.Apply(pod("exporter", "hostPID: true", "hostNetwork: true", "volumes: [{name: root, hostPath: {path: /}}]",
		"containers: ["+container("main", stray(9000)+idle, "",
			"volumeMounts: [{name: root, mountPath: /host, readOnly: true}]",
			"securityContext: {runAsUser: 65534, seLinuxOptions: {type: spc_t, level: s0}}")+"]"))
	pid := awaitStray(t, 9000, 0)
	node.Detach()
	node.Start()
	equal(t, "the first process that it sees", inside(t, node, "exporter", "main", "cat /proc/1/comm"), read(t, "/proc/1/comm"))
	equal(t, "the process after a restart", awaitStray(t, 9000, 0), pid)
	hangRuntimeAndHurry(t, node)
	testbed.Eventually(t, func() error {
		if left := commands(t, "sleep 9000"); len(left) > 0 {
			return fmt.Errorf("a hurried stop left %v", left)
		}
		return nil
	})

	node.Start().AwaitPod("exporter", func(pod *corev1.Pod) bool { return running(pod) && pod.Status.ContainerStatuses[0].RestartCount > 0 })
	node.Stop()
	none(t, tops)
}

func hangRuntimeAndHurry(t *testing.T, b *berthnode.Berth) {
	t.Helper()
	all, err := procfs.AllProcs()
	check(t, err)
	ours, err := os.Stat(b.Root + "/containerd")
	check(t, err)
	for _, p := range all {
		name, _ := p.Comm()
		if theirs, err := os.Stat(fmt.Sprintf("/proc/%d/root/run/containerd", p.PID)); name == "containerd" && err == nil && os.SameFile(ours, theirs) {
			check(t, syscall.Kill(p.PID, syscall.SIGSTOP))
		}
	}
	b.Interrupt("stopping the node")
	equal(t, "the exit status", b.Signal(syscall.SIGINT), 1)
}
