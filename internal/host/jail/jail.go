// Package jail starts programs in a mount namespace that has only the files that they need. It keeps
// a program from being led astray by a path, and does not confine one that is hostile and is root.
package jail

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/namespace"
)

// scaffold is where the new root is put together. Only the jail's thread sees it covered.
const scaffold = "/tmp"

// Bind shows one of the machine's files or directories in a jail.
type Bind struct {
	From, To string
	Writable bool
	// Optional says that the machine may lack it.
	Optional bool
}

// System is what programs need to be loaded, to look up names, and to check certificates.
func System() (binds []Bind) {
	for _, path := range []string{
		"/usr", "/bin", "/lib", "/lib64", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/ca-certificates", "/etc/crypto-policies",
		"/etc/hosts", "/etc/resolv.conf", "/etc/nsswitch.conf", "/etc/passwd", "/etc/ld.so.cache",
	} {
		binds = append(binds, Bind{From: path, To: path, Optional: true})
	}
	return append(binds, Bind{From: os.DevNull, To: os.DevNull, Writable: true})
}

// Jail is what a program sees.
type Jail struct {
	Hostname string
	Binds    []Bind
	// Mount, if set, mounts something more below root.
	Mount func(root string) error
}

// Run calls do on a thread that is in the jail, as are the programs that it starts. All else in the
// jail is in memory. Nothing that is mounted there shows outside, or outlasts that thread and those programs.
func (j Jail) Run(do func() error) error {
	return namespace.Disposable(func() error {
		if err := j.enter(); err != nil {
			return err
		}
		return do()
	})
}

func (j Jail) enter() error {
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWUTS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make the mounts private: %w", err)
	}
	// They are opened first, since the scaffold may cover them.
	sources := map[Bind]*os.File{}
	for _, b := range j.Binds {
		source, err := os.OpenFile(b.From, unix.O_PATH, 0)
		if b.Optional && errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		defer source.Close()
		sources[b] = source
	}
	if err := unix.Mount("jail", scaffold, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=0700"); err != nil {
		return fmt.Errorf("mount a root: %w", err)
	}
	for _, b := range j.Binds {
		if source := sources[b]; source != nil {
			if err := bind(source, filepath.Join(scaffold, b.To), b.Writable); err != nil {
				return fmt.Errorf("bind %s: %w", b.From, err)
			}
		}
	}
	if j.Mount != nil {
		if err := j.Mount(scaffold); err != nil {
			return err
		}
	}
	// Only pivot_root lets go of the machine's other mounts, whose volumes could not be detached otherwise.
	if err := errors.Join(unix.Sethostname([]byte(j.Hostname)), unix.Chdir(scaffold)); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	return errors.Join(unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/"))
}

func bind(source *os.File, target string, writable bool) error {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.MkdirAll(target, 0o700)
	} else if err = os.MkdirAll(filepath.Dir(target), 0o700); err == nil {
		err = os.WriteFile(target, nil, 0o600)
	}
	if err == nil {
		err = unix.Mount(files.ByDescriptor(int(source.Fd())), target, "", unix.MS_BIND, "")
	}
	if err != nil || writable {
		return err
	}
	return unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, "")
}
