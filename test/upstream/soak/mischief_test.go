package soak_test

import (
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"berth.io/berth/test/upstream/soak/journal"
)

// tenantFaults are what tenants do to their own volumes.
func (s *soak) tenantFaults() []fault {
	return []fault{
		{"a tenant detaches its loop device", 2, s.mischief(journal.Detach, "file-raw")},
		{"a tenant discards", 2, s.mischief(journal.Discard, "file-raw", "file-fs", "whole-raw", "limit")},
		{"a tenant leaves a stuck mount in its volume", 2, s.mischief(journal.Mount, "file-fs", "whole-fs")},
	}
}

// mischief strikes through the drawn seat if it is one of those named, and otherwise through the first of them.
func (s *soak) mischief(kind journal.Mischief, seats ...string) func(target) (func(), bool) {
	return func(at target) (func(), bool) {
		if !slices.Contains(seats, at.seat.name) {
			at.seat = s.seats[slices.IndexFunc(s.seats, func(seat *seat) bool { return seat.name == seats[0] })]
		}
		pod := at.seat.podName()
		check(s.t, s.journal.Order(pod, kind))
		for deadline := time.Now().Add(2 * time.Second); s.journal.Outcome(pod) == "" && time.Now().Before(deadline); {
			time.Sleep(20 * time.Millisecond)
		}
		outcome := s.journal.Outcome(pod)
		if outcome == "" {
			return nil, false
		}
		if s.note("%s tried to %s: %s", pod, kind, outcome); kind == journal.Discard {
			s.wantAllocated()
		}
		// A discard that berth refuses has met the defence. Any other failure has met nothing.
		return nil, outcome == "<nil>" || kind == journal.Discard
	}
}

// wantAllocated fails if a file volume has lost any of its space.
func (s *soak) wantAllocated() {
	images, _ := filepath.Glob(filepath.Join(s.dir, "*/pool*/*.img"))
	for _, image := range images {
		if info, err := os.Stat(image); err == nil && info.Sys().(*syscall.Stat_t).Blocks*512 < info.Size() {
			s.t.Fatalf("a discard has freed blocks of %s", image)
		}
	}
}
