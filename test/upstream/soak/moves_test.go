package soak_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
)

// movePatience is how long the command may follow a move, before it is interrupted. The move goes on.
const movePatience = 20 * time.Second

// oldPoints and newPoints are the steps that a move goes through on its old node, and on its new one.
var (
	oldPoints = []failpoint.Point{
		failpoint.MoveCaughtUp, failpoint.MoveSealed, failpoint.MoveLabelled, failpoint.MoveSent, failpoint.MoveSwitching, failpoint.MoveRetired, failpoint.MoveVerified,
	}
	newPoints = []failpoint.Point{
		failpoint.MoveOpened, failpoint.MoveWritten, failpoint.MoveReceived, failpoint.MoveSwitching, failpoint.MoveActivated, failpoint.MoveSwitched,
	}
)

// place is where a copy of a volume is.
type place struct{ machine, pool string }

// whim is how a move is asked for. It is drawn whole, as a target is.
type whim struct {
	seat *seat
	// bandwidth makes a move last for some faults.
	bandwidth string
	// cancelAfter is zero for a move that is left to finish.
	cancelAfter time.Duration
	// point, if set, is where the old node is to die, or else the new one if atNew is set.
	point failpoint.Point
	atNew bool
}

// move is one that has been asked for, and has yet to be judged.
type move struct {
	claim    string
	from, to place
	// answered is closed once the commands have ended, with moved and cancelled as their errors.
	answered         chan struct{}
	moved, cancelled error
}

var errUnasked = errors.New("it was not asked for")

func (s *soak) drawWhim() whim {
	random := s.whims
	w := whim{seat: pick(random, s.seats[:claimSeats]), bandwidth: pick(random, []string{"1Gi", "4Mi", "1Mi"})}
	switch random.IntN(8) {
	case 0, 1:
		w.cancelAfter = time.Duration(1+random.IntN(3000)) * time.Millisecond
	case 2:
		w.bandwidth, w.point = "1Gi", pick(random, oldPoints)
	case 3:
		w.bandwidth, w.point, w.atNew = "1Gi", pick(random, newPoints), true
	}
	return w
}

// startMove runs berth volume move beside the faults, if the seat's claim has a volume and is not moving.
func (s *soak) startMove(w whim) {
	seat := w.seat
	if seat.move != nil || len(seat.orders) > 0 {
		return
	}
	from, err := s.placeOf(seat.claimName())
	if err != nil || from == (place{}) {
		return
	}
	m := &move{claim: seat.claimName(), from: from, to: s.elsewhere(seat, from), answered: make(chan struct{}), cancelled: errUnasked}
	armed := false
	if w.atNew {
		armed = s.armMove(m.to, w.point)
	} else if w.point != "" {
		armed = s.armMove(m.from, w.point)
	}
	s.note("move %s from %v to %v at %s (cancel after %v)", m.claim, m.from, m.to, w.bandwidth, w.cancelAfter)
	seat.move, seat.evictable = m, true
	ask, cancel := s.moveCommand(m.claim, &m.to, "--bandwidth="+w.bandwidth), s.moveCommand(m.claim, nil, "--cancel")
	s.batches.Go(func() {
		var commands sync.WaitGroup
		commands.Go(func() { m.moved = runImpatiently(ask) })
		if w.cancelAfter != 0 {
			time.Sleep(w.cancelAfter)
			m.cancelled = runImpatiently(cancel)
		}
		commands.Wait()
		close(m.answered)
	})
	// The next fault may disarm it.
	for deadline := time.Now().Add(3 * time.Second); armed && s.allRun() && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
	}
}

func (s *soak) allRun() bool {
	return !slices.ContainsFunc(s.machines, func(m *machine) bool { return !m.daemon.Running() })
}

func runImpatiently(cmd *exec.Cmd) error {
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	if err := cmd.Start(); err != nil {
		return err
	}
	defer time.AfterFunc(movePatience, func() { _ = cmd.Process.Signal(os.Interrupt) }).Stop()
	if err := cmd.Wait(); err != nil {
		text := strings.TrimSpace(out.String())
		return fmt.Errorf("%w: %s", err, text[strings.LastIndexByte(text, '\n')+1:])
	}
	return nil
}

