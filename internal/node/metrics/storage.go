package metrics

import (
	"maps"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/storage/report"
)

func (s sink) pools(capacity placement.Node) {
	for _, p := range capacity.Pools {
		labels := prometheus.Labels{"pool": p.Name, "kind": string(p.Kind)}
		s.gauge("pool_capacity_bytes", "What the pool would have free with no volumes.", float64(p.CapacityBytes), labels)
		s.gauge("pool_free_bytes", "What the pool can still give.", float64(p.FreeBytes()), labels)
		s.gauge("pool_usable", "0 if the pool could give nothing even with no volumes.", truth(p.Problem == ""), labels)
		if p.Kind == placement.Whole {
			s.gauge("pool_free_disks", "The disks that a whole pool can give now.", float64(len(p.Disks)), labels)
			s.gauge("pool_wiping_disks", "The disks that it can give once they are wiped.", float64(p.Wiping), labels)
		}
	}
}

func (s sink) volumes(volumes []model.Volume) {
	for _, v := range volumes {
		labels := prometheus.Labels{"volume": v.Name, "pool": v.Pool, "namespace": v.ClaimNamespace, "persistentvolumeclaim": v.ClaimName}
		if v.IsSnapshot() {
			labels["persistentvolumeclaim"] = ""
		}
		s.gauge("volume_size_bytes", "The volume's size.", float64(v.SizeBytes), labels)
		s.gauge("volume_state", "1, for the volume's present state.", 1, with(labels, prometheus.Labels{"state": string(v.State)}))
		if v.FSType != "" && !v.IsSnapshot() && v.State != model.VolumeMissing {
			s.gauge("volume_used_bytes", "What the volume's filesystem uses.", float64(v.UsedBytes), labels)
		}
	}
}

func (s sink) disks(disks []model.Disk, holdings []usage.Holding, counters func(model.DiskID) (inventory.Counters, error)) {
	// A disk that containers share counts once, for the first of them, so that sums are right.
	holders := map[model.DiskID]usage.Holding{}
	for _, h := range holdings {
		if _, taken := holders[h.Disk]; !taken {
			holders[h.Disk] = h
		}
	}
	for _, d := range disks {
		labels := prometheus.Labels{"disk": string(d.ID), "device": d.Path, "pool": d.Pool}
		s.gauge("disk_size_bytes", "The disk's size.", float64(d.SizeBytes), labels)
		s.gauge("disk_state", "1, for the disk's present state.", 1, with(labels, prometheus.Labels{"state": string(d.State)}))
		if d.State == model.DiskWiping {
			s.gauge("disk_wiped_bytes", "How far the disk's wipe has come.", float64(d.WipedBytes), labels)
		}
		if io, err := counters(d.ID); err == nil { // A disk that is away has none.
			h := holders[d.ID]
			if labels["persistentvolumeclaim"] = ""; h.Kind == usage.Claim {
				labels["persistentvolumeclaim"] = h.Resource
			}
			s.io(io, with(labels, holderLabels(h.Holder)))
		}
	}
}

func (s sink) io(io inventory.Counters, labels prometheus.Labels) {
	s.counter("disk_reads_total", "Reads completed.", float64(io.Reads), labels)
	s.counter("disk_writes_total", "Writes completed.", float64(io.Writes), labels)
	s.counter("disk_read_bytes_total", "Bytes read.", float64(io.ReadBytes), labels)
	s.counter("disk_written_bytes_total", "Bytes written.", float64(io.WrittenBytes), labels)
	s.counter("disk_read_seconds_total", "The time that all reads took.", io.ReadTime.Seconds(), labels)
	s.counter("disk_write_seconds_total", "The time that all writes took.", io.WriteTime.Seconds(), labels)
	s.counter("disk_busy_seconds_total", "The time with any request in flight.", io.BusyTime.Seconds(), labels)
	s.gauge("disk_requests_in_flight", "The requests that are in flight.", float64(io.InFlight), labels)
}

func (s sink) holdings(holdings []usage.Holding) {
	type key struct {
		usage.Holder
		resource string
	}
	counts := map[key]int{}
	for _, h := range holdings {
		if h.Kind == usage.Disk || h.Kind == usage.Device {
			counts[key{h.Holder, h.Resource}] += len(h.IDs)
		}
	}
	for k, count := range counts {
		s.gauge("devices_held", "The devices of a resource that a container holds.", float64(count),
			with(holderLabels(k.Holder), prometheus.Labels{"resource": k.resource}))
	}
}

func (s sink) fuseMounts(holdings []usage.Holding) {
	type key struct {
		usage.Holder
		path, kind, daemon string
	}
	counts := map[key]int{}
	for _, h := range holdings {
		if h.Kind == usage.FUSE {
			counts[key{h.Holder, strings.ToValidUTF8(h.Path, "?"), h.Resource, string(h.Daemon)}]++
		}
	}
	for k, count := range counts {
		s.gauge("fuse_mounts", "1, for each FUSE mount that the agent has made, with the state of its daemon.", float64(count),
			with(holderLabels(k.Holder), prometheus.Labels{"path": k.path, "type": k.kind, "daemon": k.daemon}))
	}
}

func holderLabels(h usage.Holder) prometheus.Labels {
	return prometheus.Labels{"namespace": h.Namespace, "pod": h.Pod, "container": h.Container}
}

func with(labels, more prometheus.Labels) prometheus.Labels {
	maps.Copy(more, labels)
	return more
}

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
