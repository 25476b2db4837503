package worker

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/logs"
)

const (
	maxLogBytes = 10 << 20
	rotatedLogs = 4
	// maxFileBytes bounds a file of the kubelet's that a container can write to.
	maxFileBytes = 1 << 20
)

// BoundOutput rotates the logs of all containers under a kubelet's directory, and cuts
// their termination messages and hosts files short, until ctx ends. It needs no pod's
// spec, so it also covers the pods that have no worker, or whose worker is busy.
func BoundOutput(ctx context.Context, dir string, runtime *cri.Runtime, log *slog.Logger) {
	b := &bounder{dir: dir, runtime: runtime, log: log}
	defer b.rotations.Wait()
	trimmed := func(path string) { b.warn(path, trim(filepath.Join(dir, path))) }
	logs.Watch(ctx, dir,
		logs.Rule{Pattern: "pod-logs/*/*/*.log*", Look: func(path string) { b.lookAtLog(ctx, path) }},
		logs.Rule{Pattern: "pods/*/containers/*/*", Look: trimmed},
		logs.Rule{Pattern: "pods/*/etc-hosts", Look: trimmed},
	)
}

type bounder struct {
	dir     string
	runtime *cri.Runtime
	log     *slog.Logger
	// rotating has the logs that rotations are at. One container can hold up its own, and must hold up no other.
	rotating  sync.Map
	rotations sync.WaitGroup

	mu       sync.Mutex
	failures logonce.Filter
}

func (b *bounder) warn(path string, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err != nil && b.failures.Fresh(err) {
		b.log.Warn("cannot bound a container's output", "file", filepath.Join(b.dir, path), "error", err)
	}
}

// lookAtLog takes any of a log's files, since a rotation that was cut short leaves no live one.
func (b *bounder) lookAtLog(ctx context.Context, path string) {
	parts := strings.Split(path, "/")
	number, _, _ := strings.Cut(parts[3], ".")
	attempt, err := strconv.ParseUint(number, 10, 32)
	live := filepath.Join(b.dir, filepath.Dir(path), number+".log")
	if info, missing := os.Stat(live); err != nil || missing == nil && info.Size() < maxLogBytes {
		return
	}
	if _, busy := b.rotating.LoadOrStore(live, true); busy {
		return
	}
	b.rotations.Go(func() {
		defer b.rotating.Delete(live)
		id, err := b.runtime.RunningID(ctx, types.UID(parts[1]), parts[2], uint32(attempt))
		if id != "" {
			err = logs.Rotate(ctx, live, maxLogBytes, rotatedLogs, func(ctx context.Context) error { return b.runtime.ReopenLog(ctx, id) })
		}
		if ctx.Err() == nil {
			b.warn(path, err)
		}
	})
}

// trim goes by blocks, since a writer that keeps its offset makes the file long again, with a hole.
func trim(path string) error {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || stat.Blocks*512 <= 2*maxFileBytes {
		return nil
	}
	return os.Truncate(path, min(stat.Size, maxFileBytes))
}
