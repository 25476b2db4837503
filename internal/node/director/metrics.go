package director

import (
	"github.com/prometheus/client_golang/prometheus"

	"berth.io/berth/internal/model/backup"
)

// Standings is a prometheus.Collector of how each claim that a policy selects is doing.
type Standings map[backup.Series]backup.Standing

// Describe implements prometheus.Collector.
func (*Director) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector, with the Standings of its last pass.
func (d *Director) Collect(out chan<- prometheus.Metric) {
	if standings := d.standings.Load(); standings != nil {
		standings.Collect(out)
	}
}

// Describe announces nothing, which lets Collect define each metric where it sets it.
func (Standings) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (standings Standings) Collect(out chan<- prometheus.Metric) {
	for series, s := range standings {
		gauge := func(name, help string, value int64) {
			labels := prometheus.Labels{"policy": series.Policy, "namespace": series.Namespace, "persistentvolumeclaim": series.Claim}
			out <- prometheus.MustNewConstMetric(prometheus.NewDesc("berth_backup_"+name, help, nil, labels), prometheus.GaugeValue, float64(value))
		}
		var failing int64
		if s.Trouble != "" {
			failing = 1
		}
		gauge("failing", "Whether the claim's last backup has failed, or an expired one cannot be removed.", failing)
		if !s.Last.IsZero() {
			gauge("last_success_timestamp_seconds", "The moment that the claim's newest backup shows.", s.Last.Unix())
		}
		if !s.Due.IsZero() {
			gauge("due_timestamp_seconds", "When the backup after that one is or was due.", s.Due.Unix())
		}
	}
}
