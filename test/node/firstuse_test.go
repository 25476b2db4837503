package node_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestApplyWaitsForANodeThatIsStarting(t *testing.T) {
	b := berthnode.New(t)
	b.Launch("node", "--network", "none", "--image-archive", testbed.Built(t, "example.tar"))
	testbed.Eventually(t, func() error {
		if !standalone.Present(b.Root) {
			return os.ErrNotExist
		}
		return nil
	})
	// It has its root, and does not listen yet.
	check(t, unix.Kill(b.PID(), unix.SIGSTOP))
	apply := b.Command("apply", "--wait", "-f", "-")
	said, err := os.Create(filepath.Join(t.TempDir(), "said"))
	check(t, err)
	defer said.Close()
	apply.Stdin, apply.Stderr = strings.NewReader(pod("p", only(idle))), said
	check(t, apply.Start())
	testbed.Eventually(t, func() error {
		text, _ := os.ReadFile(said.Name())
		return lacking(string(text), "waiting for the node to start")
	})
	check(t, unix.Kill(b.PID(), unix.SIGCONT))
	check(t, apply.Wait())

	b.Stop()
	equal(t, "a node is present", standalone.Present(b.Root), false)
	fails(t, b.Run(pod("p", only(idle)), "apply", "-f", "-"), 1, "no berth is running")
}

func TestAFirstMistakeGetsAHint(t *testing.T) {
	b := berthnode.New(t)
	contains(t, b.Must("--version"), "berth version ")
	fails(t, b.Run("", "get", "pods"), 2, "\tpods")
	fails(t, b.Run("", "why", "db-0"), 1, "no berth is running", "--cluster")
	fails(t, b.Run("", "run", "--network", "none", example("quickstart.yaml")), 1, "load it with --image-archive")
}

func TestARawVolumeIsNeverCalledEmptyBeforeItIsErased(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("raw", "1Mi", "volumeMode: Block") + pod("p", once, "volumes: [{name: v, persistentVolumeClaim: {claimName: raw}}]",
		only("echo data > /dev/v", "volumeDevices: [{name: v, devicePath: /dev/v}]")))
	fails(t, b.Run("", "delete", "pvc", "raw"), 2, "1Mi, of which an unknown part is used", "--yes")
}
