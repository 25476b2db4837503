package stats

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/kubelet/internal/eviction"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/mounts"
	"berth.io/berth/kubelet/internal/worker"
)

// Memory returns the pods' working sets. A pod has at least what its emptyDirs
// in memory hold, which no process shows, nor a container that has restarted.
func (m *Meter) Memory(ctx context.Context) map[types.UID]int64 {
	// Its own Meter leaves the CPU samples alone.
	r := round{Meter: &Meter{Node: m.Node}, now: metav1.Now(), next: map[string]sample{}, processes: sync.OnceValue(listProcesses)}
	r.measured, _ = m.Node.Runtime.Usage(ctx) // procfs stands in.
	used := map[types.UID]int64{}
	for _, w := range m.Workers() {
		var working, files int64
		for run := range w.State().All() {
			if run.Stage != lifecycle.Running {
				continue
			}
			if memory := r.container(ctx, run).Memory; memory != nil {
				working += int64(*memory.WorkingSetBytes)
			}
		}
		for _, path := range m.Node.Volumes.EmptyDirs(w.Pod(), corev1.StorageMediumMemory) {
			if mounted, _ := mounts.IsMounted(path); !mounted {
				continue
			}
			if fs := r.filesystem(path); fs != nil {
				files += int64(*fs.UsedBytes)
			}
		}
		used[w.UID()] = max(working, files)
	}
	return used
}

// Storage walks the pods' emptyDirs and logs. Their layers are as the runtime last measured them.
func (m *Meter) Storage(ctx context.Context, workers []*worker.Worker) map[types.UID]eviction.Storage {
	measured, _ := m.Node.Runtime.Usage(ctx) // Layers then count as empty.
	walk := func(path string) (a eviction.Amount) {
		a.Bytes, a.Inodes = mounts.Usage(ctx, path)
		return a
	}
	all := map[types.UID]eviction.Storage{}
	for _, w := range workers {
		s := eviction.Storage{EmptyDirs: map[string]eviction.Amount{}, Logs: map[string]eviction.Amount{}, Layers: map[string]eviction.Amount{}}
		for name, path := range m.Node.Volumes.EmptyDirs(w.Pod(), corev1.StorageMediumDefault) {
			s.EmptyDirs[name] = walk(path)
		}
		for name, dir := range w.Logs().Containers() {
			s.Logs[name] = walk(dir)
		}
		for run := range w.State().All() {
			layer := measured[run.ID].GetWritableLayer()
			amount := eviction.Amount{Bytes: int64(layer.GetUsedBytes().GetValue()), Inodes: int64(layer.GetInodesUsed().GetValue())}
			if run.Stage == lifecycle.Running {
				s.Layers[run.Container] = amount
			} else {
				s.DeadLayers = s.DeadLayers.Plus(amount)
			}
		}
		all[w.UID()] = s
	}
	return all
}
