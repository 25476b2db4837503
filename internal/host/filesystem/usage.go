package filesystem

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
)

// Count is how much there is of bytes or inodes.
type Count struct{ Total, Used, Available int64 }

// Usage measures the mounted filesystem that holds path.
func Usage(path string) (bytes, inodes Count, err error) {
	var s unix.Statfs_t
	if err := unix.Statfs(path, &s); err != nil {
		return bytes, inodes, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	bytes = Count{Total: int64(s.Blocks) * s.Frsize, Used: int64(s.Blocks-s.Bfree) * s.Frsize, Available: int64(s.Bavail) * s.Frsize}
	inodes = Count{Total: int64(s.Files), Used: int64(s.Files - s.Ffree), Available: int64(s.Ffree)}
	return bytes, inodes, nil
}

// UsedAtRest reads from its superblock how many bytes a filesystem had in use
// when it was last unmounted.
func UsedAtRest(fsType, path string) (int64, error) {
	var offset int64
	if fsType == placement.Btrfs {
		offset = btrfsPrimary
	}
	head, err := files.ReadAt(path, offset, 2048)
	if err != nil {
		return 0, err
	}
	le, be, ext := binary.LittleEndian, binary.BigEndian, head[1024:]
	switch {
	case fsType == placement.Ext4 && le.Uint16(ext[0x38:]) == 0xef53:
		split := func(low, high int) int64 { return int64(le.Uint32(ext[low:])) | int64(le.Uint32(ext[high:]))<<32 }
		total, free, overhead := split(0x04, 0x150), split(0x0c, 0x158), int64(le.Uint32(ext[0x248:]))
		return (total - free - overhead) * 1024 << le.Uint32(ext[0x18:]), nil
	case fsType == placement.XFS && string(head[:4]) == "XFSB":
		total, free, log := int64(be.Uint64(head[8:])), int64(be.Uint64(head[144:])), int64(be.Uint32(head[96:]))
		return (total - free - log) * int64(be.Uint32(head[4:])), nil
	case fsType == placement.Btrfs && string(head[0x40:0x48]) == "_BHRfS_M":
		return int64(le.Uint64(head[0x78:])), nil
	}
	return 0, fmt.Errorf("%s holds no %s filesystem", path, fsType)
}

// Fault says whether the kernel has found errors in a device's mounted
// filesystem, or has shut it down.
func Fault(device blockdev.Node) error {
	if count := files.Text("/sys/fs/ext4", blockdev.Machine.Name(device.Number), "errors_count"); count != "" && count != "0" {
		return fmt.Errorf("its filesystem has had %s errors since it was last checked", count)
	}
	// ext4 lists its own options, so a sound one needs no look at every mount.
	if options := strings.Fields(files.Text("/proc/fs/ext4", blockdev.Machine.Name(device.Number), "options")); len(options) > 0 && !unwritable(options) {
		return nil
	}
	table, err := ReadTable()
	if err != nil {
		return err
	}
	paths := table.Reachable(device)
	for _, m := range table {
		if !slices.Contains(paths, m.Mountpoint) {
			continue
		}
		if _, err := os.Stat(m.Mountpoint); errors.Is(err, unix.EIO) {
			return errors.New("the kernel has shut its filesystem down")
		}
		if strings.HasPrefix(m.Options, "rw") && unwritable(strings.Split(m.VFSOptions, ",")) {
			return errors.New("the kernel has stopped writing to its filesystem")
		}
	}
	return nil
}

// unwritable takes the options of a filesystem as a whole.
func unwritable(options []string) bool {
	return options[0] == "ro" || slices.Contains(options, "emergency_ro") || slices.Contains(options, "shutdown")
}

// Made says whether mkfs has run to its end on a device that held zeros.
func Made(fsType, path string) bool {
	if _, err := UsedAtRest(fsType, path); err != nil || fsType != placement.XFS {
		return err == nil
	}
	// mkfs.xfs alone writes its superblock first, with a flag that it clears last.
	const inProgress = 126
	flag, err := files.ReadAt(path, inProgress, 1)
	return err == nil && flag[0] == 0
}
