// Package metrics describes one node's storage to Prometheus. It works only
// while it is scraped, keeps no state, and never probes a disk.
package metrics

import (
	"context"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"berth.io/berth/internal/base/version"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/storage/report"
)

const (
	// holdersTimeout is half of Prometheus's default, so that a hung kubelet costs only labels.
	holdersTimeout = 5 * time.Second
	maxScrapes     = 4
)

// Node is what is measured.
type Node struct {
	View func() *report.View
	// Standbys may be nil.
	Standbys Standbys
	// FindHolders adds to the facts as much as it can learn of the pods.
	FindHolders func(context.Context, *usage.Facts) error
}

// Handler serves the node's metrics, any more, and those of the process.
func Handler(node Node, log *slog.Logger, more ...prometheus.Collector) http.Handler {
	return Serve(log, append(more, collector{node, log})...)
}

// Serve serves these metrics, and those of the process.
func Serve(log *slog.Logger, sources ...prometheus.Collector) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(append(sources, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))...)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn), ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: maxScrapes,
	})
}

type collector struct {
	Node
	log *slog.Logger
}

// Describe announces nothing, which lets Collect define each metric where it sets it.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), holdersTimeout)
	defer cancel()
	s, view := sink(out), c.View()
	volumes, err := view.Volumes()
	if err != nil {
		out <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
	}
	facts := usage.Facts{Disks: view.Known(), Volumes: volumes}
	if err = c.FindHolders(ctx, &facts); err != nil {
		c.log.Debug("the metrics lack some holders", "error", err)
	}
	s.gauge("build_info", "Always 1.", 1, prometheus.Labels{"version": version.String()})
	s.gauge("holders_known", "Whether the kubelet said who holds what, at this scrape.", truth(err == nil), nil)
	holdings := facts.Join()
	capacity := view.Capacity()
	s.pools(capacity)
	s.volumes(volumes)
	s.disks(facts.Disks, holdings, view.Counters)
	s.holdings(holdings)
	s.fuseMounts(holdings)
	s.health(view, capacity, holdings)
	if c.Standbys != nil {
		s.standbys(c.Standbys)
	}
}

// sink takes the samples of one scrape.
type sink chan<- prometheus.Metric

func (s sink) gauge(name, help string, value float64, labels prometheus.Labels) {
	s.put(prometheus.GaugeValue, name, help, value, labels)
}

func (s sink) counter(name, help string, value float64, labels prometheus.Labels) {
	s.put(prometheus.CounterValue, name, help, value, labels)
}

func (s sink) put(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
	for key, text := range labels {
		labels[key] = strings.ToValidUTF8(text, "?")
	}
	s <- prometheus.MustNewConstMetric(prometheus.NewDesc("berth_"+name, help, nil, labels), kind, value)
}

func truth(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
