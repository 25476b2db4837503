package containerd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/apparmor"
	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/host/namespace"
)

// inside is where containerd sees its directory. Version 1.6 hard-codes this
// path for its shims, and a short fixed one keeps any root out of its socket
// addresses, mount options and configuration.
const inside = "/run/containerd"

// umask is containerd's, whatever ours is. It shapes a container's root directory, its resolv.conf and its mount points.
const umask = 0o022

// maxLog is the size past which a start sets containerd's log aside.
const maxLog = 10 << 20

// launch starts containerd in a mount namespace of its own, and returns its id.
func (d *Daemon) launch() (int, error) {
	binary, err := command.Find("containerd")
	if err != nil {
		return 0, err
	}
	if info, err := os.Stat(d.logPath()); err == nil && info.Size() > maxLog {
		if err := os.Rename(d.logPath(), d.logPath()+".1"); err != nil {
			return 0, err
		}
	}
	log, err := os.OpenFile(d.logPath(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return 0, err
	}
	defer log.Close()

	if err := d.shareNetworkNamespaces(); err != nil {
		return 0, err
	}

	d.openSandboxFiles()
	if err := apparmor.Usable(); errors.Is(err, apparmor.ErrNoParser) {
		d.Log.Warn("containers get no AppArmor profile", "because", err)
	}

	cmd := exec.Command(binary, "--config", inside+"/config.toml")
	cmd.Dir = "/"
	cmd.Stdout, cmd.Stderr = log, log
	cmd.Env = append(environment(), d.mark(), "PATH="+filepath.Dir(binary)+":"+os.Getenv("PATH")+":/usr/sbin:/sbin")
	// Its own session keeps a Ctrl-C from reaching it before the pods have stopped.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}

	if err := namespace.InCopy(d.mountOwn, func() error {
		unix.Umask(umask) // A thread with a mount namespace of its own has its own umask too.
		return cmd.Start()
	}); err != nil {
		return 0, err
	}
	go func() { _ = cmd.Wait() }() // Reaps it. The exit itself is seen through a pidfd.
	return cmd.Process.Pid, nil
}

// openSandboxFiles lets any user of a pod read the files in its /etc that a containerd with another umask made.
func (d *Daemon) openSandboxFiles() {
	for _, id := range d.sandboxIDs() {
		for _, name := range []string{"hostname", "hosts", "resolv.conf"} {
			path := filepath.Join(d.sandboxDir(), id, name)
			if info, err := os.Lstat(path); err == nil && info.Mode() != 0o644 && info.Mode()|0o644 == 0o644 {
				_ = os.Chmod(path, 0o644) // The pod is no worse off if this fails.
			}
		}
	}
}

// environment is ours without what would tie containerd to our service manager.
func environment() []string {
	return slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "NOTIFY_SOCKET=") || strings.HasPrefix(v, "XDG_RUNTIME_DIR=")
	})
}

// mountOwn makes the directory appear at inside, and hides cgroups unless they are to be used.
func (d *Daemon) mountOwn() error {
	if err := os.MkdirAll(inside, 0o711); err != nil {
		return err
	}
	target, err := filepath.EvalSymlinks(inside)
	if err != nil {
		return err
	}
	if !d.Cgroups {
		if err := namespace.MountPrivately("tmpfs", cgroup.Root, "tmpfs", unix.MS_RDONLY); err != nil {
			return err
		}
	}
	return namespace.MountPrivately(d.Dir, target, "", unix.MS_BIND|unix.MS_REC)
}

// runningPID finds the containerd that was launched for this directory, even
// one that is not listening yet.
func (d *Daemon) runningPID() (int, bool) {
	pids := d.processes(func(argv []string) bool { return len(argv) == 3 && argv[2] == inside+"/config.toml" })
	if len(pids) == 0 {
		return 0, false
	}
	return pids[0], true
}

// lastLogLine returns the last line of containerd's log, and where the rest is.
func (d *Daemon) lastLogLine() string {
	log, _ := os.ReadFile(d.logPath())
	log = bytes.TrimSpace(log)
	return fmt.Sprintf("%s (see %s)", log[bytes.LastIndexByte(log, '\n')+1:], d.logPath())
}

// EmptyLog frees the space that the log of dir's containerd takes, as far as it can.
func EmptyLog(dir string) {
	log := (&Daemon{Config: Config{Dir: dir}}).logPath()
	_, _ = os.Truncate(log, 0), os.Remove(log+".1") // Either may be missing.
}

// A containerd that starts on a full disk leaves out the containers whose status it
// cannot rewrite, and serves the rest. A kubelet would start those a second time, or
// give their disks away. So the kubelet's socket leads only to one that lists them all.

// Socket is the path of the CRI endpoint.
func (d *Daemon) Socket() string { return filepath.Join(d.Dir, "cri.sock") }

// ownSocket is where containerd listens.
func (d *Daemon) ownSocket() string { return filepath.Join(d.Dir, "containerd.sock") }

// offerIfComplete makes Socket lead to containerd, or else ends it.
func (d *Daemon) offerIfComplete(ctx context.Context, client runtimeapi.RuntimeServiceClient) error {
	switch id, err := d.unlisted(ctx, client); {
	case err != nil:
		return err
	case id != "":
		return errors.Join(fmt.Errorf("containerd could not load container %.12s, as when its disk is full (see %s)", id, d.logPath()),
			files.Remove(d.Socket()), d.process.Signal(unix.SIGKILL), d.process.Wait(ctx))
	}
	if err := os.Symlink(filepath.Base(d.ownSocket()), d.Socket()); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// unlisted returns a container that may be running, and that CRI does not list.
func (d *Daemon) unlisted(ctx context.Context, client runtimeapi.RuntimeServiceClient) (id string, _ error) {
	stored, err := files.Names(filepath.Join(d.Dir, "root", criContainers))
	if files.IgnoreMissing(err) != nil {
		return "", err
	}
	reply, err := client.ListContainers(ctx, new(runtimeapi.ListContainersRequest))
	if err != nil {
		return "", err
	}
	for _, id := range stored {
		if !slices.ContainsFunc(reply.GetContainers(), func(c *runtimeapi.Container) bool { return c.GetId() == id }) && files.Exists(d.bundles(), id) {
			return id, nil
		}
	}
	return "", nil
}
