package filesystem

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/placement"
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
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	var head [2048]byte
	if _, err := f.ReadAt(head[:], 0); err != nil {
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
	}
	return 0, fmt.Errorf("%s holds no %s filesystem", path, fsType)
}
