package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/testbed/bench"
)

// exits is how many containers are killed under each restart policy.
const exits = 20

// policies go to the pods in turn.
var policies = []string{"Always", "Never"}

// fullNode is berth on this machine, with its own containerd.
type fullNode struct {
	*daemon
	settings
	root    string
	runtime bare
}

func native(ctx context.Context, s settings) (results []bench.Result, err error) {
	n := fullNode{settings: s, root: filepath.Join(os.TempDir(), "root")}
	if n.daemon, err = launchBerth(s.berth, n.root, "--network", s.network, "--image-archive", built("example.tar")); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, n.stop()) }()
	if err := n.await(10*time.Millisecond, func() bool { return socket.Live(ctx, control.Socket(n.root)) }); err != nil {
		return nil, err
	}
	if n.runtime, err = dialBare(filepath.Join(n.root, "containerd", "containerd.sock"), runtimeapi.NamespaceMode_POD); err != nil {
		return nil, err
	}
	if s.memoryOnly {
		if _, err := n.apply(ctx); err != nil {
			return nil, err
		}
		return n.idleResults()
	}
	start, err := n.starts(ctx)
	if err != nil {
		return nil, err
	}
	idle, err := n.idleResults()
	if err != nil {
		return nil, err
	}
	results, err = n.exits(ctx)
	return slices.Concat([]bench.Result{start}, idle, results), err
}

func (n fullNode) idleResults() ([]bench.Result, error) {
	cost, err := n.daemon.idle(n.settings.idle)
	if err != nil {
		return nil, err
	}
	when := fmt.Sprintf("idle with %d pods", n.pods)
	return append(cost.memory.Results(when, 45), bench.AtMost(when+": CPU (% of a core)", cost.percentOfCore, 1)), nil
}

// starts times the baseline and berth in turn, and leaves berth's last pods running.
func (n fullNode) starts(ctx context.Context) (bench.Result, error) {
	var berth, baseline []float64
	var keys []manifest.Key
	for range max(n.rounds, 1) {
		if _, err := routes.Delete.Call(ctx, n.root, routes.Deletion{Keys: keys}); err != nil {
			return bench.Result{}, err
		}
		took, err := n.runtime.time(ctx, n.pods)
		if err != nil {
			return bench.Result{}, err
		}
		began := time.Now()
		if keys, err = n.apply(ctx); err != nil {
			return bench.Result{}, err
		}
		berth, baseline = append(berth, time.Since(began).Seconds()), append(baseline, took.Seconds())
	}
	name := fmt.Sprintf("%d pods at once, to all ready, median (s)", n.pods)
	return bench.AtMostTimes(name, bench.Percentile(berth, 50), bench.Percentile(baseline, 50), 1.25), nil
}

// apply goes from manifests' text to statuses that say ready, by the calls of berth apply --wait.
func (n fullNode) apply(ctx context.Context) (keys []manifest.Key, _ error) {
	var text []byte
	for i := range n.pods {
		text = append(text, podText(fmt.Sprint("p", i), "restartPolicy: "+policies[i%len(policies)])...)
	}
	set, err := manifest.Parse("pods", text)
	if err != nil {
		return nil, err
	}
	var items store.Items
	for _, d := range set.Documents {
		items, keys = append(items, d.Object), append(keys, manifest.KeyOf(d.Object))
	}
	if _, err := routes.Apply.Call(ctx, n.root, items); err != nil {
		return nil, err
	}
	_, err = routes.Await.Call(ctx, n.root, routes.Wait{Keys: keys})
	return keys, err
}

// exits kills containers one at a time. The baseline is when the runtime tells of the
// exit, and berth's time adds at least one poll of all the pods.
func (n fullNode) exits(ctx context.Context) (results []bench.Result, _ error) {
	berth, baseline := map[string][]float64{}, map[string][]float64{}
	for i := range min(n.pods, exits*len(policies)) {
		id, pid, err := n.runtime.process(ctx, fmt.Sprint("p", i))
		if err != nil {
			return nil, err
		}
		policy, began := policies[i%len(policies)], time.Now()
		if err := syscall.Kill(pid, syscall.SIGKILL); err != nil {
			return nil, err
		}
		if err := n.await(2*time.Millisecond, func() bool { return n.runtime.exited(ctx, id) }); err != nil {
			return nil, err
		}
		baseline[policy] = append(baseline[policy], bench.Milliseconds(time.Since(began)))
		if err := n.awaitStatus(ctx, 2*time.Millisecond, func(ids running) bool { return !ids[id] }); err != nil {
			return nil, err
		}
		berth[policy] = append(berth[policy], bench.Milliseconds(time.Since(began)))
		time.Sleep(500 * time.Millisecond) // Its restart or its end is then over.
	}
	for _, policy := range policies[:len(berth)] {
		for _, p := range []float64{50, 95} {
			result := bench.AtMost(fmt.Sprintf("exit to status under restartPolicy %s, p%g (ms)", policy, p), bench.Percentile(berth[policy], p), 100)
			result.Baseline = new(bench.Percentile(baseline[policy], p))
			results = append(results, result)
		}
	}
	return results, nil
}
