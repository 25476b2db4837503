package containerd

import (
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/namespace"
	"berth.io/berth/internal/host/pidfd"
	"berth.io/berth/internal/host/teardown"
)

// killPatience is how long Kill waits for all that it has killed.
const killPatience = 2 * time.Second

// Kill ends the containers, shims and containerd of dir at once, without asking any of
// them, and removes their mounts. The next Start finds the containers ended.
func Kill(dir string) error {
	d := &Daemon{Config: Config{Dir: dir}}
	shims := d.shims()
	var pids []int
	if pid, running := d.runningPID(); running {
		pids = append(pids, pid)
	}
	pids = slices.AppendSeq(pids, maps.Values(d.liveInitPIDs()))
	var killed []*pidfd.Process
	for _, pid := range slices.Concat(pids, d.unstarted(), shims) {
		if process, err := pidfd.Open(pid); err == nil {
			defer process.Close()
			_ = process.Signal(unix.SIGKILL) // It may have ended.
			killed = append(killed, process)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), killPatience)
	defer cancel()
	for _, process := range killed {
		_ = process.Wait(ctx) // One that waits in the kernel ends when that does.
	}
	return errors.Join(teardown.DetachBelow(filepath.Join(dir, "state")), namespace.Unshare(dir))
}
