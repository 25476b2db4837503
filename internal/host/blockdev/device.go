package blockdev

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

var (
	// ErrBusy means that a mount, a holder or another exclusive open has the device.
	ErrBusy = errors.New("in exclusive use by a mount, a stacked device or a program")
	// ErrChanged means that a path no longer leads to the disk that was meant.
	ErrChanged = errors.New("no longer the same disk")
)

// Access says what an open device may be used for.
type Access int

// The kinds of access. Closing a device that was open for writing makes udev probe it.
const (
	ReadOnly  Access = unix.O_RDONLY
	ReadWrite Access = unix.O_RDWR
)

// Device is a block device that is open exclusively: nothing can mount it,
// stack on it or open it exclusively. Plain opens still succeed.
type Device struct {
	file *os.File
	// paths has file first.
	paths   []*os.File
	witness witness
	size    int64
	sector  int64
}

// Open claims the device, and any other paths to the same medium, which it never
// writes through. It fails with ErrBusy or ErrChanged, among other errors.
func Open(node Node, access Access, otherPaths ...Node) (*Device, error) {
	witness, err := newWitness()
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", node.Path, err)
	}
	d := &Device{witness: witness}
	for _, path := range append([]Node{node}, otherPaths...) {
		file, err := claim(path, access)
		if err != nil {
			return nil, errors.Join(err, d.Close())
		}
		d.paths, access = append(d.paths, file), ReadOnly
	}
	d.file = d.paths[0]
	var size uint64
	var sector int32
	if err := errors.Join(ioctl(d.file, unix.BLKGETSIZE64, &size), ioctl(d.file, unix.BLKSSZGET, &sector)); err != nil {
		return nil, errors.Join(fmt.Errorf("measure %s: %w", node.Path, err), d.Close())
	}
	if size == 0 {
		return nil, errors.Join(fmt.Errorf("%s has no medium, so it is %w", node.Path, ErrChanged), d.Close())
	}
	d.sector = int64(sector)
	d.size = int64(size) / d.sector * d.sector
	return d, nil
}

func claim(node Node, access Access) (*os.File, error) {
	// Opening some other kind of node, such as a watchdog, has effects of its own.
	if _, err := os.Stat(node.Path); err != nil {
		return nil, err
	}
	if number, ok := NumberAt(node.Path); !ok || number != node.Number {
		return nil, fmt.Errorf("%s is not block device %v, so it is %w", node.Path, node.Number, ErrChanged)
	}
	// Look before claiming: a claim on a disk that has since taken this name
	// would fail its owner's mount. While this is open, the name cannot move.
	held, err := os.OpenFile(node.Path, unix.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer held.Close()
	if err := verify(held, node); err != nil {
		return nil, err
	}
	// Others' claims can be fleeting: udev's helpers, or a child between fork and exec.
	for pause := 2 * time.Millisecond; ; pause *= 2 {
		file, err := os.OpenFile(node.Path, int(access)|unix.O_EXCL|unix.O_DIRECT, 0)
		switch {
		case err == nil:
			if err := verify(file, node); err != nil {
				return nil, errors.Join(err, file.Close())
			}
			return file, nil
		case !errors.Is(err, unix.EBUSY):
			return nil, err
		case pause > 64*time.Millisecond:
			return nil, fmt.Errorf("%s is %w", node.Path, ErrBusy)
		}
		time.Sleep(pause)
	}
}

func verify(file *os.File, node Node) error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return fmt.Errorf("stat %s: %w", node.Path, err)
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFBLK || stat.Rdev != unix.Mkdev(node.Number.Major, node.Number.Minor) {
		return fmt.Errorf("%s is not block device %v, so it is %w", node.Path, node.Number, ErrChanged)
	}
	if node.Seq == 0 {
		return nil
	}
	var seq uint64
	if err := ioctl(file, unix.BLKGETDISKSEQ, &seq); err != nil {
		return fmt.Errorf("read the sequence number of %s: %w", node.Path, err)
	}
	if seq != node.Seq {
		return fmt.Errorf("%s was attached again, so it is %w", node.Path, ErrChanged)
	}
	return nil
}

// SizeBytes is the size that the device had when it was opened.
func (d *Device) SizeBytes() int64 { return d.size }

