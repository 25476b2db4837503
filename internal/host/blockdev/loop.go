package blockdev

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

const (
	loopMajor = 7
	// attachAttempts bounds the races lost to others who want a free loop device.
	attachAttempts = 200
)

// Machine is the Host that this process runs on.
var Machine = Host{Sys: "/sys", Dev: "/dev", Proc: "/proc"}

// AttachLoop configures a free loop device, and returns it open for reading.
func (h Host) AttachLoop(config *unix.LoopConfig) (*os.File, error) {
	control, err := h.openLoopControl()
	if err != nil {
		return nil, err
	}
	defer control.Close()
	for attempt := 1; ; attempt++ {
		index, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, err
		}
		device, err := h.configureLoop(fmt.Sprintf("loop%d", index), config)
		if attempt == attachAttempts || !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) {
			return device, err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func (h Host) configureLoop(name string, config *unix.LoopConfig) (*os.File, error) {
	device, err := h.OpenNode(name, os.O_RDWR)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	if err := unix.IoctlLoopConfigure(int(device.Fd()), config); err != nil {
		return nil, err
	}
	// Some kernels refuse to mount a device that is open for writing.
	return os.Open(device.Name())
}

// OpenNode opens the block device that has a kernel name. It makes the node if
// it has to: a container's /dev is often a static copy.
func (h Host) OpenNode(name string, flags int) (*os.File, error) {
	// The kernel writes "!" for the slash in names such as cciss/c0d0.
	node := filepath.Join(h.Dev, strings.ReplaceAll(name, "!", "/"))
	device, err := os.OpenFile(node, flags, 0)
	if !errors.Is(err, fs.ErrNotExist) {
		return device, err
	}
	number, missing := ParseNumber(files.Text(h.sysDir(name), "dev"))
	if missing != nil {
		return nil, err
	}
	if err := unix.Mknod(node, unix.S_IFBLK|0o600, int(number.dev())); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, &fs.PathError{Op: "mknod", Path: node, Err: err}
	}
	return os.OpenFile(node, flags, 0)
}

// Name returns the kernel's name for the block device that has a number, or "" if none has.
func (h Host) Name(number Number) string {
	target, err := os.Readlink(filepath.Join(h.Sys, "dev/block", number.String()))
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}

// HasMedium says whether anything can be read through the number at present.
func (h Host) HasMedium(number Number) bool {
	size := files.Text(filepath.Join(h.Sys, "dev/block", number.String()), "size")
	return size != "" && size != "0"
}

// Vacant says whether the number is that of a loop device which anyone may attach.
func (h Host) Vacant(number Number) bool {
	name := h.Name(number)
	return number.Major == loopMajor && name != "" && files.Text(h.sysDir(name), "partition") == "" && !h.bound(name)
}

// BackingDevice returns the block device beneath a loop device, if it is over
// one. The path that sysfs shows proves little: it may be a container's, deleted,
// or an empty file over which a kubelet bound the node. So the loop device itself
// is asked, unless that path is a file large enough to back it.
func (h Host) BackingDevice(loop string) (Number, bool) {
	dir := h.sysDir(loop)
	file := files.Text(dir, "loop/backing_file")
	if file == "" {
		return Number{}, false
	}
	var stat unix.Statx_t
	sectors, _ := strconv.ParseUint(files.Text(dir, "size"), 10, 64)
	err := unix.Statx(unix.AT_FDCWD, file, unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE|unix.STATX_SIZE, &stat)
	if err == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Size > 0 && stat.Size/512 >= sectors {
		return Number{}, false
	}
	device, err := os.Open(filepath.Join(h.Dev, loop))
	if err != nil {
		return NumberAt(file)
	}
	defer device.Close()
	status, err := unix.IoctlLoopGetStatus64(int(device.Fd()))
	if err != nil {
		return NumberAt(file)
	}
	return numberOf(status.Rdevice), status.Rdevice != 0
}

// LoopsOver returns the kernel names of the loop devices that rest directly on
// one of the devices, guards included.
func (h Host) LoopsOver(numbers map[Number]bool) (loops []string, err error) {
	names, err := h.loops()
	for _, name := range names {
		guard, backed := h.guardAt(name)
		number := guard.Number
		if !backed {
			number, backed = h.BackingDevice(name)
		}
		if backed && numbers[number] {
			loops = append(loops, name)
		}
	}
	return loops, err
}

func (h Host) loops() ([]string, error) {
	names, err := files.Names(h.sysDir(""))
	return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, "loop") }), err
}

func numberOf(dev uint64) Number { return Number{unix.Major(dev), unix.Minor(dev)} }

func (n Number) dev() uint64 { return unix.Mkdev(n.Major, n.Minor) }