// armMove restarts a daemon so that it dies at a point, unless a fault keeps it down.
func (s *soak) armMove(at place, point failpoint.Point) bool {
	m := s.machines[slices.IndexFunc(s.machines, func(m *machine) bool { return m.name == at.machine })]
	if m.stopped {
		return false
	}
	s.note("kill berth on %s, and again at %s", m.name, point)
	m.daemon.Kill()
	m.daemon.Revive(failpoint.Variable + "=" + string(point))
	m.armed = true
	for deadline := time.Now().Add(3 * time.Second); m.daemon.Running() && m.serves() != nil && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
	}
	return true
}

// placeOf returns where a claim's one copy is, or no place if it has none. It fails while a move has a part in any copy.
func (s *soak) placeOf(claim string) (found place, _ error) {
	for _, m := range s.machines {
		volumes, err := items[model.Volume](m, "volumes")
		if err != nil {
			return found, err
		}
		for _, v := range volumes {
			if v.ClaimName != claim {
				continue
			}
			if v.Role != "" || v.Of != "" || found != (place{}) {
				return found, fmt.Errorf("%s has a copy %s on %s, which is %q: %s", claim, v.Name, m.name, v.Role, v.Reason)
			}
			found = place{m.name, v.Pool}
		}
	}
	return found, nil
}

// tendMoves makes an evicted pod again, as its controller would, and judges the moves that have ended.
func (s *soak) tendMoves() {
	for _, seat := range s.seats {
		if seat.move == nil {
			continue
		}
		if len(seat.orders) == 0 && s.evicted(seat.podName()) {
			s.note("replace %s, which was evicted", seat.podName())
			s.replace(seat, false, false)
		}
		select {
		case <-seat.move.answered:
			s.judge(seat)
		default:
		}
	}
}

// judge holds the commands to what they have said, once the move has ended. One that has failed promises nothing.
func (s *soak) judge(seat *seat) {
	m := seat.move
	if seat.unsettled = s.movesEnded(m.claim); seat.unsettled != nil {
		return
	}
	var now place
	if now, seat.unsettled = s.placeOf(m.claim); seat.unsettled != nil {
		return
	}
	s.note("the move of %s has left it at %v; the command said %v, and of the cancel %v", m.claim, now, m.moved, m.cancelled)
	verdict := "failed"
	switch deleted := m.claim != seat.claimName(); {
	case m.moved == nil && m.cancelled == nil:
		s.t.Fatalf("the move of %s is said both to have succeeded and to be cancelled", m.claim)
	case deleted:
		verdict = "ended with the claim deleted"
	case now != m.from && now != m.to, m.moved == nil && now != m.to, m.cancelled == nil && now != m.from:
		s.t.Fatalf("%s is at %v after a move from %v to %v; the command said %v, and of the cancel %v", m.claim, now, m.from, m.to, m.moved, m.cancelled)
	case now == m.to:
		verdict = arrived
	case m.cancelled == nil:
		verdict = "were cancelled"
	default:
		s.t.Logf("a move has failed: %v", m.moved)
	}
	s.moves[verdict]++
	seat.move = nil
}

const arrived = "arrived"

func (s *soak) noMoves() (err error) {
	for _, seat := range s.seats {
		if seat.move != nil {
			err = errors.Join(err, fmt.Errorf("%s is moving", seat.move.claim), seat.unsettled)
		}
	}
	return err
}

// elsewhere is the other node, or on one machine another pool.
func (s *soak) elsewhere(seat *seat, from place) place {
	if i := slices.IndexFunc(s.machines, func(m *machine) bool { return m.name != from.machine }); i >= 0 {
		return place{s.machines[i].name, from.pool}
	}
	if from.pool == seat.class {
		return place{from.machine, sparePool}
	}
	return place{from.machine, seat.class}
}
