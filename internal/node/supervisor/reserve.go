package supervisor

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/model"
	"berth.io/berth/kubelet"
)

// The reserve is space that berth holds on the root's filesystem, so that it can start
// and delete things when that is full. It is given up a piece at a time, since
// whatever filled the root may take what is freed. Each piece frees an inode too.
const (
	reserveDir    = "reserve"
	reservePieces = 16
	// PieceBytes is the size of each piece.
	PieceBytes = units.Mi
	// ChangePieces and StartPieces are the pieces that a deletion and a start get.
	ChangePieces = 1
	StartPieces  = 6
	// refillAbove is what must be available before the reserve takes any.
	refillAbove = 16 * units.Mi
)

// IsFull also knows the error when another program has put it in words.
func IsFull(err error) bool {
	return err != nil && (strings.Contains(err.Error(), syscall.ENOSPC.Error()) || strings.Contains(err.Error(), syscall.EDQUOT.Error()))
}

func piece(root string, i int) string { return filepath.Join(root, reserveDir, strconv.Itoa(i)) }

// HasSpace finds out by trying, since free counts tell neither of quotas nor of what root alone may use.
func HasSpace(root string, files int, bytesEach int64) bool {
	for range files {
		fd, err := unix.Open(root, unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
		if err != nil {
			return !IsFull(err)
		}
		defer unix.Close(fd)
		if IsFull(unix.Fallocate(fd, 0, 0, bytesEach)) {
			return false
		}
	}
	return true
}

// FreeSpace frees up to that many pieces, if the root has less. With no reserve left it
// empties containerd's log. Whoever then writes reports what is still lacking.
func FreeSpace(root string, pieces int) {
	for i, freed := 0, 0; freed < pieces && !HasSpace(root, pieces, PieceBytes); i++ {
		if i == reservePieces {
			containerd.EmptyLog(RuntimeDir(root))
			return
		}
		// Some filesystems free an unlinked file's blocks only later.
		if os.Truncate(piece(root, i), 0) == nil && os.Remove(piece(root, i)) == nil {
			freed++
		}
	}
}

// RefillReserve takes back as much of the reserve as the filesystem can spare.
func RefillReserve(root string) error {
	for i := range reservePieces {
		var stat unix.Stat_t
		if unix.Stat(piece(root, i), &stat) == nil && stat.Blocks*512 >= PieceBytes {
			continue
		}
		var usage unix.Statfs_t
		if err := unix.Statfs(root, &usage); err != nil || int64(usage.Bavail)*usage.Bsize < refillAbove || usage.Files > 0 && usage.Ffree < 4*reservePieces {
			return os.NewSyscallError("statfs", err)
		}
		if err := os.MkdirAll(filepath.Join(root, reserveDir), 0o700); err != nil {
			return err
		}
		file, err := os.OpenFile(piece(root, i), os.O_CREATE|os.O_WRONLY, 0o600)
		if err != nil {
			return err
		}
		if err := errors.Join(os.NewSyscallError("fallocate", unix.Fallocate(int(file.Fd()), 0, 0, PieceBytes)), file.Close()); err != nil {
			return err
		}
	}
	return nil
}

// LoadableArchives leaves out those that the root has no space for. Each is loaded at
// every start, so its images are usually there.
func (r Runtime) LoadableArchives(root string, log *slog.Logger) []string {
	return slices.DeleteFunc(slices.Clone(r.ImageArchives), func(archive string) bool {
		info, err := os.Stat(archive)
		if err != nil || HasSpace(root, 1, info.Size()+StartPieces*PieceBytes) {
			return false
		}
		log.Warn("the root has no space to load an archive, so pods get the images that were loaded before; free some, and restart the node", "archive", archive)
		return true
	})
}

// Eviction tells file pools what a node's own kubelet keeps free, and where.
func Eviction(root, kubeletDir string, threshold kubelet.Threshold) *model.Eviction {
	return &model.Eviction{Paths: []string{kubeletDir, RuntimeDir(root)}, Bytes: threshold.Bytes, Percent: threshold.Percent}
}
