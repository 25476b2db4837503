package metrics

import (
	"cmp"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"berth.io/berth/internal/storage/volumes"
)

// Standbys is a node's part in standby copies, as volumes.Standbys has it.
type Standbys interface {
	List() []volumes.KeptStandby
	Sources() []volumes.SourceStatus
}

// standbys has each end tell what stays true if the other dies: the standby's node its age, and the volume's node whether refreshes fail.
func (s sink) standbys(all Standbys) {
	const failing = "1 if the standby's last refresh has failed, it has no place, or it is damaged."
	for _, source := range all.Sources() {
		labels := prometheus.Labels{"volume": source.Volume, "namespace": source.Claim.Namespace, "persistentvolumeclaim": source.Claim.Name}
		s.counter("standby_sent_bytes_total", "What the volume's refreshes have sent.", float64(source.SentBytes), labels)
		s.counter("standby_rereads_total", "The times that all of the volume was read again, since writes may have been missed.", float64(source.Compared), labels)
		s.gauge("standby_freeze_seconds", "The longest that the last refresh kept the volume frozen.", source.Held.Seconds(), labels)
		s.gauge("standby_failing", failing, truth(source.Reason != ""), with(labels, prometheus.Labels{"end": "volume"}))
	}
	for _, k := range all.List() {
		if k.Interval == 0 {
			continue
		}
		labels := prometheus.Labels{"volume": k.Copy.Of, "namespace": k.Copy.ClaimNamespace, "persistentvolumeclaim": k.Copy.ClaimName}
		s.gauge("standby_age_seconds", "How old the standby's moment is. Until it has one, how long this agent has waited for that.", time.Since(cmp.Or(k.Moment, k.Since)).Seconds(), labels)
		s.gauge("standby_interval_seconds", "How often the standby is to be refreshed.", k.Interval.Seconds(), labels)
		s.gauge("standby_failing", failing, truth(k.Reason != "" || k.Damaged), with(labels, prometheus.Labels{"end": "standby"}))
	}
}
