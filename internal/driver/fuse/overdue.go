package fuse

import (
	"context"
	"time"

	"berth.io/berth/internal/driver/fuse/record"
	"berth.io/berth/internal/host/fusectl"
	"berth.io/berth/internal/model/usage"
)

const (
	overduePoll = 5 * time.Second
	// overdueMargin is how long after its grace period a pod may still be ending in the ordinary way.
	overdueMargin = 10 * time.Second
)

// freeOverdue aborts the hung shared mounts of pods that should have been killed by now. Upstream's kubelet
// does not kill a pod while it waits for one of its mounts itself, as it does to prepare a subPath.
func (s *Service) freeOverdue(ctx context.Context) {
	pods, _ := s.config.Pods(ctx) // They are listed again soon.
	for _, pod := range pods {
		if pod.DeletionTimestamp == nil || time.Since(pod.DeletionTimestamp.Time) < overdueMargin {
			continue
		}
		mounts, _ := s.records.OfPod(string(pod.UID)) // The reaper reports a failure.
		for _, m := range mounts {
			if aborted, err := s.abortIfHung(ctx, m); aborted || err != nil {
				s.config.Log.Warn("aborting a hung FUSE mount of a pod whose grace period has passed", "pod", pod.Namespace+"/"+pod.Name, "path", m.Path, "error", err)
			}
		}
	}
}

func (s *Service) abortIfHung(ctx context.Context, m record.Mount) (aborted bool, _ error) {
	if m.HostPath == "" {
		return false, nil
	}
	living, _, err := s.look(m.Container)
	if living == nil || s.probe(ctx, m, *living) != usage.DaemonHung {
		return false, err
	}
	control, err := fusectl.Open()
	if err != nil {
		return false, err
	}
	defer control.Close()
	return control.Abort(m.Connection, func() bool { return m.IsOnHost() && s.records.Has(m) })
}
