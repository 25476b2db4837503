package file

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/storage/ledger"
)

// These are from linux/fiemap.h, which x/sys lacks.
const (
	fiemapRequest = 0xc020660b
	extentShared  = 0x2000
)

type fiemap struct {
	start, length           uint64
	flags, mapped, count, _ uint32
	extents                 [256]struct {
		logical, physical, length uint64
		_                         [2]uint64
		flags                     uint32
		_                         [3]uint32
	}
}

// sharedBytes returns how much of a file lies in blocks that another file has too.
func sharedBytes(f *os.File) (shared int64, _ error) {
	var m fiemap
	for {
		m.length, m.flags, m.count = math.MaxInt64-m.start, 0, uint32(len(m.extents))
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), fiemapRequest, uintptr(unsafe.Pointer(&m))); errno != 0 {
			return 0, fmt.Errorf("map the blocks of %s: %w", f.Name(), errno)
		}
		if m.mapped == 0 {
			return shared, nil
		}
		for _, extent := range m.extents[:m.mapped] {
			if m.start = extent.logical + extent.length; extent.flags&extentShared != 0 {
				shared += int64(extent.length)
			}
		}
	}
}

// These are from linux/fs.h, which x/sys lacks.
const (
	getAttributes = 0x801c581f
	setAttributes = 0x401c5820
	hasCopyHint   = 0x10000
)

// unshareByBlock keeps XFS from setting aside 128 KiB for each block that it unshares, where it lets itself be told.
func unshareByBlock(f *os.File) {
	var attributes struct {
		flags, _, _, _, copyHintBytes uint32
		_                             [8]byte
	}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), getAttributes, uintptr(unsafe.Pointer(&attributes))); errno == 0 && magicOf(filepath.Dir(f.Name())) == unix.XFS_SUPER_MAGIC {
		attributes.flags, attributes.copyHintBytes = attributes.flags|hasCopyHint, largeSector
		_, _, _ = unix.Syscall(unix.SYS_IOCTL, f.Fd(), setAttributes, uintptr(unsafe.Pointer(&attributes))) // XFS takes those blocks back in time.
	}
}

// unshareImage gives an image on XFS its own blocks again where another program has made reflinks
// to them, as cp does. It changes no data, and does not begin if it would fill the filesystem.
func (b images) unshareImage(ctx context.Context, v ledger.Volume) error {
	if magicOf(v.Directory) != unix.XFS_SUPER_MAGIC {
		return nil
	}
	if err := b.prove(v); err != nil {
		return err
	}
	f, err := os.OpenFile(imagePath(v), os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	var usage unix.Statfs_t
	shared, err := sharedBytes(f)
	switch err = errors.Join(err, unix.Fstatfs(int(f.Fd()), &usage)); {
	case err != nil:
		return err
	case shared == 0:
		// Any unsharing makes XFS forget that the file once had reflinks. Until
		// then it asks for whole blocks, and a loop device with smaller sectors loses direct I/O.
		return unshare(ctx, f, blockdev.Span{Length: largeSector}, func(int64, int64) {})
	case shared > int64(usage.Bavail)*usage.Bsize-headroom:
		return fmt.Errorf("%s shares %s with a copy, and its filesystem has no space for both: move the copy elsewhere", f.Name(), units.Bytes(shared))
	}
	return unshare(ctx, f, blockdev.Span{Length: v.SizeBytes}, func(int64, int64) {})
}
