package fuse

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/driver/fuse/caller"
	"berth.io/berth/internal/driver/fuse/record"
	"berth.io/berth/internal/host/fusectl"
	"berth.io/berth/internal/host/pidfd"
)

// dyingPoll is how often a container is looked at. One that cannot finish dying gives no event.
const dyingPoll = time.Second

// reap ends each mount with the container that made it, until ctx ends. The kernel does not do that for a
// mount in a volume, which would then keep the next daemon out, nor while the dying wait for their own daemon.
func (s *Service) reap(ctx context.Context) {
	var group sync.WaitGroup
	defer group.Wait()
	watched := map[caller.Container]context.CancelFunc{}
	for {
		mounts, err := s.records.All()
		if err != nil {
			s.config.Log.Error("cannot read the records of FUSE mounts", "error", err)
		}
		wanted := map[caller.Container]bool{}
		for _, m := range mounts {
			if wanted[m.Container] = true; watched[m.Container] == nil {
				watching, cancel := context.WithCancel(ctx)
				watched[m.Container] = cancel
				group.Go(func() { s.watch(watching, m.Container) })
			}
		}
		for container, cancel := range watched {
			if !wanted[container] && err == nil {
				cancel()
				delete(watched, container)
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-s.recorded:
		}
	}
}

// watch goes on until ctx ends, which it does once the container has no records.
func (s *Service) watch(ctx context.Context, container caller.Container) {
	var failures logonce.Filter
	for ctx.Err() == nil {
		living, left, err := s.look(container)
		if living != nil {
			awaitDeath(ctx, *living, container)
			continue
		}
		if err == nil {
			err = s.endMounts(container, left)
		}
		if failures.Fresh(err) {
			s.config.Log.Error("cannot clear away a container's FUSE mounts; retrying", "pod", container.Pod, "container", container.Name, "error", err)
		}
		async.Wake(s.recorded)
		_ = async.Sleep(ctx, dyingPoll)
	}
}

// look takes a container for ended only if two looks agree, since threads come and go during one.
func (s *Service) look(container caller.Container) (living *task, left []task, _ error) {
	for range 2 {
		all, err := takeCensus()
		if err == nil {
			living, left, err = all.find(container, s.podsDir())
		}
		if living != nil || err != nil {
			return living, nil, err
		}
	}
	return nil, left, nil
}

func awaitDeath(ctx context.Context, t task, container caller.Container) {
	wait := func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }
	if process, err := pidfd.Open(t.pid); err == nil {
		defer process.Close()
		wait = process.Wait
	}
	for ctx.Err() == nil {
		if now, found, err := readTask(t.pid, t.dir, container); err == nil && (!found || now.dying) {
			return
		}
		tick, cancel := context.WithTimeout(ctx, dyingPoll)
		err := wait(tick)
		if cancel(); err == nil {
			return
		}
	}
}

func (s *Service) endMounts(container caller.Container, left []task) error {
	mounts, err := s.records.OfPod(container.Pod)
	mounts = slices.DeleteFunc(mounts, func(m record.Mount) bool { return m.Container != container })
	if err != nil || len(mounts) == 0 {
		return err
	}
	control, err := fusectl.Open()
	if err != nil {
		return err
	}
	defer control.Close()
	for _, m := range mounts {
		err = errors.Join(err, s.endMount(control, m, left))
	}
	return err
}

// endMount trusts no connection's number until something shows that it is still this filesystem's.
func (s *Service) endMount(control fusectl.Control, m record.Mount, left []task) error {
	if ours, err := caller.OwnPIDNamespace(); err != nil || ours != m.PIDNamespace && control.Serial(m.Connection) != 0 {
		return errors.Join(errors.New("the agent that made it had another PID namespace, so its container may be running unseen"), err)
	}
	// A new mount with the same number removes the record before it is attached.
	onHost := func() bool { return m.HostPath != "" && m.IsOnHost() && s.records.Has(m) }
	_, err := control.Abort(m.Connection, func() bool {
		// A serial outlasts a lazy unmount, though not a reboot, after which no task is left.
		return onHost() || len(left) > 0 && control.Serial(m.Connection) == m.Serial || m.HostPath == "" && slices.ContainsFunc(left, func(t task) bool {
			table, _ := caller.Mounts(t.dir) // It may have gone.
			return slices.ContainsFunc(table, m.Is) && s.records.Has(m)
		})
	})
	if err == nil && onHost() {
		err = files.PathError("unmount", m.HostPath, unix.Unmount(m.HostPath, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW))
	}
	if err != nil {
		return err
	}
	return s.records.Remove(m)
}
