// Command init is the test guest's first process: it mounts the root, loads the
// drivers and runs what the host asks for. It refuses to run anywhere else, and
// never stops the machine: the host does that.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed/guest/wire"
)

func main() {
	if len(os.Args) == 2 && os.Args[1] == "serve" && os.Getppid() == 1 && wire.InGuest() {
		fmt.Println(wire.Failed, serve())
		return
	}
	parameters, err := guestParameters()
	if err != nil {
		fmt.Fprintln(os.Stderr, "init runs only in berth's test guest:", err)
		os.Exit(1)
	}
	if err := boot(parameters); err != nil {
		fmt.Println(wire.Failed, err)
	}
	for {
		if _, err := unix.Wait4(-1, nil, 0, nil); errors.Is(err, unix.ECHILD) {
			time.Sleep(time.Second)
		}
	}
}

// guestParameters returns the kernel's parameters, or an error unless this is
// the first process of the test guest.
func guestParameters() ([]string, error) {
	if os.Getpid() != 1 {
		return nil, errors.New("this is not process 1")
	}
	// Only the guest's initramfs has this directory.
	const proc = "/guest-proc"
	if err := unix.Mount("proc", proc, "proc", 0, ""); err != nil {
		return nil, fmt.Errorf("mount %s: %w", proc, err)
	}
	parameters := wire.CommandLine(proc)
	if !slices.Contains(parameters, wire.Marker) {
		return nil, errors.New("the kernel command line lacks " + wire.Marker)
	}
	return parameters, nil
}

func boot(parameters []string) error {
	if err := enterRoot(); err != nil {
		return err
	}
	if err := errors.Join(os.Setenv("PATH", "/usr/sbin:/usr/bin"), os.Setenv("HOME", "/root"), unix.Sethostname([]byte("guest"))); err != nil {
		return err
	}
	err := mountAll(
		mount{"proc", "/proc", "proc", ""}, mount{"sysfs", "/sys", "sysfs", ""}, mount{"devtmpfs", "/dev", "devtmpfs", ""},
		mount{"devpts", "/dev/pts", "devpts", "ptmxmode=666"}, mount{"tmpfs", "/dev/shm", "tmpfs", ""},
		mount{"tmpfs", "/run", "tmpfs", ""}, mount{"cgroup2", "/sys/fs/cgroup", "cgroup2", ""},
	)
	if err != nil {
		return err
	}
	if err := prepare(); err != nil {
		return err
	}
	const share = "trans=virtio,version=9p2000.L,msize=524288,cache="
	mounts := []mount{{"/dev/vdb", wire.StateDir, "ext4", ""}, {"shared", wire.SharedDir, "9p", share + "mmap"}}
	for _, parameter := range parameters {
		if checkout, ok := strings.CutPrefix(parameter, wire.CheckoutParameter); ok {
			mounts = append(mounts, mount{"checkout", checkout, "9p", share + "loose"})
		}
	}
	if err := errors.Join(mountAll(mounts...), unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, "")); err != nil {
		return err
	}
	// A child serves, so that reaping orphans here takes no exit status from it.
	server := exec.Command("/proc/self/exe", "serve")
	server.Stdout, server.Stderr = os.Stdout, os.Stderr
	return server.Start()
}

// enterRoot leaves the initramfs for the root disk.
func enterRoot() error {
	modules, _ := filepath.Glob("/modules/*.ko") // The pattern is valid.
	for _, path := range modules {
		image, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(image, "")
		}
		// ENODEV is a driver for a processor feature that is not emulated.
		if err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("load %s: %w", path, err)
		}
	}
	if err := mountAll(mount{"devtmpfs", "/dev", "devtmpfs", ""}, mount{"/dev/vda", "/root", "ext4", "noinit_itable"}); err != nil {
		return err
	}
	return errors.Join(os.Chdir("/root"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), os.Chdir("/"))
}

// prepare does what udev and the boot scripts would.
func prepare() error {
	for _, command := range []string{
		"modprobe -a virtio_net virtio_scsi sd_mod nvme 9pnet_virtio 9p dm_mod loop fuse",
		"busybox ip link set lo up",
		"busybox ip address add " + wire.Address + "/24 dev eth0",
		"busybox ip link set eth0 up",
		"busybox ip route add default via " + wire.Gateway,
	} {
		args := strings.Fields(command)
		if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s", command, err, out)
		}
	}
	return errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"), os.Symlink("fd/0", "/dev/stdin"), os.Symlink("fd/1", "/dev/stdout"), os.Symlink("fd/2", "/dev/stderr"),
		os.WriteFile("/sys/fs/cgroup/cgroup.subtree_control", []byte("+cpu +cpuset +io +memory +pids"), 0),
	)
}

type mount struct{ source, target, fstype, options string }

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := errors.Join(os.MkdirAll(m.target, 0o755), unix.Mount(m.source, m.target, m.fstype, 0, m.options)); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	return nil
}
