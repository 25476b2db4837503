package moves

import (
	"context"
	"fmt"
	"sync"
	"time"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage/ledger"
)

// journal is what a move or a drain has to tell those who follow it, whenever they come.
type journal struct {
	mu      sync.Mutex
	entries []entry
	doing   control.MoveEvent
}

type entry struct {
	control.MoveEvent
	// wiped is the disk that must be zeroed before this is true.
	wiped model.DiskID
}

// show says what is being done, and returns whether that is news.
func (j *journal) show(doing string, doneBytes, totalBytes int64) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	before := j.doing
	j.doing = control.MoveEvent{Doing: doing, DoneBytes: doneBytes, TotalBytes: totalBytes}
	return j.doing != before
}

func (j *journal) note(text string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = append(j.entries, entry{MoveEvent: control.MoveEvent{Note: text}})
}

func (j *journal) conclude(text string, wiped model.DiskID) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries, j.doing = append(j.entries, entry{control.MoveEvent{Outcome: text}, wiped}), control.MoveEvent{}
}

func (j *journal) since(told int) ([]entry, control.MoveEvent) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.entries[told:], j.doing
}

// follow tells of a journal until the work has ended, and returns its result.
func (m *Mover) follow(ctx context.Context, j *journal, ended func() (bool, error), tell func(control.MoveEvent)) error {
	var last control.MoveEvent
	for told := 0; ; {
		done, result := ended()
		entries, doing := j.since(told)
		for _, e := range entries {
			if err := m.awaitWipe(ctx, e.wiped, tell); err != nil {
				return err
			}
			tell(e.MoveEvent)
		}
		if told += len(entries); done {
			return result
		}
		if doing != last && doing.Doing != "" {
			last = doing
			tell(doing)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pollPeriod):
		}
	}
}

// awaitWipe returns once the disk that an old copy had, if any, is zeroed.
func (m *Mover) awaitWipe(ctx context.Context, id model.DiskID, tell func(control.MoveEvent)) error {
	if id == "" {
		return nil
	}
	return m.core.Disks.Ledger.Until(ctx, func() (bool, error) {
		view := m.core.Disks.View()
		switch record := view.State.Disks[id]; {
		case record.SetAside != "":
			return true, fmt.Errorf("the volume is on its new copy, but its old disk %s is not zeroed: %s", id, record.SetAside)
		case record.Content != ledger.Wiping:
			return true, nil
		case view.Obstacles[id] != nil:
			tell(control.MoveEvent{Doing: fmt.Sprintf("waiting to zero the old disk: %v", view.Obstacles[id])})
		default:
			tell(control.MoveEvent{Doing: "zeroing the old disk", DoneBytes: record.WipedBytes, TotalBytes: record.SizeBytes})
		}
		return false, nil
	})
}
