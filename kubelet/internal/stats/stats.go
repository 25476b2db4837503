// Package stats measures what a node and its containers use: through the runtime
// where it has cgroups, and from procfs otherwise. What it cannot measure it leaves out.
package stats

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/worker"
)

// Meter measures only when it is asked.
type Meter struct {
	Name    string
	Node    *worker.Node
	Workers func() []*worker.Worker

	mu sync.Mutex
	// last has the samples of the previous Summary: by run, and the node's under "".
	last map[string]sample
}

// sample is one reading of a CPU clock, in nanoseconds.
type sample struct {
	at time.Time
	// total never falls, as a reading does when a process that was exec'd ends.
	reading, total uint64
}

// round is one Summary in the making.
type round struct {
	*Meter
	now       metav1.Time
	next      map[string]sample
	measured  map[string]*runtimeapi.ContainerStats
	processes func() processes
}

// Summary measures the node and every running container.
func (m *Meter) Summary(ctx context.Context) *statsapi.Summary {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := round{Meter: m, now: metav1.Now(), next: map[string]sample{}, processes: sync.OnceValue(listProcesses)}
	r.measured, _ = m.Node.Runtime.Usage(ctx) // procfs stands in.
	summary := &statsapi.Summary{Node: r.node(), Pods: []statsapi.PodStats{}}
	for _, w := range m.Workers() {
		if pod := r.pod(ctx, w); len(pod.Containers) > 0 {
			summary.Pods = append(summary.Pods, pod)
		}
	}
	m.last = r.next
	return summary
}

func (r round) cpu(key string, reading uint64) *statsapi.CPUStats {
	now := sample{r.now.Time, reading, reading}
	cpu := &statsapi.CPUStats{Time: r.now, UsageCoreNanoSeconds: &now.total}
	if last, ok := r.last[key]; ok && now.at.After(last.at) {
		used := reading - min(reading, last.reading)
		now.total, cpu.UsageNanoCores = last.total+used, new(uint64(float64(used)/now.at.Sub(last.at).Seconds()))
	}
	r.next[key] = now
	return cpu
}

func (r round) pod(ctx context.Context, w *worker.Worker) statsapi.PodStats {
	pod, state := w.Pod(), w.State()
	stats := statsapi.PodStats{PodRef: statsapi.PodReference{Name: pod.Name, Namespace: pod.Namespace, UID: string(pod.UID)}}
	if start := w.Status().StartTime; start != nil {
		stats.StartTime = *start
	}
	var cpu, memory uint64
	whole := true
	for name := range state.Runs {
		if run := state.Last(name); run.Stage == lifecycle.Running {
			c := r.container(ctx, run)
			stats.Containers = append(stats.Containers, c)
			if whole = whole && c.CPU != nil; whole {
				cpu, memory = cpu+*c.CPU.UsageCoreNanoSeconds, memory+*c.Memory.WorkingSetBytes
			}
		}
	}
	if whole {
		stats.CPU, stats.Memory = r.cpu(string(pod.UID), cpu), &statsapi.MemoryStats{Time: r.now, WorkingSetBytes: &memory}
	}
	for _, claim := range r.Node.Volumes.Filesystems(pod) {
		stats.VolumeStats = append(stats.VolumeStats, statsapi.VolumeStats{
			FsStats: *r.filesystemStats(claim.Stat), Name: claim.Volume, PVCRef: &statsapi.PVCReference{Name: claim.Claim, Namespace: pod.Namespace},
		})
	}
	return stats
}

// container has both CPU and memory, or neither.
func (r round) container(ctx context.Context, run *lifecycle.Run) statsapi.ContainerStats {
	stats := statsapi.ContainerStats{Name: run.Container, StartTime: metav1.NewTime(run.StartedAt)}
	cpu, memory := r.measured[run.ID].GetCpu().GetUsageCoreNanoSeconds(), r.measured[run.ID].GetMemory().GetWorkingSetBytes()
	if cpu != nil && memory.GetValue() > 0 {
		stats.CPU, stats.Memory = r.cpu(run.ID, cpu.Value), &statsapi.MemoryStats{Time: r.now, WorkingSetBytes: &memory.Value}
	} else if used, ok := r.processes().usage(r.Node.Runtime.ContainerPID(ctx, run.ID)); ok {
		stats.CPU, stats.Memory = r.cpu(run.ID, used.cpu), &statsapi.MemoryStats{Time: r.now, WorkingSetBytes: &used.memory}
	}
	return stats
}

// Metrics serves a summary under the names that metrics-server reads.
func Metrics(summary *statsapi.Summary) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		collect(out, "node", nil, summary.Node.CPU, summary.Node.Memory)
		for _, pod := range summary.Pods {
			ref := pod.PodRef
			collect(out, "pod", prometheus.Labels{"namespace": ref.Namespace, "pod": ref.Name}, pod.CPU, pod.Memory)
			for _, c := range pod.Containers {
				labels := prometheus.Labels{"namespace": ref.Namespace, "pod": ref.Name, "container": c.Name}
				collect(out, "container", labels, c.CPU, c.Memory)
				out <- metric("container_start_time_seconds", "When the container started.", labels, prometheus.GaugeValue, float64(c.StartTime.UnixMilli())/1e3)
			}
		}
	}))
	// Two pods have one name while the older is stopping, and only one of them is reported.
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

func collect(out chan<- prometheus.Metric, subject string, labels prometheus.Labels, cpu *statsapi.CPUStats, memory *statsapi.MemoryStats) {
	if cpu != nil {
		out <- prometheus.NewMetricWithTimestamp(cpu.Time.Time,
			metric(subject+"_cpu_usage_seconds_total", "CPU time used.", labels, prometheus.CounterValue, float64(*cpu.UsageCoreNanoSeconds)/1e9))
	}
	if memory != nil {
		out <- prometheus.NewMetricWithTimestamp(memory.Time.Time,
			metric(subject+"_memory_working_set_bytes", "Memory in use.", labels, prometheus.GaugeValue, float64(*memory.WorkingSetBytes)))
	}
}

func metric(name, help string, labels prometheus.Labels, kind prometheus.ValueType, value float64) prometheus.Metric {
	return prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, labels), kind, value)
}
