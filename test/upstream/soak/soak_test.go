package soak_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/soak/journal"
)

var (
	faults    = flag.Int("faults", 20, "how many faults each system must survive")
	seed      = flag.Uint64("seed", 1, "the seed of the faults and of the pods' comings and goings")
	limit     = flag.Duration("limit", 20*time.Minute, "how long each system may take over them")
	only      = flag.String("only", "", "draw only the faults whose names match this regular `expression`")
	moveEvery = flag.Int("move-every", 10, "try to move a claim before one fault in this many, or never for 0")
	// The default outlasts the longest back-off of a container.
	patience = flag.Duration("patience", 6*time.Minute, "how long it may take to converge")
)

// round is how many faults there are between two rests, at which all must converge.
const round = 25

func TestMain(m *testing.M) { testbed.Main(m) }

func TestStandalone(t *testing.T) { newSoak(t, startAlone).run() }

func TestCluster(t *testing.T) { newSoak(t, startCluster).run() }

type soak struct {
	system
	t       *testing.T
	random  *rand.Rand
	journal journal.Journal
	seats   []*seat
	batches sync.WaitGroup
	// repairs has, for each step to come, what ends the faults that last until it.
	repairs [][]func()
	// drawn and struck count the faults by name, and history has the steps since the last rest.
	drawn, struck map[string]int
	history       []string
	failpoints    int
	// whims is apart from random, so that a seed gives the same faults with moves and without.
	whims *rand.Rand
	// moves counts the moves by how they have ended.
	moves map[string]int
}

func newSoak(t *testing.T, start func(testing.TB) system) *soak {
	dir := t.TempDir()
	s := &soak{t: t, random: rand.New(rand.NewPCG(*seed, 0)), journal: journal.Journal(dir), drawn: map[string]int{}, struck: map[string]int{}}
	s.whims, s.moves = rand.New(rand.NewPCG(*seed, 1)), map[string]int{}
	t.Cleanup(func() {
		s.batches.Wait()
		testbed.AssertNoLeaks(t, filepath.Dir(dir))
	})
	s.system = start(t)
	s.faults = slices.Concat(s.faults, s.machineFaults(), s.tenantFaults())
	// A cluster keeps the owners of disks outside the root, so a backup cannot take them back.
	if _, lone := s.front.(alone); lone {
		s.faults = append(s.faults, s.mishap("run a backup of the root", s.restoreRoot))
	}
	if s.faults = slices.DeleteFunc(s.faults, func(f fault) bool { return !regexp.MustCompile(*only).MatchString(f.name) }); len(s.faults) == 0 {
		t.Fatalf("no fault matches %q", *only)
	}
	for _, door := range doors {
		seat := &seat{door: door}
		s.seats = append(s.seats, seat)
		s.fill(seat)
	}
	t.Cleanup(func() {
		if t.Failed() {
			s.explain()
			s.repairAll()
		}
	})
	return s
}

func (s *soak) run() {
	start := time.Now()
	s.rest()
	for count := 0; count < *faults; {
		if time.Since(start) > *limit {
			s.t.Fatalf("only %d of %d faults fit in %v", count, *faults, *limit)
		}
		if !s.step() {
			continue
		}
		if count++; count%round == 0 || count == *faults {
			s.rest()
			s.t.Logf("converged after %d faults, in %v", count, time.Since(start).Round(time.Second))
		}
	}
	s.empty()
	owners, writes, err := s.journal.Totals()
	check(s.t, err)
	s.t.Logf("seed %d: %d faults and %d more deaths at failpoints; %d tenancies made %d synced writes", *seed, *faults, s.failpoints, owners, writes)
	for _, name := range slices.Sorted(maps.Keys(s.drawn)) {
		s.t.Logf("%5d  %s", s.struck[name], name)
		if s.struck[name] == 0 && s.drawn[name] >= round {
			s.t.Errorf("%q was drawn %d times, and never took effect", name, s.drawn[name])
		}
	}
	var moves int
	for _, verdict := range slices.Sorted(maps.Keys(s.moves)) {
		s.t.Logf("%5d  moves %s", s.moves[verdict], verdict)
		moves += s.moves[verdict]
	}
	if s.moves[arrived] == 0 && (moves >= round/2 || *moveEvery > 0 && *faults >= 4*round**moveEvery) {
		s.t.Errorf("none of %d moves arrived", moves)
	}
}

