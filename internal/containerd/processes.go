package containerd

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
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

// endOrphans kills the shims, and the containers not yet started, that containerd
// loses when it dies, or its disk is full, while making one. It fails, and kills none, while any container is left.
func (d *Daemon) endOrphans() error {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(filepath.Join(d.Dir, "state")))
	if err != nil {
		return err
	}
	if len(mounts) > 0 {
		return fmt.Errorf("containers are left: %s is still mounted", mounts[0].Mountpoint)
	}
	shims := d.processes(func(argv []string) bool { return strings.HasPrefix(filepath.Base(argv[0]), "containerd-shim") })
	var failures error
	for _, pid := range append(d.unstarted(), shims...) {
		if err := unix.Kill(pid, unix.SIGKILL); !errors.Is(err, unix.ESRCH) {
			failures = errors.Join(failures, err)
		}
	}
	return failures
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
