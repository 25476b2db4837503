package scheduler

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// waking returns a check of which of the pods have been woken since the last check.
func (c cluster) waking(pods ...*corev1.Pod) func(want ...string) {
	var woken []string
	for _, pod := range pods {
		_, _ = c.await(pod, func(pod *corev1.Pod) { woken = append(woken, pod.Name) })
	}
	return func(want ...string) {
		c.t.Helper()
		if slices.Sort(woken); !slices.Equal(slices.Compact(woken), want) {
			c.t.Fatalf("woke %v, want %v", woken, want)
		}
		woken = nil
	}
}

func TestOnlyThePodsThatNewSpaceHelpsAreWoken(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("fast", 10), rawPool(0))
	first := c.pod("first", claimOf("first", "fast", 10))
	c.mustReserve(first, "a")
	small, large := claimOf("small", "fast", 10), claimOf("large", "fast", 50)
	c.Observe(small)
	c.Observe(large)
	woke := c.waking(podOf("small", small), podOf("large", large), podByLimit("disk", "", 1))

	c.Observe(storageOf("a", nil, filePool("fast", 15), rawPool(0)))
	woke()
	c.Unreserve(first, "a")
	woke("small")
	c.Observe(storageOf("a", nil, filePool("fast", 15), rawPool(1)))
	woke("disk")
	c.Forget(podOf("small", small))
	c.addNode("b", filePool("fast", 100))
	woke("large")
}

func TestAPodIsWokenWhenItsClaimOrClassArrivesOrMoves(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("late", 0))
	claim := claimOf("data", "late", 1)
	woke := c.waking(podOf("db", claim))
	c.Observe(claim)
	woke("db")
	c.Observe(classOf("late"))
	woke("db")
	c.Observe(claim)
	woke()
	c.Observe(selected(claim, "a"))
	woke("db")
	c.Observe(claim)
	woke("db")
	c.Observe(bound(claim))
	woke("db")
}

func TestAPodIsWokenWhenTheOtherDoorSettles(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", rawPool(2))
	c.mustReserve(c.pod("claimant", claimOf("disk", "raw", 5)), "a")
	woke := c.waking(podByLimit("tenant", "", 1))
	c.Observe(storageOf("a", []string{"pvc-disk"}, rawPool(1)))
	woke("tenant")
}
