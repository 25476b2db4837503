package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/storage/report"
)

func (s sink) health(view *report.View, node placement.Node, holdings []usage.Holding) {
	for _, d := range view.Watched() {
		labels, vitals := prometheus.Labels{"disk": string(d.ID), "device": d.Path, "pool": d.Pool}, view.Monitor.Vitals(d.ID)
		s.gauge("disk_failing", "Whether SMART or an I/O error says that the disk is failing.", truth(d.Failing != ""), labels)
		s.counter("disk_io_errors_total", "The failed requests that the kernel has logged.", float64(vitals.IOErrors), labels)
		s.gauge("disk_smart_known", "Whether the drive has given a SMART report.", truth(vitals.SMART != nil), labels)
		if r := vitals.SMART; r != nil {
			given(s, "disk_temperature_celsius", "The drive's temperature.", r.Celsius, labels)
			given(s, "disk_worn_percent", "How much of its rated endurance the drive has used.", r.WornPercent, labels)
			given(s, "disk_remapped_sectors", "The sectors that the drive has replaced with spares.", r.Remapped, labels)
			given(s, "disk_uncorrected_errors", "The errors that the drive could not correct, over its life.", r.Uncorrected, labels)
		}
	}
	for _, capacity := range node.Pools {
		if fill, measured := view.Fill(capacity); measured {
			s.gauge("pool_filesystem_fill_ratio", "The part of a file pool's filesystem that is used or promised.", fill,
				prometheus.Labels{"pool": capacity.Name, "kind": string(capacity.Kind)})
		}
	}
	for _, risk := range view.Risks() {
		stakes := usage.Stakes(risk, holdings)
		if len(stakes) == 0 {
			stakes = []usage.Stake{{}}
		}
		for _, stake := range stakes {
			s.gauge("at_risk", "1, for each claim or pod that the cause threatens, or once if it threatens none.", 1, prometheus.Labels{
				"cause": string(risk.Cause), "disk": string(risk.Disk), "device": risk.Path, "pool": risk.Pool,
				"namespace": stake.Namespace, "persistentvolumeclaim": stake.Claim, "pod": stake.Pod,
			})
		}
	}
}

// given sets a gauge unless its value is nil.
func given[T int | uint64](s sink, name, help string, value *T, labels prometheus.Labels) {
	if value != nil {
		s.gauge(name, help, float64(*value), labels)
	}
}
