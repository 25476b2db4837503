package scheduler

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"berth.io/berth/api/v1alpha1"
)

func TestAPodsClaimsAreReservedTogetherOrNotAtAll(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("fast", 100), rawPool(1))
	c.filters(c.pod("big", claimOf("data", "fast", 90), claimOf("wal", "fast", 20)), "a", `needs 110Gi of pool "fast" (data 90Gi, wal 20Gi)`)

	mixed := c.pod("mixed", claimOf("log", "fast", 10), claimOf("disk", "raw", 5))
	c.filters(mixed, "a", "")
	c.mustReserve(c.pod("rival", claimOf("last", "raw", 5)), "a")
	if err := c.Reserve(mixed, "a"); err == nil || !strings.Contains(err.Error(), "1 disk missing") {
		t.Fatalf("Reserve with no disk left: %v", err)
	}
	c.hasFree("a", 100)
}

func TestASharedClaimIsChargedOnceUntilItsLastPodLetsGo(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("fast", 100))
	c.addNode("b", filePool("fast", 100))
	shared := claimOf("shared", "fast", 100)
	first, early := c.pod("first", shared), c.pod("early", shared)
	c.mustReserve(first, "a")
	c.filters(c.pod("late", shared), "a", "")
	c.filters(c.pod("late", shared), "b", `claim "shared" is being provisioned on node "a"`)
	if c.Reserve(early, "b") == nil {
		t.Fatal("one claim was reserved on two nodes")
	}
	c.mustReserve(early, "a")
	c.Unreserve(first, "a")
	c.Unreserve(first, "a")
	c.hasFree("a", 0)
	c.Unreserve(early, "a")
	c.hasFree("a", 100)
}

func TestABoundClaimsPodReturnsToItsNodeEvenIfFullOrSilent(t *testing.T) {
	c := newCluster(t)
	c.Observe(nodeOf("a"))
	c.addNode("b", filePool("fast", 100))
	c.Observe(&corev1.PersistentVolume{ObjectMeta: named("pvc-data"), Spec: corev1.PersistentVolumeSpec{
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: v1alpha1.CSIDriverName}},
		NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: v1alpha1.TopologyKey, Operator: corev1.NodeSelectorOpIn, Values: []string{"a"}}},
		}}}},
	}})
	needs := c.pod("db", bound(claimOf("data", "fast", 100)))
	c.filters(needs, "a", "")
	c.filters(needs, "b", `volume "pvc-data" is on node "a"`)
}

func TestAClaimThatIsBeingProvisionedKeepsItsSpaceWithoutItsPod(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("fast", 100))
	claim := claimOf("data", "fast", 30)
	claim.ResourceVersion = "9"
	needs := c.pod("db", claim)
	c.mustReserve(needs, "a")
	written := selected(claim, "a")
	written.ResourceVersion = "10"
	c.catchUp(written)
	c.Unreserve(needs, "a")
	c.Observe(claim)
	c.hasFree("a", 70)

	c.Forget(written)
	c.catchUp(written)
	c.hasFree("a", 100)
}

func TestAClaimThatIsBoundToAnOlderVolumeGivesItsSpaceBack(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("fast", 100))
	c.mustReserve(c.pod("db", claimOf("data", "fast", 30)), "a")
	claim := claimOf("data", "fast", 30)
	claim.Spec.VolumeName = "retained"
	c.Observe(claim)
	c.hasFree("a", 100)
}

func TestOnlyANodeWhoseAgentIsReadyGetsNewVolumes(t *testing.T) {
	c := newCluster(t)
	needs := c.pod("db", claimOf("data", "fast", 1))
	c.filters(needs, "a", "no berth agent has reported")
	c.addNode("a", filePool("other", 100))
	c.filters(needs, "a", `there is no pool "fast"`)

	storage := storageOf("a", nil, filePool("fast", 100))
	storage.Status.Conditions[0].Status = metav1.ConditionUnknown
	c.Observe(storage)
	c.filters(needs, "a", "silent")

	heir := nodeOf("heir")
	heir.Labels = map[string]string{v1alpha1.TopologyKey: "a"}
	storage = storageOf("a", nil, filePool("fast", 100))
	storage.Status.NodeName = "heir"
	c.Observe(heir)
	c.Observe(storage)
	c.filters(needs, "heir", "")
	c.filters(needs, "a", `is on node "heir"`)
}

