package eviction

import (
	"context"
	"errors"
	"fmt"
	"time"
)

var errNoMemoryVictim = errors.New("the node is low on memory, and no pod is evicted, since none that may be is the cause")

type memoryWatch struct {
	*Monitor
	measuring pace
}

func (w *memoryWatch) look(ctx context.Context) error {
	s, err := readMemory(w.Proc, w.Memory)
	if err != nil {
		return fmt.Errorf("cannot measure memory: %w", err)
	}
	if !s.short() {
		return nil
	}
	if !w.Shared {
		w.raiseCondition(s)
	}
	if !w.measuring.due() {
		return errNoMemoryVictim
	}
	began, used := time.Now(), w.node.Memory(ctx)
	var holders []holder
	var total int64
	for _, pod := range w.node.Pods() {
		if total += used[pod.UID]; pod.Stage == Active {
			holders = append(holders, holder{pod, used[pod.UID]})
		}
	}
	h, found := victim(s, holders)
	if !found || w.Shared && 2*total < s.capacity-s.free {
		w.measuring.rest(began, 0)
		return errNoMemoryVictim
	}
	// Measuring is slow while memory is short, and the kernel may have killed the cause meanwhile.
	if s, err = readMemory(w.Proc, w.Memory); err != nil || !s.short() {
		return err
	}
	w.evict(ctx, s, h)
	return nil
}
