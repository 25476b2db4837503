package containerd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/host/namespace"
	"berth.io/berth/internal/host/pidfd"
	"berth.io/berth/internal/host/teardown"
)

// processes returns those with such a command line that see this daemon's directory as their own.
func (d *Daemon) processes(match func(argv []string) bool) (pids []int) {
	ours, err := os.Stat(d.Dir)
	if err != nil {
		return nil
	}
	all, _ := procfs.AllProcs()
	for _, p := range all {
		if argv, _ := p.CmdLine(); len(argv) == 0 || !match(argv) {
			continue
		}
		if theirs, err := os.Stat(fmt.Sprintf("/proc/%d/root%s", p.PID, inside)); err == nil && os.SameFile(ours, theirs) {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

func (d *Daemon) shims() []int {
	return d.processes(func(argv []string) bool { return strings.HasPrefix(filepath.Base(argv[0]), "containerd-shim") })
}

// endOrphans removes the shims, unstarted containers and mounts that containerd loses when
// it dies, or its disk is full, while making one. It fails, and removes none, while any container runs.
func (d *Daemon) endOrphans() error {
	unstarted := d.unstarted()
	for id, pid := range d.initPIDs() {
		if unix.Kill(pid, 0) == nil && !slices.Contains(unstarted, pid) {
			return fmt.Errorf("container %.12s is still running", id)
		}
	}
	var failures error
	for _, pid := range append(unstarted, d.shims()...) {
		if err := unix.Kill(pid, unix.SIGKILL); !errors.Is(err, unix.ESRCH) {
			failures = errors.Join(failures, err)
		}
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(filepath.Join(d.Dir, "state")))
	for _, m := range slices.Backward(mounts) {
		if err := unix.Unmount(m.Mountpoint, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
			failures = errors.Join(failures, fmt.Errorf("unmount %s: %w", m.Mountpoint, err))
		}
	}
	return errors.Join(failures, err, d.removeNetworkNamespaces())
}

// bundles has a directory for each container or sandbox that has a shim.
func (d *Daemon) bundles() string {
	return filepath.Join(d.Dir, "state", "io.containerd.runtime.v2.task", "k8s.io")
}

// initPIDs returns the recorded first process of each container and sandbox that has started. It may have ended.
func (d *Daemon) initPIDs() map[string]int {
	pids := map[string]int{}
	ids, _ := files.Names(d.bundles()) // It is missing until the first pod.
	for _, id := range ids {
		if pid, _ := strconv.Atoi(files.Text(d.bundles(), id, "init.pid")); pid > 0 {
			pids[id] = pid
		}
	}
	return pids
}

// liveInitPIDs is initPIDs, less those that have ended. Only its parent
// proves that a number has not gone to another process.
func (d *Daemon) liveInitPIDs() map[string]int {
	pids, shims := d.initPIDs(), d.shims()
	maps.DeleteFunc(pids, func(_ string, pid int) bool {
		process, err := procfs.NewProc(pid)
		if err != nil {
			return true
		}
		stat, err := process.Stat()
		return err != nil || stat.State == "Z" && stat.NumThreads <= 1 || !slices.Contains(shims, stat.PPID)
	})
	return pids
}

// mark is a variable that containerd hands down to its shims and the runtime, and to no container.
func (d *Daemon) mark() string { return "BERTH_CONTAINERD=" + d.Dir }

// unstarted returns this daemon's containers that are still the runtime, and so have
// run nothing of a pod's. They have a root of their own, and may have lost their shim.
func (d *Daemon) unstarted() (pids []int) {
	all, _ := procfs.AllProcs()
	for _, p := range all {
		if argv, _ := p.CmdLine(); len(argv) == 0 || !strings.HasPrefix(argv[0], inside+"/bin/") {
			continue
		}
		if variables, _ := p.Environ(); slices.Contains(variables, d.mark()) {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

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
	var failures error
	for id, pid := range d.liveInitPIDs() {
		pids = append(pids, pid)
		// In the machine's PID namespace, the first process takes no other with it.
		if group, found := cgroup.OfContainer(id, pid); found {
			failures = errors.Join(failures, group.Kill())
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
	return errors.Join(failures, teardown.DetachBelow(filepath.Join(dir, "state")), namespace.Unshare(dir))
}
