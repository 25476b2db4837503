package fuse

import (
	"context"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/driver/fuse/mounter"
	"berth.io/berth/internal/driver/fuse/record"
	"berth.io/berth/internal/model/usage"
)

const (
	// probePatience is how long a daemon has to answer.
	probePatience = 2 * time.Second
	maxProbes     = 32
)

// Mounts lists what running containers have mounted through the helper, and asks each daemon
// whether it answers. The daemons that it has not asked when ctx ends are unknown.
func (s *Service) Mounts(ctx context.Context) ([]usage.Mount, error) {
	records, err := s.records.All()
	if len(records) == 0 {
		return nil, err
	}
	all, err := takeCensus()
	if err != nil {
		return nil, err
	}
	mounts := make([]usage.Mount, len(records))
	var group errgroup.Group
	group.SetLimit(maxProbes)
	for i, m := range records {
		group.Go(func() error {
			living, _, err := all.find(m.Container, s.podsDir())
			if living != nil {
				mounts[i] = usage.Mount{
					PodUID: types.UID(m.Container.Pod), Container: m.Container.Name,
					Path: m.Path, Type: m.Type, Shared: m.HostPath != "", Daemon: s.probe(ctx, m, *living),
				}
			}
			return err
		})
	}
	err = group.Wait()
	return slices.DeleteFunc(mounts, func(m usage.Mount) bool { return m.Daemon == "" }), err
}

// probe returns nothing for a filesystem that is no longer mounted.
func (s *Service) probe(ctx context.Context, m record.Mount, in task) usage.Daemon {
	if _, stuck := s.hung.Load(m); stuck {
		return usage.DaemonHung
	}
	if ctx.Err() != nil {
		return usage.DaemonUnknown
	}
	waiting, cancel := context.WithTimeout(ctx, probePatience)
	defer cancel()
	release, err := s.probes.Lock(waiting, m)
	if err != nil {
		return unanswered(ctx)
	}
	dir, err := os.Open(in.dir)
	if err != nil {
		release()
		return usage.DaemonUnknown
	}
	defer dir.Close()
	child, err := startMounter(mounter.Job{Container: m.Container, Probe: &m}, process{File: dir}, release)
	if err != nil {
		return usage.DaemonUnknown
	}
	switch status, finished := child.await(ctx, probePatience); {
	case !finished:
		s.hung.Store(m, child.Ended())
		go func() {
			<-child.Ended()
			s.hung.CompareAndDelete(m, child.Ended())
		}()
		return unanswered(ctx)
	case status == mounter.StatusAnswered:
		return usage.DaemonAnswering
	case status == mounter.StatusDead:
		return usage.DaemonDead
	case status == mounter.StatusUnmounted:
		return ""
	}
	return usage.DaemonUnknown
}

// unanswered blames no daemon whose time was cut short.
func unanswered(ctx context.Context) usage.Daemon {
	if ctx.Err() != nil {
		return usage.DaemonUnknown
	}
	return usage.DaemonHung
}
