// Command scheduler measures what the plugin costs in large clusters, and how
// fast each scheduler places pods there. The API server and the schedulers are
// real; a stand-in writes what the provisioner, the controller and the agents would.
package main

import (
	"context"
	"flag"
	"fmt"
	"testing"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/test/upstream/scheduling/rig"
)

var (
	small    = flag.Int("small", 500, "nodes in the smaller cluster")
	large    = flag.Int("large", 5000, "nodes in the larger cluster")
	pods     = flag.Int("pods", 3000, "pods to place, each with one claim")
	qps      = flag.Int("qps", 2000, "calls a second for each scheduler")
	window   = flag.Duration("window", 90*time.Second, "when to stop a scheduler that has not placed them all")
	profiles = flag.String("profiles", "", "a directory in which to keep berth-scheduler's CPU profiles")
)

type outcome struct {
	podsPerSecond float64
	// These are of the plugin, so the stock scheduler has none.
	percentOfCycle, nanosecondsPerNode float64
}

func main() { rig.Main("scheduler", measure) }

func measure(t *testing.T) []bench.Result {
	run := func(scheduler rig.Kind, nodes int) (o outcome) {
		if !t.Run(fmt.Sprint(scheduler.Name, nodes), func(t *testing.T) { o = place(t, scheduler, nodes) }) {
			t.FailNow()
		}
		return o
	}
	few, many, stock := run(rig.Berth, *small), run(rig.Berth, *large), run(rig.Stock, *large)
	return []bench.Result{
		bench.AtMost(fmt.Sprintf("%d nodes: the plugin's share of the scheduling cycle, %%", *small), few.percentOfCycle, 5),
		bench.AtMost(fmt.Sprintf("%d nodes: the plugin's share of the scheduling cycle, %%", *large), many.percentOfCycle, 5),
		bench.AtMostTimes(fmt.Sprintf("%d nodes against %d: the plugin's time per node, ns", *large, *small), many.nanosecondsPerNode, few.nanosecondsPerNode, 1.5),
		bench.AtLeastTimes(fmt.Sprintf("%d nodes: pods placed per second", *large), many.podsPerSecond, stock.podsPerSecond, 2),
	}
}

// place leaves node sampling at its default for both schedulers. Only the stock one gets capacity objects.
func place(t *testing.T, kind rig.Kind, nodes int) (o outcome) {
	r := rig.Start(t, kind == rig.Stock)
	startStandIn(r, nodes, kind == rig.Stock)
	r.Each(*pods, func(ctx context.Context, i int) error {
		return r.Submit(ctx, rig.PodName(i), kind, rig.Claim(rig.PodName(i), int64(1+i%16)*units.Gi))
	})
	bound := r.CountBound()

	scheduler := r.StartScheduler(kind, rig.Alone(*qps)...)
	start, profiler := time.Now(), startProfiler(r, scheduler)
	for int(bound.Load()) < *pods && time.Since(start) < *window {
		time.Sleep(20 * time.Millisecond)
	}
	placed, seconds := bound.Load(), time.Since(start).Seconds()
	o.podsPerSecond = float64(placed) / seconds
	rig.Progress("%s, %d nodes: %d pods in %.1f s", kind.Name, nodes, placed, seconds)
	if cost := profiler.finish(); kind == rig.Berth {
		o.percentOfCycle, o.nanosecondsPerNode = 100*cost.plugin.Seconds()/cost.cycle.Seconds(), float64(cost.plugin)/cost.nodes
		rig.Progress("the plugin took %v of the cycle's %v, for %.0f nodes", cost.plugin, cost.cycle, cost.nodes)
		profiler.keep(*profiles, nodes)
	}
	return o
}
