package pidfd_test

import (
	"context"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/pidfd"
	"berth.io/berth/internal/testbed"
)

func TestAWaitEndsWithItsContextAndALaterOneWithTheProcess(t *testing.T) {
	child := exec.CommandContext(t.Context(), "sleep", "1000")
	testbed.Check(t, child.Start())
	process, err := pidfd.Open(child.Process.Pid)
	testbed.Check(t, err)
	defer process.Close()
	brief, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	testbed.WantError(t, process.Wait(brief), "deadline exceeded")

	testbed.Check(t, process.Signal(unix.SIGTERM), process.Wait(t.Context()))
	testbed.WantError(t, child.Wait(), "terminated")
	testbed.Check(t, process.Signal(unix.SIGTERM), process.Wait(t.Context()))
}
