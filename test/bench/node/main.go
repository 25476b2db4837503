// Command node measures how long berth takes to start a pod, beside the same
// calls and commands made by hand on the same containerd, and its idle memory.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/berthnode"
)

const (
	claimBytes = 256 << 20
	idlePods   = 10
	idleTime   = 20 * time.Second
)

func main() {
	rounds := flag.Int("rounds", 40, "how many pods to start in each way")
	network := flag.String("network", "bridge", "berth's --network")
	binary := flag.String("berth", filepath.Join(testbed.Checkout(), "bin", "berth"), "the program to measure")
	memoryOnly := flag.Bool("memory", false, "measure only memory")
	flag.Parse()
	if *memoryOnly {
		*rounds = 0
	}
	testbed.Run(func() int {
		if err := measure(context.Background(), *binary, *network, *rounds); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	})
}

// starter starts one pod, and returns the way to remove it.
type starter func(ctx context.Context, name string, withClaim bool) (remove func() error, err error)

func measure(ctx context.Context, binary, network string, rounds int) (err error) {
	root := filepath.Join(os.TempDir(), "root")
	node := exec.Command(binary, "node", "--root", root, "--network", network, "--image-archive", filepath.Join(testbed.Checkout(), "bin", "example.tar"))
	if err := node.Start(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, node.Process.Signal(syscall.SIGTERM), node.Wait()) }()
	for deadline := time.Now().Add(time.Minute); !socket.Live(ctx, control.Socket(root)); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("berth node does not start; run berth doctor")
		}
	}
	var results []bench.Result
	if rounds > 0 {
		if results, err = startTimes(ctx, root, rounds); err != nil {
			return err
		}
	}
	for i := range idlePods {
		if _, err := submit(root)(ctx, fmt.Sprint("idle-", i), true); err != nil {
			return err
		}
	}
	time.Sleep(idleTime)
	memory, err := bench.MeasureMemory(node.Process.Pid)
	if err != nil {
		return err
	}
	return bench.Report(append(results, memory.Results(fmt.Sprintf("idle with %d pods", idlePods), 25)...))
}

func startTimes(ctx context.Context, root string, rounds int) ([]bench.Result, error) {
	hand, err := newHand(root)
	if err != nil {
		return nil, err
	}
	var results []bench.Result
	for _, withClaim := range []bool{false, true} {
		times, err := alternate(ctx, rounds, withClaim, submit(root), hand.start)
		if err != nil {
			return nil, err
		}
		name := map[bool]string{false: "submit to running, median (ms)", true: "with a new claim, median (ms)"}[withClaim]
		results = append(results, bench.AtMostTimes(name, bench.Percentile(times[0], 50), bench.Percentile(times[1], 50), 1.25))
	}
	return results, nil
}

// alternate times the starters in turn, so that the machine's moods hit all alike.
// The first round warms up.
func alternate(ctx context.Context, rounds int, withClaim bool, starters ...starter) ([][]float64, error) {
	times := make([][]float64, len(starters))
	for round := range rounds + 1 {
		for i, start := range starters {
			began := time.Now()
			remove, err := start(ctx, fmt.Sprintf("p%d-%d", i, round), withClaim)
			if err != nil {
				return nil, err
			}
			if round > 0 {
				times[i] = append(times[i], bench.Milliseconds(time.Since(began)))
			}
			if err := remove(); err != nil {
				return nil, err
			}
		}
	}
	return times, nil
}

// submit goes from a manifest's text to a status that says ready, by the calls of berth apply --wait.
func submit(root string) starter {
	return func(ctx context.Context, name string, withClaim bool) (func() error, error) {
		claim, volumes, mounts := "", "[]", "[]"
		if withClaim {
			claim = fmt.Sprintf("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: %d}}}}", name, claimBytes)
			volumes, mounts = "[{name: v, persistentVolumeClaim: {claimName: "+name+"}}]", "[{name: v, mountPath: /data}]"
		}
		set, err := manifest.Parse(name, fmt.Appendf(nil, "%s\n---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {terminationGracePeriodSeconds: 0, volumes: %s, "+
			"containers: [{name: c, image: %q, command: [sleep, '9999'], volumeMounts: %s}]}}", claim, name, volumes, berthnode.Image, mounts))
		if err != nil {
			return nil, err
		}
		var items store.Items
		var keys []manifest.Key
		for _, d := range set.Documents {
			items, keys = append(items, d.Object), append(keys, manifest.KeyOf(d.Object))
		}
		if _, err := routes.Apply.Call(ctx, root, items); err != nil {
			return nil, err
		}
		_, err = routes.Await.Call(ctx, root, routes.Wait{Keys: keys})
		return func() (err error) {
			for i := len(keys) - 1; i >= 0 && err == nil; i-- {
				_, err = routes.Delete.Call(ctx, root, routes.Deletion{Keys: keys[i : i+1], Erase: true})
			}
			return err
		}, err
	}
}
