//go:build root

package blockdev_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

func TestUdevAndTheProgramsOfItsRulesAreWaitedFor(t *testing.T) {
	_, node := filledDisk(t, mib)
	udevd := filepath.Join(t.TempDir(), "systemd-udevd")
	must(t, os.Symlink("/bin/sh", udevd))
	worker := exec.CommandContext(t.Context(), udevd, "-c", `exec 3<"$0"; echo; sleep 0.3; exit`, node.Path)
	output, err := worker.StdoutPipe()
	must(t, err)
	must(t, worker.Start())
	_, err = output.Read(make([]byte, 1))
	must(t, err)
	wantUsers(t, node, "")
	must(t, worker.Wait())
}