// Close gives up the claim. A mount or mkfs may follow at once.
func (d *Device) Close() error { return d.witness.closeLast(d.paths) }

// RereadPartitions makes the kernel forget partitions that the disk no longer
// has. On a device whose table the kernel does not scan, it drops them all.
func (d *Device) RereadPartitions() error {
	for _, file := range d.paths {
		err := rereadPartitions(file)
		// udev may have a partition open.
		for pause := udevPoll; errors.Is(err, unix.EBUSY) && pause < time.Second; pause *= 2 {
			time.Sleep(pause)
			err = rereadPartitions(file)
		}
		if err != nil {
			return fmt.Errorf("re-read the partitions of %s: %w", file.Name(), err)
		}
	}
	return nil
}

func rereadPartitions(file *os.File) error {
	if err := ioctl[byte](file, unix.BLKRRPART, nil); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return dropPartitions(file)
}

func dropPartitions(file *os.File) error {
	const maxPartitions = 256
	for number := int32(1); number < maxPartitions; number++ {
		partition := &unix.BlkpgPartition{Pno: number}
		err := ioctl(file, unix.BLKPG, &unix.BlkpgIoctlArg{
			Op:      unix.BLKPG_DEL_PARTITION,
			Datalen: int32(unsafe.Sizeof(*partition)),
			Data:    (*byte)(unsafe.Pointer(partition)),
		})
		if errors.Is(err, unix.EINVAL) { // it is itself a partition
			return nil
		}
		if err != nil && !errors.Is(err, unix.ENXIO) {
			return fmt.Errorf("partition %d: %w", number, err)
		}
	}
	return nil
}

func ioctl[T any](file *os.File, request uintptr, argument *T) error {
	for {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), request, uintptr(unsafe.Pointer(argument))); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}

// ZeroChunk is a step for Zero that a spinning disk takes a second or two over.
const ZeroChunk = 256 << 20

// Zero writes zeros from an offset to the end of the device, chunk bytes at a
// time. After each chunk it calls progress with an offset below which the zeros
// are durable, so a wipe that recorded it can resume there. An error from
// progress, or the end of ctx, stops it between chunks.
func (d *Device) Zero(ctx context.Context, from, chunk int64, progress func(offset int64) error) error {
	if from < 0 || from > d.size || chunk < d.sector {
		return fmt.Errorf("cannot zero %s from byte %d in steps of %d: it has %d bytes in sectors of %d",
			d.file.Name(), from, chunk, d.size, d.sector)
	}
	for offset := from - from%d.sector; offset < d.size; {
		if err := ctx.Err(); err != nil {
			return err
		}
		length := min(chunk-chunk%d.sector, d.size-offset)
		if err := ioctl(d.file, unix.BLKZEROOUT, &[2]uint64{uint64(offset), uint64(length)}); err != nil {
			return fmt.Errorf("zero %s at byte %d: %w", d.file.Name(), offset, err)
		}
		if err := d.file.Sync(); err != nil {
			return err
		}
		offset += length
		if err := progress(offset); err != nil {
			return err
		}
	}
	// Each path has a page cache of its own, which a reader may have filled meanwhile.
	for _, file := range d.paths {
		if err := ioctl[byte](file, unix.BLKFLSBUF, nil); err != nil {
			return fmt.Errorf("drop the cached pages of %s: %w", file.Name(), err)
		}
	}
	return nil
}

// IsZero says whether a range of whole sectors holds only zeros. It reads the
// medium, not the page cache, and reads all of the range, so that a bad sector
// is an error whatever comes before it.
func (d *Device) IsZero(offset, length int64) (bool, error) {
	// A mapping has the alignment that direct reads need, and stays off the heap.
	buffer, err := unix.Mmap(-1, 0, 256<<10, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return false, fmt.Errorf("allocate a buffer: %w", err)
	}
	defer func() { _ = unix.Munmap(buffer) }()
	zero := true
	for end := offset + length; offset < end; offset += int64(len(buffer)) {
		part := buffer[:min(int64(len(buffer)), end-offset)]
		if _, err := d.file.ReadAt(part, offset); err != nil {
			return false, fmt.Errorf("at byte %d: %w", offset, err)
		}
		zero = zero && bytes.Count(part, []byte{0}) == len(part)
	}
	return zero, nil
}
