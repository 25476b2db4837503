package file

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// headroom stays free on a pool's filesystem, which often holds the ledger too.
const headroom = 32 * units.Mi

// measure measures a file pool. Capacity that a volume was promised and does not hold,
// because it is not made yet or was trimmed, counts as taken. A directory that
// does not exist yet is measured by its nearest parent. Reserve says how much more
// stays free on a filesystem of that size, and holes what a Ready volume lacks.
func (d *Directories) measure(p v1alpha1.Pool, volumes ledger.Volumes, reserve func(totalBytes int64) int64, holes func(ledger.Volume) int64) placement.Pool {
	capacity := placement.Pool{Name: p.Name, Kind: placement.File}
	directory := filepath.Clean(p.Spec.File.Directory)
	nearest, device, err := filesystemOf(directory)
	if err != nil {
		capacity.Problem = err.Error()
		return capacity
	}
	if err := unix.Access(nearest, unix.W_OK); errors.Is(err, unix.EROFS) {
		capacity.Problem = nearest + " is on a read-only filesystem"
		return capacity
	}
	var used, owed int64
	shares := map[string]bool{}
	for v := range volumes.All() {
		if v.Kind != placement.File {
			continue
		}
		if _, seen := shares[v.Directory]; !seen {
			_, other, _ := filesystemOf(v.Directory)
			shares[v.Directory] = other == device
		}
		if v.Pool == p.Name {
			used += takenBytes(v)
		}
		if shares[v.Directory] {
			owed += d.owedTo(v, holes)
		}
	}
	// Measured last, so that a volume being allocated is never counted as free.
	bytes, _, err := filesystem.Usage(nearest)
	if err != nil {
		capacity.Problem = err.Error()
		return capacity
	}
	capacity.Filesystem = strconv.FormatUint(device, 16)
	capacity.FilesystemBytes = max(0, bytes.Available-owed-headroom-reserve(bytes.Total))
	quota := max(bytes.Total, capacity.FilesystemBytes+used)
	if size := p.Spec.File.Size; size != nil {
		quota = placement.Quantity(*size)
	}
	capacity.QuotaBytes, capacity.CapacityBytes = max(0, quota-used), min(quota, capacity.FilesystemBytes+used)
	return capacity
}

func filesystemOf(directory string) (nearest string, device uint64, err error) {
	for nearest = directory; ; nearest = filepath.Dir(nearest) {
		var stat unix.Stat_t
		switch err := unix.Stat(nearest, &stat); {
		case err == nil && stat.Mode&unix.S_IFMT != unix.S_IFDIR:
			return "", 0, fmt.Errorf("%s is not a directory", nearest)
		case err == nil:
			return nearest, stat.Dev, nil
		case nearest == filepath.Dir(nearest) || !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EACCES):
			return "", 0, &fs.PathError{Op: "stat", Path: nearest, Err: err}
		}
	}
}

func (d *Directories) owedTo(v ledger.Volume, holes func(ledger.Volume) int64) int64 {
	switch v.Phase {
	case ledger.Reserved:
		if _, own := d.unshared.Load(v.ID); v.Copying() && !own { // Its draft may count blocks that are still its source's.
			return takenBytes(v) + placement.FileOverhead
		}
		return unallocated(v) + placement.FileOverhead
	case ledger.Ready:
		if sparse(v) {
			return unallocated(v)
		}
		if v.GrowBytes == 0 {
			return holes(v)
		}
		v.SizeBytes = v.GrowBytes
		return unallocated(v)
	}
	return 0
}

// unallocated returns what a volume lacks of the blocks that it was promised. A finished snapshot needs no more.
func unallocated(v ledger.Volume) int64 {
	if sparse(v) && v.Phase != ledger.Reserved && v.Role != model.Incoming {
		return 0
	}
	file := imagePath(v)
	if v.Phase == ledger.Reserved && exists(path(v, draftSuffix)) {
		file = path(v, draftSuffix)
	}
	return max(0, cmp.Or(v.HeldBytes, v.SizeBytes)-allocatedBytes(file))
}

// holesIn returns what a Ready volume's image lacks, and is to get back.
func holesIn(v ledger.Volume) int64 {
	if sparse(v) {
		return 0
	}
	return unallocated(v)
}

// allocate keeps the size, so that an image that was cut short stays noticed. Only
// a Pool that does without the promise of space has volumes where there is no fallocate.
func allocate(f *os.File, size int64) error {
	if err := fallocate(f, unix.FALLOC_FL_KEEP_SIZE, 0, size); !errors.Is(err, unix.EOPNOTSUPP) {
		return err
	}
	return nil
}

func fallocate(f *os.File, mode uint32, offset, length int64) error {
	for {
		if err := unix.Fallocate(int(f.Fd()), mode, offset, length); !errors.Is(err, unix.EINTR) {
			return files.PathError("preallocate", f.Name(), err)
		}
	}
}