func TestAClaimThatNoNodeCouldServeIsRefusedWithItsCause(t *testing.T) {
	c := newCluster(t)
	odd := classOf("odd")
	odd.Parameters["speed"] = "high"
	many := claimOf("many", "fast", 1)
	many.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
	c.Observe(odd)
	for cause, claim := range map[string]*corev1.PersistentVolumeClaim{
		`unknown parameter "speed"`: claimOf("odd", "odd", 1), "ReadWriteMany": many, `no StorageClass "absent"`: claimOf("lost", "absent", 1),
	} {
		c.Observe(claim)
		if _, err := c.Needs(podOf("db", claim)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%v, want %q", err, cause)
		}
	}
}

func TestSpreadClaimsGetDifferentDisks(t *testing.T) {
	c := newCluster(t)
	beside := filePool("other", 100)
	beside.Filesystem = "fast"
	c.addNode("one", filePool("fast", 100), beside, rawPool(1))
	c.addNode("two", filePool("fast", 100), filePool("other", 100), rawPool(2))
	spread := func(name, pool string) *corev1.PersistentVolumeClaim {
		claim := claimOf(name, pool, 1)
		claim.Annotations = map[string]string{v1alpha1.SpreadAnnotation: "db"}
		return claim
	}
	c.filters(c.pod("db", spread("data", "fast"), spread("wal", "fast")), "two", "would be on one filesystem")
	c.filters(c.pod("db", spread("data", "fast"), claimOf("wal", "fast", 1)), "two", "")
	for reason, claims := range map[string][]*corev1.PersistentVolumeClaim{
		`data (pool "fast") and wal (pool "other")`: {spread("data", "fast"), spread("wal", "other")},
		"would be on one filesystem":                {bound(spread("data", "fast")), spread("wal", "other")},
		"1 disk missing":                            {spread("data", "raw"), spread("wal", "raw")},
	} {
		c.filters(c.pod("db", claims...), "one", reason)
		c.filters(c.pod("db", claims...), "two", "")
	}
}

func TestScoreSpreadsOrPacksAndCountsReservations(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("fast", 100))
	c.mustReserve(c.pod("first", claimOf("first", "fast", 50)), "a")
	needs := c.pod("db", claimOf("data", "fast", 25))
	if spread, pack := c.score(needs, nodeOf("a"), spreading), c.score(needs, nodeOf("a"), packing); spread != 25 || pack != 75 {
		t.Fatalf("scores of %d and %d, want 25 and 75", spread, pack)
	}
}

func TestRacingReservationsExactlyFillANode(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("fast", 100))
	var won atomic.Int32
	var racers sync.WaitGroup
	for i := range 200 {
		needs := c.pod(fmt.Sprint(i), claimOf(fmt.Sprint(i), "fast", 2))
		racers.Go(func() {
			if c.Filter(needs, nodeOf("a")) == nil && c.Reserve(needs, "a") == nil {
				won.Add(1)
			}
		})
	}
	if racers.Wait(); won.Load() != 50 {
		t.Fatalf("%d claims of 2Gi were reserved in 100Gi", won.Load())
	}
}

func TestFilterAndScoreNeedNoLock(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", filePool("fast", 100), rawPool(1))
	needs := c.pod("db", claimOf("data", "fast", 1), claimOf("disk", "raw", 1))
	c.mu.Lock()
	defer c.mu.Unlock()
	c.filters(needs, "a", "")
	if c.score(needs, nodeOf("a"), spreading) == 0 {
		t.Fatal("a node with space scored 0")
	}
}

func TestArgsAreDecodedStrictly(t *testing.T) {
	for raw, want := range map[string]string{
		`{}`: "Spread", `{"strategy":"Pack"}`: "Pack", `{"strategy":"Tight"}`: `"Tight" is neither`, `{"plan":1}`: `unknown field "plan"`,
	} {
		parsed, err := parseArgs(&runtime.Unknown{Raw: []byte(raw)})
		if err == nil && string(parsed.Strategy) != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, %v; want %s", raw, parsed, err, want)
		}
	}
}

func BenchmarkFilterAndScore(b *testing.B) {
	c := newCluster(b)
	var nodes []*corev1.Node
	for i := range 5000 {
		nodes = append(nodes, nodeOf(fmt.Sprint("node-", i)))
		c.addNode(nodes[i].Name, filePool("fast", 100))
	}
	needs := c.pod("db", claimOf("data", "fast", 1))
	for i := 0; b.Loop(); i++ {
		if node := nodes[i%len(nodes)]; c.Filter(needs, node) != nil || c.score(needs, node, spreading) == 0 {
			b.Fatal("no fit")
		}
	}
}
