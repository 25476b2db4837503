package containerd

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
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
	shims := d.processes(func(argv []string) bool { return strings.HasPrefix(filepath.Base(argv[0]), "containerd-shim") })
	var pids []int
	if pid, running := d.runningPID(); running {
		pids = append(pids, pid)
	}
	bundles, _ := os.ReadDir(d.bundles()) // It is missing until the first pod.
	for _, bundle := range bundles {
		text, _ := os.ReadFile(filepath.Join(d.bundles(), bundle.Name(), "init.pid")) // One without it has not started.
		// The number may be another process's by now, unless that is a shim's child.
		if pid, _ := strconv.Atoi(string(text)); slices.Contains(shims, parentOf(pid)) {
			pids = append(pids, pid)
		}
	}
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

// parentOf returns 0 for a process that has gone.
func parentOf(pid int) int {
	p, err := procfs.NewProc(pid)
	if err != nil {
		return 0
	}
	stat, _ := p.Stat()
	return stat.PPID
}
