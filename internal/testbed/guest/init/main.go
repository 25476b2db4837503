// Command init is the test guest's first process: it mounts the root and hands over to
// systemd, which runs it again to do what the host asks. It refuses to run anywhere else,
// and never stops the machine: the host does that.
package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed/guest/wire"
)

// installed is where guest.service finds this program.
const installed = "/usr/local/sbin/guest-init"

func main() {
	if len(os.Args) == 2 && os.Args[1] == "serve" && os.Getppid() == 1 && wire.InGuest() {
		fmt.Println(wire.Failed, serve())
		return
	}
	if err := checkGuest(); err != nil {
		fmt.Fprintln(os.Stderr, "init runs only in berth's test guest:", err)
		os.Exit(1)
	}
	fmt.Println(wire.Failed, boot())
}

// checkGuest fails unless this is the first process of the test guest.
func checkGuest() error {
	if os.Getpid() != 1 {
		return errors.New("this is not process 1")
	}
	// Only the guest's initramfs has this directory.
	const proc = "/guest-proc"
	if err := unix.Mount("proc", proc, "proc", 0, ""); err != nil {
		return fmt.Errorf("mount %s: %w", proc, err)
	}
	if !slices.Contains(wire.CommandLine(proc), wire.Marker) {
		return errors.New("the kernel command line lacks " + wire.Marker)
	}
	return nil
}

// boot leaves the initramfs for the root disk. It returns only if that fails.
func boot() error {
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
	if err := errors.Join(mount("devtmpfs", "/dev", "devtmpfs", ""), mount("/dev/vda", "/root", "ext4", "noinit_itable")); err != nil {
		return err
	}
	self, err := os.ReadFile("/init")
	if err == nil {
		err = errors.Join(os.Chdir("/root"), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), os.Chdir("/"), os.WriteFile(installed, self, 0o755))
	}
	if err != nil {
		return err
	}
	return unix.Exec("/usr/lib/systemd/systemd", []string{"/sbin/init"}, nil)
}

func mount(source, target, fstype, options string) error {
	if err := errors.Join(os.MkdirAll(target, 0o755), unix.Mount(source, target, fstype, 0, options)); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}
