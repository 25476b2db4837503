package soak_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/test/upstream/soak/journal"
)

// heedTenants fails the soak if one has found a promise broken.
func (s *soak) heedTenants() {
	findings, err := s.journal.Findings()
	if check(s.t, err); len(findings) > 0 {
		s.t.Fatalf("a tenant reports: %s", strings.Join(findings, "\n"))
	}
}

func (s *soak) converge(checks ...func() error) {
	if err := s.await(*patience, checks...); err != nil {
		s.t.Fatalf("no convergence in %v: %v", *patience, err)
	}
}

// await waits, with no new fault, until all orders are carried out and the checks pass.
func (s *soak) await(limit time.Duration, checks ...func() error) error {
	for deadline := time.Now().Add(limit); ; time.Sleep(200 * time.Millisecond) {
		s.supervise()
		s.tendMoves()
		err := s.collectOrders()
		s.giveOrders()
		for _, check := range checks {
			if err == nil {
				err = check()
			}
		}
		if s.heedTenants(); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// rest ends the faults, and waits until every seat's pod writes and nothing else is left.
func (s *soak) rest() {
	s.repairAll()
	before := s.acks()
	s.converge(s.noMoves, s.onlySeatedPods, func() error { return s.allWrite(before) }, s.onlySeatedStorage, s.ledgersHold)
	for _, seat := range s.seats {
		seat.evictable = false
	}
	for _, m := range s.machines {
		if _, trace, found := strings.Cut(m.daemon.WholeLog(), "\ngoroutine "); found {
			s.t.Fatalf("berth on %s crashed: goroutine %.4000s", m.name, trace)
		}
	}
	s.history = nil
}

// empty deletes every pod and claim. All disks must then be zeros, and back in their Pool.
func (s *soak) empty() {
	for _, seat := range s.seats {
		s.vacate(seat, true, false)
	}
	s.converge()
	s.seats = nil
	s.converge(s.onlySeatedPods, s.onlySeatedStorage, s.ledgersHold, func() (err error) {
		for _, m := range s.machines {
			for _, d := range m.disks {
				err = errors.Join(err, d.blank())
			}
			for _, pattern := range []string{"pool*/*.img*", "pool*/*pvc-*", "kubelet/pods/*", "root/kubelet/pods/*"} {
				if left, _ := filepath.Glob(filepath.Join(m.dir, pattern)); len(left) > 0 {
					err = errors.Join(err, fmt.Errorf("%q are left", left))
				}
			}
		}
		return err
	})
}

// onlySeatedPods replaces a pod that has failed or was evicted, as its controller would.
func (s *soak) onlySeatedPods() error {
	pods, err := s.pods()
	if err != nil {
		return err
	}
	for _, seat := range s.seats {
		i := slices.IndexFunc(pods, func(pod *corev1.Pod) bool { return pod.Name == seat.podName() })
		if i < 0 && seat.evictable {
			s.note("replace %s, which was evicted", seat.podName())
			s.replace(seat, false, false)
			return errors.New("a pod was evicted")
		} else if i < 0 {
			return fmt.Errorf("pod %s has vanished", seat.podName())
		}
		if status := pods[i].Status; status.Phase == corev1.PodFailed {
			s.note("replace %s, which failed: %s: %s", seat.podName(), status.Reason, status.Message)
			s.replace(seat, false, false)
			err = errors.New("a pod has failed")
		}
	}
	if err == nil && len(pods) != len(s.seats) {
		err = fmt.Errorf("there are %d pods for %d seats", len(pods), len(s.seats))
	}
	return err
}

// acks returns each seat's last synced write, by owner.
func (s *soak) acks() map[string]journal.Ack {
	acks := map[string]journal.Ack{}
	for _, seat := range s.seats {
		ack, err := s.journal.Last(seat.owner())
		check(s.t, err)
		acks[seat.owner()] = ack
	}
	return acks
}

func (s *soak) allWrite(before map[string]journal.Ack) error {
	for _, seat := range s.seats {
		ack, err := s.journal.Last(seat.owner())
		if check(s.t, err); ack.Pod != seat.podName() || ack == before[seat.owner()] {
			return fmt.Errorf("pod %s does not write", seat.podName())
		}
	}
	return nil
}

// onlySeatedStorage wants one copy of a volume for each claim, a disk for each seat that needs one, and the other disks pooled.
func (s *soak) onlySeatedStorage() error {
	var want, got struct{ volumes, images, held, pooled int }
	for _, seat := range s.seats {
		var at place
		if seat.class != "" {
			var err error
			if at, err = s.placeOf(seat.claimName()); err != nil {
				return err
			} else if at.pool != seat.class && at.pool != sparePool {
				return fmt.Errorf("%s is in the pool %q", seat.claimName(), at.pool)
			}
			want.volumes++
		}
		if seat.class == "" || at.pool == wholePool {
			want.held++
			want.pooled--
		} else {
			want.images++
		}
	}
	for _, m := range s.machines {
		volumes, err := items[model.Volume](m, "volumes")
		disks, unlisted := items[model.Disk](m, m.listDisks()...)
		if err := errors.Join(err, unlisted); err != nil {
			return err
		}
		images, _ := filepath.Glob(filepath.Join(m.dir, "pool*/*.img"))
		got.volumes, got.images = got.volumes+len(volumes), got.images+len(images)
		want.pooled += len(m.disks)
		for _, d := range disks {
			switch d.State {
			case model.DiskHeld:
				got.held++
			case model.DiskPooled:
				got.pooled++
			default:
				return fmt.Errorf("disk %s is %s: %s", d.ID, d.State, d.Reason)
			}
		}
	}
	if got != want {
		return fmt.Errorf("there are %+v, want %+v", got, want)
	}
	return nil
}

func (s *soak) ledgersHold() (err error) {
	for _, m := range s.machines {
		_, failure := output(m.berth("check"), "")
		err = errors.Join(err, failure)
	}
	return err
}
