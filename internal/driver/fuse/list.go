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
	waiting, cancel := context.WithTimeout(ctx, probePatience)
	defer cancel()
	if ctx.Err() != nil {
		return usage.DaemonUnknown
	}
	release, err := s.probes.Lock(waiting, m)
	if err != nil {
		return usage.DaemonHung // An earlier probe is still waiting.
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
		return usage.DaemonHung
	case status == mounter.StatusAnswered:
		return usage.DaemonAnswering
	case status == mounter.StatusDead:
		return usage.DaemonDead
	case status == mounter.StatusUnmounted:
		return ""
	}
	return usage.DaemonUnknown
}
