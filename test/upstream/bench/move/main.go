// Command move moves a full volume between two real nodes under a light writer, beside
// stopping the pod and copying its files with rsync over SSH. It checks the data after each.
package main

import (
	"flag"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/test/upstream/joined"
	"berth.io/berth/test/upstream/scheduling/rig"
)

var (
	small     = flag.Int64("small", 1024, "MiB of data in the smaller volume")
	large     = flag.Int64("large", 10240, "MiB of data in the larger volume")
	rounds    = flag.Int("rounds", 5, "moves of each kind and size")
	scheduler = flag.String("scheduler", corev1.DefaultSchedulerName, "the pod's scheduler, which may be berth-scheduler")
	timeline  = flag.Bool("timeline", false, "print what the API server shows during each of berth's moves")
	patience  = flag.Duration("patience", 20*time.Minute, "how long any one step may take")
)

const (
	pauseFactor, growthFactor = 0.05, 1.5
	writerImage               = "localhost/move-writer:1"
)

// outcome is one move's figures.
type outcome struct {
	// pause runs from the last synced write on the old copy to the first on the new one. stall is the longest between any other two.
	pause, stall time.Duration
	// bulk is how long it took until the data was durable on the new node, and whole until the old copy was erased too.
	bulk, whole time.Duration
	// left counts what the nodes still have open of the move.
	left int
}

type outcomes []outcome

func (all outcomes) percentile(p float64, of func(outcome) float64) float64 {
	var samples []float64
	for _, o := range all {
		samples = append(samples, of(o))
	}
	return bench.Percentile(samples, p)
}

// stage is a cluster whose volumes move from one node to the other.
type stage struct {
	*joined.Cluster
	from, to *joined.Node
	// ssh is the command by which from reaches to.
	ssh string
	// runs counts the workloads, whose names are never used again.
	runs int
}

func main() { rig.Main("move", measure) }

func measure(t *testing.T) (results []bench.Result) {
	if *small < 1 || *large <= *small || *rounds < 1 {
		t.Fatal("-small and -rounds must be at least 1, and -large more than -small")
	}
	s := newStage(t)
	sizes := []int64{*small, *large}
	var berth, rsync [2]outcomes
	for round := range 2 * *rounds {
		side := (round + round/2) % 2
		for i, size := range sizes {
			name, move, into := "berth", s.move, &berth[i]
			if side == 1 {
				name, move, into = "rsync", s.rsync, &rsync[i]
			}
			var o outcome
			if !t.Run(name, func(t *testing.T) { o = move(t, size*units.Mi) }) {
				t.FailNow()
			}
			rig.Progress("%s, %d MiB: unavailable for %v, copied in %v", name, size, o.pause.Round(time.Millisecond), o.bulk.Round(time.Millisecond))
			*into = append(*into, o)
		}
	}

	pause := func(o outcome) float64 { return o.pause.Seconds() }
	for i, size := range sizes {
		name := fmt.Sprintf("%d MiB: ", size)
		rate := func(o outcome) float64 { return float64(size) / o.bulk.Seconds() }
		unavailable := bench.AtMostTimes(name+"unavailable, s", berth[i].percentile(50, pause), rsync[i].percentile(50, pause), pauseFactor)
		if size == *small {
			unavailable.Target, unavailable.Met = "none", true
		}
		results = append(results, unavailable,
			bench.Figure(name+"the same in berth's worst round, s", berth[i].percentile(100, pause)),
			bench.AtLeastTimes(name+"the bulk copy, MiB/s", berth[i].percentile(50, rate), rsync[i].percentile(50, rate), 1),
			bench.Figure(name+"the longest other gap between writes in any round, ms", berth[i].percentile(100, func(o outcome) float64 { return bench.Milliseconds(o.stall) })),
			bench.Figure(name+"until the old copy is erased, s", berth[i].percentile(50, func(o outcome) float64 { return o.whole.Seconds() })))
	}
	return append(results,
		bench.AtMostTimes(fmt.Sprintf("unavailable at %d MiB against %d MiB, s", *large, *small), berth[1].percentile(50, pause), berth[0].percentile(50, pause), growthFactor),
		bench.AtMost("BPF objects and descriptors left after a move", append(berth[0], berth[1]...).percentile(100, func(o outcome) float64 { return float64(o.left) }), 0))
}

func newStage(t *testing.T) *stage {
	testbed.TempOnDisk(t)
	image := "--image-archive=" + joined.Image(t, writerImage, filepath.Join(testbed.Checkout(), "test/upstream/bench/move/writer"))
	s := &stage{Cluster: joined.Start(t)}
	s.StartController()
	if *scheduler != corev1.DefaultSchedulerName {
		s.StartScheduler()
	}
	s.from, s.to = s.Join("node-a", image), s.Join("node-b", image)
	s.from.AwaitReady(t)
	s.to.AwaitReady(t)
	s.Apply(t, fmt.Sprintf(`---
{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: files}, spec: {file: {directory: %s/pool, size: %d}}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: files}, provisioner: csi.berth.io, volumeBindingMode: WaitForFirstConsumer,
  parameters: {pool: files}}`, joined.Here, 2*volumeBytes(*large*units.Mi)))
	s.ssh = s.startSSH(t)
	return s
}

// await is testbed.Eventually for steps whose time grows with the data.
func await(t *testing.T, period time.Duration, check func() error) {
	t.Helper()
	for deadline := time.Now().Add(*patience); ; time.Sleep(period) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", *patience, err)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
