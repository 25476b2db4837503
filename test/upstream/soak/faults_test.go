package soak_test

import (
	"syscall"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/test/upstream/controlplane"
)

// target has all that a fault may need. It is drawn whole, so that the same seed
// gives the same choices, whichever faults take effect.
type target struct {
	machine *machine
	disk    *disk
	seat    *seat
	point   failpoint.Point
	// draw is for any further choice.
	draw int
}

// fault says whether it took effect. If it returns repair, it lasts until that is called.
type fault struct {
	name   string
	weight int
	strike func(target) (repair func(), struck bool)
}

// points are the steps that the seats' volumes and disks go through.
var points = []failpoint.Point{
	failpoint.CreateReserved, failpoint.CreateOpened, failpoint.CreateFormatted, failpoint.CreateAllocated, failpoint.CreateLabelled,
	failpoint.CreateMade, failpoint.CreateCommitted, failpoint.DeleteRecorded, failpoint.DeleteUnlinked, failpoint.DeleteErased,
	failpoint.WipeRecorded, failpoint.WipeAdvanced, failpoint.WipeZeroed, failpoint.WipeCommitted,
}

// machineFaults befall any node. Its one berth is both the agent and the kubelet.
func (s *soak) machineFaults() []fault {
	return []fault{
		{"kill berth", 6, end(syscall.SIGKILL)},
		{"stop berth and its pods", 2, end(syscall.SIGTERM)},
		{"upgrade berth", 1, end(syscall.SIGUSR2)},
		{"kill berth, and again at a failpoint", 3, s.arm},
		{"kill containerd", 3, func(at target) (func(), bool) {
			return nil, kill(s.t, "containerd", "BERTH_CONTAINERD="+at.machine.dir+"/")
		}},
		{"kill a tenant", 2, func(at target) (func(), bool) { return nil, kill(s.t, "tenant", "-pod="+at.seat.podName()) }},
		{"pull a disk", 5, func(at target) (func(), bool) { return at.disk.plug, at.disk.pull() }},
		{"fill the state directory", 3, func(at target) (func(), bool) { return at.machine.freeState, at.machine.fillState() }},
		{"force-delete a pod and its claim", 2, func(at target) (func(), bool) { s.replace(at.seat, true, true); return nil, true }},
		s.mishap("swap a disk for another with its ID", s.swapDisk),
		s.mishap("damage a state file", s.damageFile),
		s.mishap("run a copy of the root", s.copyRoot),
	}
}

// end signals the daemon, and keeps it down.
func end(signal syscall.Signal) func(target) (func(), bool) {
	return func(at target) (func(), bool) {
		m := at.machine
		if m.stopped || !m.daemon.Running() {
			return nil, false
		}
		m.daemon.Signal(signal)
		m.stopped, m.armed = true, false
		return func() {
			// One that takes long over its pods is killed, as systemd would.
			for deadline := time.Now().Add(10 * time.Second); m.daemon.Running() && time.Now().Before(deadline); {
				time.Sleep(20 * time.Millisecond)
			}
			m.daemon.Kill()
			m.stopped = false
		}, true
	}
}

// arm replaces the claims that go through all the points, and gives the daemon a while to reach its own.
func (s *soak) arm(at target) (func(), bool) {
	m := at.machine
	if m.stopped {
		return nil, false
	}
	m.daemon.Kill()
	m.daemon.Revive(failpoint.Variable + "=" + string(at.point))
	m.armed = true
	for _, seat := range s.seats {
		if seat.mode == "Filesystem" && len(seat.orders) == 0 {
			s.replace(seat, true, false)
		}
	}
	for deadline := time.Now().Add(6 * time.Second); m.daemon.Running() && time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		if s.collectOrders() != nil {
			s.giveOrders()
		}
	}
	return nil, true
}

func crash(p *controlplane.Process) func(target) (func(), bool) {
	return func(target) (func(), bool) {
		running := p.Running()
		p.Kill()
		return func() { p.Revive() }, running
	}
}
