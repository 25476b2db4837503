package keylock_test

import (
	"context"
	"sync"
	"testing"

	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/testbed"
)

func TestAWaiterHoldsNoKeyAndGivesUpWithItsContext(t *testing.T) {
	var locks keylock.Locks[string]
	release, err := locks.Lock(t.Context(), "a")
	testbed.Check(t, err)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = locks.Lock(ended, "b", "a")
	testbed.WantError(t, err, "canceled")
	if _, busy := locks.Try("b"); busy != nil {
		t.Error("a key that nobody holds is busy")
	}
	_, busy := locks.Try("a")
	release()
	<-busy
	if _, busy := locks.Try("a"); busy != nil {
		t.Error("a key is busy after its release")
	}
}

func TestCallersTakeTurnsWhateverTheOrderOfTheirKeys(t *testing.T) {
	var locks keylock.Locks[int]
	var callers sync.WaitGroup
	var counts [3]int
	for _, keys := range [][]int{{0, 1}, {1, 0}, {1, 2}, {2, 0}, {2, 2}} {
		callers.Go(func() {
			for range 100 {
				release, _ := locks.Lock(t.Context(), keys...)
				counts[keys[0]]++
				counts[keys[1]]++
				release()
			}
		})
	}
	callers.Wait()
	testbed.WantEqual(t, "the counts", counts, [3]int{300, 300, 400})
}
