package filesystem

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
)

// The ioctls FITRIM and FS_IOC_FIEMAP, and the flag of an extent that has never been written.
const (
	fitrim          = 0xc0185879
	fiemap          = 0xc020660b
	fiemapUnwritten = 0x800
)

// CheckScrub refuses a filesystem that Scrub cannot clean. btrfs keeps all of an extent while any part of that
// is in use, and does not say where the parts are that were preallocated and never written.
func CheckScrub(fsType string) error {
	if fsType != placement.Ext4 && fsType != placement.XFS {
		return fmt.Errorf("it is %s, so berth cannot tell which blocks it has written", fsType)
	}
	return nil
}

// Scrub makes holes of the blocks of an image file that its filesystem does not use, or has never written, since those
// may hold what was on a disk before. It mounts the image, and so replays its journal: give it only a copy.
func Scrub(ctx context.Context, fsType, path string) error {
	if err := CheckScrub(fsType); err != nil {
		return err
	}
	image, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer image.Close()
	// FITRIM passes over whatever is smaller than a block of the filesystem beneath.
	var beneath unix.Statfs_t
	if err := unix.Fstatfs(int(image.Fd()), &beneath); err != nil || beneath.Bsize > 4*units.Ki {
		return errors.Join(fmt.Errorf("the filesystem that has %s cannot make holes of 4Ki", path), err)
	}
	loop, err := blockdev.Machine.AttachLoop(&unix.LoopConfig{Fd: uint32(image.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}})
	if err != nil {
		return fmt.Errorf("attach %s to a loop device: %w", path, err)
	}
	defer loop.Close()
	// FITRIM may pass over the blocks that a replay has freed, until it is mounted again.
	var unwritten []blockdev.Span
	if err := whileMounted(ctx, fsType, loop.Name(), func(root *os.File) (err error) {
		unwritten, err = unwrittenSpans(ctx, root)
		return err
	}); err != nil {
		return err
	}
	if err := whileMounted(ctx, fsType, loop.Name(), func(root *os.File) error {
		all := struct{ start, length, least uint64 }{length: math.MaxUint64}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, root.Fd(), fitrim, uintptr(unsafe.Pointer(&all))); errno != 0 {
			return fmt.Errorf("discard its free blocks: %w", errno)
		}
		// One that has errors may call blocks free that are not.
		number, _ := blockdev.NumberAt(loop.Name())
		return Fault(blockdev.Node{Path: loop.Name(), Number: number})
	}); err != nil {
		return err
	}
	spare, err := spareSpans(ctx, fsType, image)
	if err != nil {
		return err
	}
	for _, span := range append(unwritten, spare...) {
		if span.Length <= 0 {
			continue
		}
		if err := unix.Fallocate(int(image.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, span.Offset, span.Length); err != nil {
			return files.PathError("punch a hole in", path, err)
		}
	}
	return image.Sync()
}

// whileMounted calls do with the root of a mount that has no path, so that nothing else can reach it, and it goes with this process.
func whileMounted(ctx context.Context, fsType, device string, do func(root *os.File) error) (err error) {
	defer func() { err = errors.Join(err, awaitUnmounted(ctx, device)) }()
	setup, err := unix.Fsopen(fsType, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(setup)
	option := map[string]string{placement.Ext4: "noinit_itable", placement.XFS: "nouuid"}[fsType]
	if err := errors.Join(unix.FsconfigSetString(setup, "source", device), unix.FsconfigSetFlag(setup, option), unix.FsconfigCreate(setup)); err != nil {
		return fmt.Errorf("the kernel refuses to mount it (%w), and dmesg says why", err)
	}
	mount, err := unix.Fsmount(setup, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NOEXEC|unix.MOUNT_ATTR_NOATIME)
	if err != nil {
		return os.NewSyscallError("fsmount", err)
	}
	defer unix.Close(mount)
	root, err := os.Open(files.ByDescriptor(mount))
	if err != nil {
		return err
	}
	defer root.Close()
	return do(root)
}

// unwrittenSpans returns the blocks that files have, and have never written.
func unwrittenSpans(ctx context.Context, root *os.File) (spans []blockdev.Span, _ error) {
	err := filepath.WalkDir(root.Name()+"/", func(path string, entry fs.DirEntry, err error) error {
		if err = errors.Join(err, ctx.Err()); err == nil && entry.Type().IsRegular() {
			spans, err = appendUnwritten(spans, path)
		}
		return err
	})
	return spans, err
}

func appendUnwritten(spans []blockdev.Span, path string) ([]blockdev.Span, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var query struct {
		start, length           uint64
		flags, mapped, count, _ uint32
		extents                 [64]struct {
			logical, physical, length, _, _ uint64
			flags, _, _, _                  uint32
		}
	}
	for query.count = uint32(len(query.extents)); ; {
		query.length = math.MaxUint64 - query.start
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), fiemap, uintptr(unsafe.Pointer(&query))); errno != 0 {
			return nil, files.PathError("list the extents of", path, errno)
		}
		for _, e := range query.extents[:query.mapped] {
			if query.start = e.logical + e.length; e.flags&fiemapUnwritten != 0 {
				spans = append(spans, blockdev.Span{Offset: int64(e.physical), Length: int64(e.length)})
			}
		}
		if query.mapped < query.count {
			return spans, nil
		}
	}
}

// awaitUnmounted allows for a child that was being forked, and has the mount's descriptor for a moment.
func awaitUnmounted(ctx context.Context, device string) error {
	for {
		f, err := os.OpenFile(device, os.O_RDONLY|unix.O_EXCL, 0)
		if err == nil {
			return f.Close()
		}
		if !errors.Is(err, unix.EBUSY) || async.Sleep(ctx, 5*time.Millisecond) != nil {
			return err
		}
	}
}
