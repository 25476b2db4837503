package eviction

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/units"
)

// Threshold is how much must stay free: the lesser of those fields that are set.
// With neither, nothing must.
type Threshold struct {
	Bytes   int64
	Percent float64
}

// Of returns the amount, for something of that capacity.
func (t Threshold) Of(capacity int64) int64 {
	share := int64(float64(capacity) * t.Percent / 100)
	if t.Bytes == 0 || t.Percent == 0 {
		return max(t.Bytes, share)
	}
	return min(t.Bytes, share)
}

// minFreeInodesPercent is upstream kubelet's.
const minFreeInodesPercent = 5

type resource string

const (
	memory resource = "memory"
	space  resource = "disk space"
	inodes resource = "inodes"
)

func (r resource) format(amount int64) string {
	if r == inodes {
		return strconv.FormatInt(amount, 10)
	}
	return units.Bytes(amount)
}

func (r resource) condition() corev1.NodeConditionType {
	if r == memory {
		return corev1.NodeMemoryPressure
	}
	return corev1.NodeDiskPressure
}

// signal is one reading of something that can run out.
type signal struct {
	resource
	free, capacity, minimum int64
	// path is on the filesystem, which holds pods' files, images and writable layers, logs, or several of those.
	path                string
	files, layers, logs bool
}

func (s signal) short() bool { return s.free < s.minimum }

func (s signal) onlyLogs() bool { return s.logs && !s.files && !s.layers }

func (s signal) String() string {
	where := ""
	if s.path != "" {
		where = " at " + s.path
	}
	return fmt.Sprintf("the node is low on %s%s, with %s free of the %s that it keeps", s.resource, where, s.format(s.free), s.format(s.minimum))
}

// readMemory takes the kernel's estimate of what is available. Upstream kubelet
// counts active page cache as used, and so evicts databases for reading their files.
func readMemory(proc string, minimum Threshold) (signal, error) {
	fs, err := procfs.NewFS(proc)
	if err != nil {
		return signal{}, err
	}
	info, err := fs.Meminfo()
	if err != nil {
		return signal{}, err
	}
	if info.MemTotalBytes == nil || info.MemAvailableBytes == nil {
		return signal{}, errors.New("meminfo lacks MemTotal or MemAvailable")
	}
	total := int64(*info.MemTotalBytes)
	return signal{resource: memory, free: int64(*info.MemAvailableBytes), capacity: total, minimum: minimum.Of(total)}, nil
}

// Filesystem is the space on one. It has no Inodes if it makes them as needed.
type Filesystem struct {
	Device                               uint64
	Bytes, FreeBytes, Inodes, FreeInodes int64
}

// StatFilesystem reads the filesystem that holds path.
func StatFilesystem(path string) (Filesystem, error) {
	var file unix.Stat_t
	var fs unix.Statfs_t
	if err := errors.Join(unix.Stat(path, &file), unix.Statfs(path, &fs)); err != nil {
		return Filesystem{}, fmt.Errorf("measure %s: %w", path, err)
	}
	return Filesystem{file.Dev, int64(fs.Blocks) * fs.Bsize, int64(fs.Bavail) * fs.Bsize, int64(fs.Files), int64(fs.Ffree)}, nil
}

func (fs Filesystem) signals(path string, files, layers, logs bool, minimum Threshold) []signal {
	if minimum == (Threshold{}) {
		return nil
	}
	return []signal{
		{space, fs.FreeBytes, fs.Bytes, minimum.Of(fs.Bytes), path, files, layers, logs},
		{inodes, fs.FreeInodes, fs.Inodes, fs.Inodes * minFreeInodesPercent / 100, path, files, layers, logs},
	}
}