// step replaces some pods, perhaps starts a move, and draws a fault, and says whether that took effect.
func (s *soak) step() bool {
	leaver, leaves, withClaim := pick(s.random, s.seats), s.random.IntN(4) > 0, s.random.IntN(2) == 0
	m := pick(s.random, s.machines)
	at := target{m, pick(s.random, m.disks), pick(s.random, s.seats), pick(s.random, points), s.random.IntN(1 << 16)}
	fault, lasts := s.drawFault(), max(0, s.random.IntN(4)-1)
	// Short pauses hit a change half way, and long ones let it finish.
	before, after := time.Duration(s.random.IntN(1000))*time.Millisecond, pick(s.random, []time.Duration{0, time.Second / 2, time.Second, 5 * time.Second})

	if *moveEvery > 0 && s.whims.IntN(*moveEvery) == 0 {
		s.startMove(s.drawWhim())
	}
	// Orders that pile up would all be for pods that never run.
	if leaves && len(leaver.orders) == 0 {
		s.note("replace %s (with its claim: %t)", leaver.podName(), withClaim)
		s.replace(leaver, withClaim, false)
	}
	s.giveOrders()
	time.Sleep(before)
	repair, struck := fault.strike(at)
	if s.drawn[fault.name]++; struck {
		s.note("%s (%s, %s, %s, %s)", fault.name, m.name, at.disk.link, at.seat.name, at.point)
		s.struck[fault.name]++
	}
	s.repairs = append(s.repairs, make([][]func(), max(0, lasts+1-len(s.repairs)))...)
	if struck && repair != nil {
		s.repairs[lasts] = append(s.repairs[lasts], repair)
	}
	s.repairNext()
	s.supervise()
	if slices.ContainsFunc(s.repairs, func(due []func()) bool { return len(due) > 0 }) {
		after = min(after, time.Second)
	}
	acks := s.acks()
	_ = s.await(after, func() error { return s.allWrite(acks) }) // Only a rest must converge.
	return struck
}

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }

func (s *soak) drawFault() fault {
	var urn []fault
	for _, f := range s.faults {
		urn = append(urn, slices.Repeat([]fault{f}, f.weight)...)
	}
	return pick(s.random, urn)
}

func (s *soak) repairNext() {
	for _, repair := range s.repairs[0] {
		repair()
	}
	s.repairs = s.repairs[1:]
}

func (s *soak) repairAll() {
	for len(s.repairs) > 0 {
		s.repairNext()
	}
	for _, m := range s.machines {
		if m.armed {
			m.daemon.Kill()
			m.armed = false
		}
	}
	s.supervise()
}

// supervise starts each berth that has ended, as its unit would.
func (s *soak) supervise() {
	for _, m := range s.machines {
		if m.stopped || m.daemon.Running() {
			continue
		}
		status := m.daemon.Wait()
		if m.armed && status == -1 {
			s.failpoints++
		}
		s.note("start berth on %s, which ended with %d", m.name, status)
		m.armed = false
		m.daemon.Revive()
	}
}

func (s *soak) note(format string, args ...any) {
	s.history = append(s.history, time.Now().Format("15:04:05.000 ")+fmt.Sprintf(format, args...))
}

func (s *soak) explain() {
	s.t.Logf("with seed %d, since the last rest:\n%s\n%s", *seed, strings.Join(s.history, "\n"), s.describe())
	for _, m := range s.machines {
		disks, _ := m.berth(m.listDisks()...).CombinedOutput()
		volumes, _ := m.berth("volumes").CombinedOutput()
		log := m.daemon.WholeLog()
		s.t.Logf("%s:\n%s%s%s", m.name, disks, volumes, log[max(len(log)-32768, 0):])
	}
}
