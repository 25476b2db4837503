// Package doctor says whether a machine has what berth needs, and how to get
// what it lacks. It changes nothing.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/driver/fuse"
	"berth.io/berth/internal/host/apparmor"
	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/host/restic"
)

// Purpose is what a prerequisite is needed for.
type Purpose string

// The purposes. A node needs those of Containerd unless it is given a runtime.
const (
	Pods       Purpose = "pods"
	Containerd Purpose = "berth's own containerd"
	Bridge     Purpose = "--network bridge"
	Limits     Purpose = "resource limits"
	Profiles   Purpose = "AppArmor profiles"
	NFS        Purpose = "NFS volumes"
	Volumes    Purpose = "volumes"
	XFS        Purpose = "XFS volumes"
	Btrfs      Purpose = "btrfs volumes"
	Snapshots  Purpose = "snapshots"
	Backups    Purpose = "backups"
	SFTP       Purpose = "backups over SFTP"
	Encryption Purpose = "encrypted volumes"
	Disks      Purpose = "whole disks"
	LVM        Purpose = "lvm pools"
	Health     Purpose = "SMART health"
	FUSE       Purpose = "FUSE"
)

// Check is one prerequisite.
type Check struct {
	Name      string  `json:"name"`
	NeededFor Purpose `json:"neededFor"`
	OK        bool    `json:"ok"`
	// Detail is what was found, or else the fault and its fix.
	Detail string `json:"detail"`
}

// Examine checks every prerequisite of a node at root.
func Examine(root string) (checks []Check) {
	add := func(name string, purpose Purpose, look func() (string, error)) {
		detail, err := look()
		if err != nil {
			detail = err.Error()
		}
		checks = append(checks, Check{name, purpose, err == nil, detail})
	}
	installed := func(name string, purpose Purpose, debianPackage string) {
		add(name, purpose, func() (string, error) {
			path, err := command.Find(name)
			if err != nil {
				return "", fmt.Errorf("not found; install the package %s", debianPackage)
			}
			return path, nil
		})
	}
	add("user", Pods, superuser)
	add("kernel", Pods, kernel)
	add("root directory", Pods, func() (string, error) { return filesystem(root) })
	installed("containerd", Containerd, "containerd")
	installed("containerd-shim-runc-v2", Containerd, "containerd")
	installed("ctr", Containerd, "containerd")
	installed("crun", Containerd, "crun")
	installed("catatonit", Containerd, "catatonit")
	add("CNI plugins", Containerd, containerd.PluginDirectory)
	installed("iptables", Bridge, "iptables")
	add("cgroups", Limits, func() (string, error) { return "cgroup v2", cgroup.Usable() })
	add("AppArmor", Profiles, func() (string, error) { return "enabled", apparmor.Usable() })
	add("loop devices", Volumes, func() (string, error) { return device("/dev/loop-control", "loop") })
	installed("mkfs.ext4", Volumes, "e2fsprogs")
	installed("mkfs.xfs", XFS, "xfsprogs")
	installed("mkfs.btrfs", Btrfs, "btrfs-progs")
	installed("mount.nfs", NFS, "nfs-common")
	installed("fsfreeze", Snapshots, "util-linux")
	add("restic", Backups, func() (string, error) {
		path, release, err := restic.Find(context.Background())
		return path + " " + release, err
	})
	installed("ssh", SFTP, "openssh-client")
	installed("cryptsetup", Encryption, "cryptsetup-bin")
	installed("lvm", LVM, "lvm2")
	installed("thin_check", LVM, "thin-provisioning-tools")
	add("device-mapper", LVM, func() (string, error) { return "present", lvm2.Tool{}.CheckDriver() })
	installed("wipefs", Disks, "util-linux")
	installed("smartctl", Health, "smartmontools")
	add("FUSE", FUSE, func() (string, error) { return device("/dev/fuse", "fuse") })
	add("berth-fusermount", FUSE, fuse.FindProgram)
	return checks
}

// Require returns what is missing for these purposes, as one error.
func Require(checks []Check, purposes ...Purpose) (err error) {
	for _, c := range checks {
		if !c.OK && slices.Contains(purposes, c.NeededFor) {
			err = errors.Join(err, fmt.Errorf("%s: %s", c.Name, c.Detail))
		}
	}
	return err
}

func superuser() (string, error) {
	if os.Geteuid() != 0 {
		return "", errors.New("not root; use sudo")
	}
	return "root", nil
}

func kernel() (string, error) {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return "", err
	}
	release := unix.ByteSliceToString(name.Release[:])
	if v, err := version.ParseGeneric(release); err == nil && v.LessThan(version.MajorMinor(5, 10)) {
		return "", fmt.Errorf("this is Linux %s; use 5.10 or later", release)
	}
	return "Linux " + release, nil
}

// filesystem looks at the one that holds root, or will.
func filesystem(root string) (string, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(root+"/", &stat)
	for dir := root; errors.Is(err, fs.ErrNotExist) && dir != "/"; {
		dir = filepath.Dir(dir)
		err = unix.Statfs(dir, &stat)
	}
	switch {
	case err != nil:
		return "", fmt.Errorf("%s: %w", root, err)
	case stat.Flags&unix.ST_RDONLY != 0:
		return "", fmt.Errorf("%s is read-only; use another --root", root)
	case stat.Flags&unix.ST_NOEXEC != 0:
		return "", fmt.Errorf("%s is mounted noexec, so containers could not run from it; use another --root", root)
	case stat.Type == unix.OVERLAYFS_SUPER_MAGIC || stat.Type == unix.NFS_SUPER_MAGIC:
		return "", fmt.Errorf("%s is on overlayfs or NFS, which cannot hold containers' files; use a --root on ext4, XFS or btrfs", root)
	case strings.ContainsAny(root, "\n\r"):
		return "", fmt.Errorf("%q has a line break; use another --root", root)
	}
	return fmt.Sprintf("%s, with %s free", root, units.Bytes(int64(stat.Bavail)*stat.Bsize)), nil
}

func device(path, module string) (string, error) {
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("%s is missing; run modprobe %s", path, module)
	}
	return path, nil
}
