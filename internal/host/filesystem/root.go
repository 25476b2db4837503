package filesystem

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

// ErrUnmounted means that this mount namespace does not show a device's filesystem.
var ErrUnmounted = errors.New("not mounted")

// Root is an open directory of a mounted filesystem, proven to be on one device.
type Root struct {
	directory *os.File
	device    blockdev.Node
}

// OpenRoot opens the device's filesystem, by a writable mount if there is one.
// It fails with ErrUnmounted.
func OpenRoot(device blockdev.Node) (*Root, error) {
	table, err := ReadTable()
	if err != nil {
		return nil, err
	}
	for _, mustWrite := range []bool{true, false} {
		for _, path := range table.Reachable(device) {
			if mustWrite && errors.Is(unix.Access(path, unix.W_OK), unix.EROFS) {
				continue
			}
			directory, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
			if err != nil {
				continue
			}
			// The path may lead elsewhere by now, even to the node's own filesystem.
			if number, err := deviceOf(directory); err == nil && number == device.Number {
				return &Root{directory, device}, nil
			}
			_ = directory.Close() // It was only read.
		}
	}
	return nil, fmt.Errorf("%s is %w", device.Path, ErrUnmounted)
}

// Close lets the filesystem be unmounted again.
func (r *Root) Close() error { return r.directory.Close() }

// PermitAll lets any user write in a filesystem that is as mkfs left it, durably. It leaves any other alone.
func (r *Root) PermitAll() error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(r.directory.Fd()), &stat); err != nil {
		return &fs.PathError{Op: "stat", Path: r.directory.Name(), Err: err}
	}
	names, err := r.directory.Readdirnames(2)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	empty := len(names) == 0 || slices.Equal(names, []string{"lost+found"})
	if empty && stat.Uid == 0 && stat.Mode&^unix.S_IFMT == 0o755 {
		if err := r.directory.Chmod(0o777); err != nil {
			return err
		}
	}
	return r.directory.Sync()
}

// deviceOf returns the device that holds an open file.
func deviceOf(f *os.File) (blockdev.Number, error) {
	var stat unix.Stat_t
	var info unix.Statfs_t
	if err := errors.Join(unix.Fstat(int(f.Fd()), &stat), unix.Fstatfs(int(f.Fd()), &info)); err != nil {
		return blockdev.Number{}, &fs.PathError{Op: "stat", Path: f.Name(), Err: err}
	}
	if uint32(info.Type) == unix.BTRFS_SUPER_MAGIC {
		return btrfsDevice(f)
	}
	return blockdev.Number{Major: unix.Major(stat.Dev), Minor: unix.Minor(stat.Dev)}, nil
}

// btrfsDevice returns the zero Number for a filesystem that has several devices.
func btrfsDevice(f *os.File) (blockdev.Number, error) {
	const fsInfo = 0x8400941f // BTRFS_IOC_FS_INFO
	var info [1024]byte
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), fsInfo, uintptr(unsafe.Pointer(&info))); errno != 0 {
		return blockdev.Number{}, &fs.PathError{Op: "identify", Path: f.Name(), Err: errno}
	}
	id := info[16:32]
	devices, err := filepath.Glob(fmt.Sprintf("/sys/fs/btrfs/%x-%x-%x-%x-%x/devices/*/dev", id[:4], id[4:6], id[6:8], id[8:10], id[10:]))
	if len(devices) != 1 {
		return blockdev.Number{}, err
	}
	return blockdev.ParseNumber(files.Text(devices[0]))
}
