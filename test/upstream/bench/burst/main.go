// Command burst fills a cluster exactly with pods that all wait at once, under
// each scheduler. Everything is real but the kubelets.
package main

import (
	"context"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/test/upstream/scheduling/rig"
)

var (
	sizes    = flag.String("sizes", "10x1000,100x10000", "the clusters to fill, each as NODESxPODS")
	qps      = flag.Int("qps", 100, "calls a second for the scheduler, the provisioner and the controller manager")
	patience = flag.Duration("patience", 2*time.Minute, "how long no pod may be bound before the rest count as stuck")
	limit    = flag.Duration("limit", 30*time.Minute, "when the rest count as stuck in any case")
)

// pairEvery gives one pod in ten two claims.
const pairEvery = 10

type outcome struct {
	// seconds runs from the scheduler's start to its last binding.
	seconds, failures, stuck, half float64
}

func main() { rig.Main("burst", measure) }

func measure(t *testing.T) (results []bench.Result) {
	// The control plane shares this machine's processors, so it trades memory for them.
	t.Setenv("GOGC", "400")
	for size := range strings.SplitSeq(*sizes, ",") {
		var nodes, pods int
		if _, err := fmt.Sscanf(size, "%dx%d", &nodes, &pods); err != nil || nodes < 1 || pods < 1 || pods%nodes != 0 {
			t.Fatalf("-sizes: %q is not NODESxPODS, with the same number of pods for each node", size)
		}
		var berth, stock outcome
		if !t.Run(size, func(t *testing.T) { berth = fill(t, rig.Berth, nodes, pods) }) ||
			!t.Run(size, func(t *testing.T) { stock = fill(t, rig.Stock, nodes, pods) }) {
			t.FailNow()
		}
		name := fmt.Sprintf("%d nodes, %d pods: ", nodes, pods)
		results = append(results,
			bench.Result{Name: name + "failed provisionings", Berth: berth.failures, Baseline: &stock.failures, Target: "0", Met: berth.failures == 0},
			bench.Result{Name: name + "stuck pods", Berth: berth.stuck, Baseline: &stock.stuck, Target: "0", Met: berth.stuck == 0},
			bench.Result{Name: name + "half-provisioned pods", Berth: berth.half, Baseline: &stock.half, Target: "0 on both", Met: berth.half+stock.half == 0},
			bench.AtMostTimes(name+"time to the last binding, s", berth.seconds, stock.seconds, 1))
	}
	return results
}

// fill gives the stock scheduler capacity objects, and berth-scheduler none.
func fill(t *testing.T, scheduler rig.Kind, nodes, pods int) (o outcome) {
	r := rig.Start(t, scheduler == rig.Stock)
	r.StartAgents(nodes, int64(pods/nodes)*rig.Share)
	provisioning := r.StartProvisioning(*qps)
	r.Each(pods, func(ctx context.Context, i int) error { return r.SubmitShare(ctx, i, scheduler, pairEvery) })
	bound := r.CountBound()

	start := time.Now()
	r.StartScheduler(scheduler, rig.Alone(*qps)...)
	done, last := 0, start
	for shown := start; done < pods && time.Since(last) < *patience && time.Since(start) < *limit; time.Sleep(20 * time.Millisecond) {
		if now := int(bound.Load()); now > done {
			done, last = now, time.Now()
		}
		if time.Since(shown) > 30*time.Second {
			shown = time.Now()
			rig.Progress("%s: %d of %d pods", scheduler.Name, done, pods)
		}
	}
	o = outcome{last.Sub(start).Seconds(), float64(provisioning.Failures()), float64(pods - done), float64(halfProvisioned(t, r))}
	rig.Progress("%s: %d of %d pods in %.1f s, with %.0f failures", scheduler.Name, done, pods, o.seconds, o.failures)
	if done == pods {
		r.AwaitFree(nodes, 0)
	}
	return o
}

// halfProvisioned counts the pods without a node that have some of their volumes.
func halfProvisioned(t *testing.T, r *rig.Rig) (count int) {
	pods, err := r.Berth.Pods.Where("spec.nodeName", "").List(t.Context())
	r.Must(err)
	volumes, err := r.Berth.Volumes.List(t.Context())
	r.Must(err)
	homes := map[string]string{}
	for _, v := range volumes {
		if nodecapacity.Holds(v) {
			homes[v.Spec.ClaimName] = v.Spec.Node
		}
	}
	for _, pod := range pods {
		claims := podspec.ClaimNames(pod)
		if slices.ContainsFunc(claims, func(claim string) bool { return homes[claim] != homes[claims[0]] }) {
			count++
		}
	}
	return count
}
