package stats

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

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
