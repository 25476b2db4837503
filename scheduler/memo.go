package scheduler

import (
	"sync/atomic"

	"k8s.io/kube-scheduler/framework"
)

// cycle is a pod's Needs in its CycleState.
type cycle struct {
	Needs
	// state is the one that PreFilter was given, and nil in a clone.
	state framework.CycleState
}

func (c *cycle) Clone() framework.StateData { return &cycle{Needs: c.Needs} }

// cycleOf returns nil for a pod that wants nothing of berth.
func cycleOf(state framework.CycleState) *cycle {
	data, _ := state.Read(Name)
	c, _ := data.(*cycle)
	return c
}

// memo spares the calls that are made for each node their lookups, which cost
// more than the placement does. A profile schedules one pod at a time.
type memo struct {
	latest atomic.Pointer[cycle]
	// scores has what Filter found while the node's capacity was in the CPU's cache,
	// under the generation of its NodeInfo, which no two nodes share.
	scores [8192]atomic.Int64
}

const scoreBits = 8

func (m *memo) cycleOf(state framework.CycleState) *cycle {
	if c := m.latest.Load(); c != nil && c.state == state {
		return c
	}
	return cycleOf(state)
}

func (m *memo) slot(generation int64) *atomic.Int64 {
	return &m.scores[uint64(generation)%uint64(len(m.scores))]
}

func (m *memo) note(node framework.NodeInfo, score int) {
	generation := node.GetGeneration()
	m.slot(generation).Store(generation<<scoreBits | int64(score))
}

// score finds nothing if another node has taken the slot.
func (m *memo) score(node framework.NodeInfo) (score int64, found bool) {
	generation := node.GetGeneration()
	noted := m.slot(generation).Load()
	return noted & (1<<scoreBits - 1), generation != 0 && noted>>scoreBits == generation
}
