package writetrack

// fallback watches writes as they are queued, to make up for a completion that was missed. The kernel
// reports completions from interrupts, where it skips a program far more often than in the writer's own thread.
type fallback struct {
	probe
	// held has the marks of writes that may not have been seen to complete.
	held []uint64
	// unseen is the kernel's count less the program's. A write under way lowers it, and one that is missed raises it.
	unseen int64
	// relied says that a proof has rested on unseen since that was set.
	relied bool
}

// hold sets aside the marks that the next proof is about.
func (f *fallback) hold() {
	f.take(func(i int, word uint64) { f.held[i] |= word })
}

// prove says whether every write that the kernel has counted is marked in completions, which
// is complete if it has missed none itself. If it has, it is given the marks that it lacks.
func (f *fallback) prove(counted uint64, completions *probe, complete bool) bool {
	unseen := int64(counted - f.seen())
	if unseen == f.unseen {
		if !complete {
			f.relied = true
			// A write may have been queued and completed since hold.
			lacking, queued := completions.marks(), f.marks()
			for i, word := range f.held {
				lacking[i].Or(word | queued[i].Load())
			}
		}
		clear(f.held)
		return true
	}
	if complete && unseen < f.unseen {
		return true
	}
	// A rise may mean that a write was under way at each earlier reading, and then those have proved nothing.
	proven := complete && !f.relied
	f.unseen, f.relied = unseen, false
	return proven
}
