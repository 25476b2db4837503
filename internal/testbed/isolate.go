// Package testbed lets tests mount, attach loop devices and start runtimes
// without touching the machine. No product code imports it.
package testbed

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed/guest/wire"
)

// stageVariable tells a re-executed test binary which part it plays.
const stageVariable = "BERTH_TESTBED_STAGE"

// Main is the TestMain of every package that mounts or starts a runtime. It
// runs the tests in private mount, PID and network namespaces, where /run and
// /var/log are empty, and /sys/fs/cgroup and /proc/sys (but for its net directory) are
// read-only. A mount, loop device or process that outlives the tests fails them,
// and so does a data race in any program that they start, if it was built with -race.
// In the test guest, cgroups stay writable, and /run keeps what belongs to udev and lvm.
func Main(m *testing.M) { Run(m.Run) }

// Run is Main for a program that is not a test. It never returns.
func Run(body func() int) {
	var status int
	var err error
	switch os.Getenv(stageVariable) {
	case "":
		status, err = enter()
	case "init":
		status, err = supervise()
	default:
		status = body()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "testbed:", err)
		status = 1
	}
	os.Exit(status)
}

// Isolated reports whether this process runs inside the test bed.
func Isolated() bool { return os.Getenv(stageVariable) == "test" }

func again(stage string) (*exec.Cmd, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Env = append(os.Environ(), stageVariable+"="+stage)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd, nil
}

// enter starts the namespaces' first process, and cleans up after it.
func enter() (int, error) {
	if os.Geteuid() != 0 {
		return 1, errors.New("these tests mount filesystems: run them as root")
	}
	tmp, err := os.MkdirTemp("", "bt")
	if err != nil {
		return 1, err
	}
	// The namespace's mounts never show here, so this cannot delete through one.
	defer os.RemoveAll(tmp)
	if err := os.Chmod(tmp, 0o755); err != nil {
		return 1, err
	}
	cmd, err := again("init")
	if err != nil {
		return 1, err
	}
	path, err := offerRestic(tmp)
	if err != nil {
		return 1, err
	}
	cmd.Env = append(cmd.Env, "TMPDIR="+tmp, "GOTMPDIR="+tmp, path, logRacesTo(tmp))
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET,
		Pdeathsig:  syscall.SIGKILL,
	}
	runtime.LockOSThread()
	if err := cmd.Run(); cmd.ProcessState == nil {
		return 1, fmt.Errorf("make private namespaces: %w", err)
	}
	return cmd.ProcessState.ExitCode(), races(tmp)
}

// supervise is process 1: it reaps orphans while the tests run, then looks for leaks.
func supervise() (int, error) {
	if os.Getpid() != 1 {
		return 1, errors.New("not in a private PID namespace")
	}
	if err := errors.Join(shield(), raiseLoopback()); err != nil {
		return 1, err
	}
	cmd, err := again("test")
	if err != nil {
		return 1, err
	}
	if err := cmd.Start(); err != nil {
		return 1, err
	}
	var status unix.WaitStatus
	for pid := 0; pid != cmd.Process.Pid; {
		if pid, err = unix.Wait4(-1, &status, 0, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return 1, err
		}
	}
	leaks, err := Leaks(os.TempDir())
	if err == nil && len(leaks) > 0 {
		err = fmt.Errorf("the tests left behind:\n  %s", strings.Join(leaks, "\n  "))
	}
	return status.ExitStatus(), errors.Join(err, detachLoops(os.TempDir()))
}

// shield takes away this namespace's ways to change the machine.
func shield() error {
	for _, m := range []struct {
		source, target, fstype string
		flags                  uintptr
	}{
		{"", "/", "", unix.MS_REC | unix.MS_PRIVATE},
		{"proc", "/proc", "proc", 0},
		{"tmpfs", "/var/log", "tmpfs", 0},
		{"/proc/sys", "/proc/sys", "", unix.MS_BIND},
		{"/proc/sys/net", "/proc/sys/net", "", unix.MS_BIND},
		{"", "/proc/sys", "", unix.MS_BIND | unix.MS_REMOUNT | unix.MS_RDONLY},
	} {
		if err := unix.Mount(m.source, m.target, m.fstype, m.flags, ""); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	if wire.InGuest() {
		return emptyRun("udev", "lvm", "lock", "cryptsetup")
	}
	if err := emptyRun(); err != nil {
		return err
	}
	cgroups, err := mountinfo.GetMounts(mountinfo.PrefixFilter("/sys/fs/cgroup"))
	if err != nil {
		return err
	}
	for _, m := range cgroups {
		// MS_BIND keeps the change to this mount, away from the shared superblock.
		if err := unix.Mount("", m.Mountpoint, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""); err != nil {
			return fmt.Errorf("make %s read-only: %w", m.Mountpoint, err)
		}
	}
	return nil
}

// emptyRun hides all of /run but the named directories.
func emptyRun(keep ...string) error {
	old, err := os.Open("/run")
	if err != nil {
		return err
	}
	defer old.Close()
	err = unix.Mount("tmpfs", "/run", "tmpfs", 0, "")
	for _, name := range keep {
		source, target := fmt.Sprintf("/proc/self/fd/%d/%s", old.Fd(), name), "/run/"+name
		err = errors.Join(err, os.MkdirAll(source, 0o700), os.Mkdir(target, 0o755), unix.Mount(source, target, "", unix.MS_BIND, ""))
	}
	if err != nil {
		return fmt.Errorf("mount /run: %w", err)
	}
	return nil
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}
