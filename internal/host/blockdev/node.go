// Package blockdev works on block devices: it opens one exclusively, finds who
// uses it, guards its number, zeroes it, and takes down what was stacked on it. It never decides
// whether a disk may be written, and never trusts a path to name the right one.
//
// To erase a disk that a tenant has left: wait until [Host.Users] finds no
// process, call [Host.RemoveHolders], [Open] it, then [Device.Zero] and
// [Device.RereadPartitions]. The inventory package has the first three for a
// disk with all its paths, and checks the disk's identity as well.
package blockdev

import (
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Number is a device number.
type Number struct{ Major, Minor uint32 }

// ParseNumber reads "major:minor".
func ParseNumber(text string) (Number, error) {
	left, right, _ := strings.Cut(strings.TrimSpace(text), ":")
	major, majorErr := strconv.ParseUint(left, 10, 32)
	minor, minorErr := strconv.ParseUint(right, 10, 32)
	if majorErr != nil || minorErr != nil {
		return Number{}, fmt.Errorf("%q is not a device number", text)
	}
	return Number{uint32(major), uint32(minor)}, nil
}

func (n Number) String() string { return fmt.Sprintf("%d:%d", n.Major, n.Minor) }

// NumberAt returns the number of the block device that path leads to, if it
// leads to one. It asks nothing of a network or FUSE server, which may hang.
func NumberAt(path string) (Number, bool) {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat)
	return Number{stat.Rdev_major, stat.Rdev_minor}, err == nil && stat.Mode&unix.S_IFMT == unix.S_IFBLK
}

// Node is a block device as the kernel showed it at one moment. Nothing in it
// lasts across a reboot.
type Node struct {
	// Name is the kernel's name, as in /sys/class/block.
	Name string
	// Path is the device node.
	Path   string
	Number Number
	// Seq is the kernel's diskseq, which changes whenever the number comes to
	// mean another medium. It is 0 before Linux 5.15.
	Seq uint64
}

// Host says where the kernel's filesystems are mounted.
type Host struct{ Sys, Dev, Proc string }
