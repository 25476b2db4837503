// Command fuse measures a FUSE program in a pod that has no privilege, beside the same program in one with SYS_ADMIN.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/fusepod"
)

const (
	fileMiB = 256
	// mount has the kernel cache nothing, so that each read and write reaches the daemon.
	mount = "mkdir /tmp/m; echo a > /memory/small; bindfs -o direct_io /memory /tmp/m"
)

// sides are the helper's, and then the baseline's.
var sides = [2]string{
	"securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}",
	"securityContext: {runAsUser: 0, runAsNonRoot: false, capabilities: {add: [SYS_ADMIN]}, appArmorProfile: {type: Unconfined}}",
}

func main() {
	rounds := flag.Int("rounds", 40, "how many times to measure each figure on each side")
	flag.Parse()
	testbed.Run(func() int {
		if err := measure(context.Background(), *rounds); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	})
}

// node is a berth's root.
type node string

func built(name string) string { return filepath.Join(testbed.Checkout(), "bin", name) }

func (n node) berth(ctx context.Context, input string, args ...string) (string, error) {
	out, err := command.Call{Input: []byte(input), Env: []string{"BERTH_ROOT=" + string(n)}}.Run(ctx, built("berth"), args...)
	return strings.TrimSpace(string(out)), err
}

func measure(ctx context.Context, rounds int) (err error) {
	n := node(filepath.Join(os.TempDir(), "root"))
	daemon := exec.Command(built("berth"), "node", "--root", string(n), "--network", "none", "--image-archive", built("fuse.tar"))
	if err := daemon.Start(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, daemon.Process.Signal(syscall.SIGTERM), daemon.Wait()) }()
	for deadline := time.Now().Add(time.Minute); !socket.Live(ctx, control.Socket(string(n))); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("berth node does not start; run berth doctor")
		}
	}
	starts, err := alternate(rounds, func(side int) (float64, error) { return n.firstRead(ctx, side) })
	if err != nil {
		return err
	}
	results := []bench.Result{bench.AtMostTimes("submit to first read, median (ms)", starts[0], starts[1], 1.1)}
	for _, transfer := range [][2]string{{"write", "if=/dev/zero of=/tmp/m/large conv=notrunc"}, {"read", "if=/tmp/m/large of=/dev/null"}} {
		rates, err := alternate(rounds, func(side int) (float64, error) { return n.throughput(ctx, side, transfer[1]) })
		if err != nil {
			return err
		}
		results = append(results, bench.AtLeastTimes(transfer[0]+", median (MiB/s)", rates[0], rates[1], 0.98))
	}
	return bench.Report(results)
}

// alternate returns each side's median. The sides take turns to go first, and the first round warms up.
func alternate(rounds int, sample func(side int) (float64, error)) (medians [2]float64, _ error) {
	var samples [2][]float64
	for round := range rounds + 1 {
		for turn := range sides {
			side := (round + turn) % len(sides)
			value, err := sample(side)
			if err != nil {
				return medians, err
			}
			samples[side] = append(samples[side], value)
		}
	}
	return [2]float64{bench.Percentile(samples[0][1:], 50), bench.Percentile(samples[1][1:], 50)}, nil
}

// runPod runs a script to its end in a new pod, and returns the times of its log's lines.
func (n node) runPod(ctx context.Context, side int, script string) (times []time.Time, _ error) {
	pod := fusepod.Pod("p", "restartPolicy: Never", "volumes: [{name: memory, emptyDir: {medium: Memory}}]", fusepod.Containers(
		fusepod.Container("main", mount+"; "+script, fusepod.Limit, sides[side], "volumeMounts: [{name: memory, mountPath: /memory}]")))
	if _, err := n.berth(ctx, pod, "apply", "-f", "-", "--wait"); err != nil {
		return nil, err
	}
	log, err := n.berth(ctx, "", "logs", "--follow", "--timestamps", "p")
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(log) {
		stamp, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		at, err := time.Parse(time.RFC3339Nano, stamp)
		if err != nil || text != "a" {
			return nil, fmt.Errorf("the pod has logged %q", log)
		}
		times = append(times, at)
	}
	_, err = n.berth(ctx, "", "delete", "pod", "p")
	return times, err
}

func (n node) firstRead(ctx context.Context, side int) (float64, error) {
	began := time.Now()
	times, err := n.runPod(ctx, side, "cat /tmp/m/small")
	if err != nil || len(times) != 1 {
		return 0, errors.Join(errors.New("the pod did not read"), err)
	}
	return bench.Milliseconds(times[0].Sub(began)), nil
}

func (n node) throughput(ctx context.Context, side int, operands string) (float64, error) {
	const passes = 4
	size := fmt.Sprint("bs=1M status=none count=", fileMiB)
	times, err := n.runPod(ctx, side, fmt.Sprintf("dd if=/dev/zero of=/memory/large %s; echo a; for i in $(seq %d); do dd %s %[1]s; done; echo a", size, passes, operands))
	if err != nil || len(times) != 2 {
		return 0, errors.Join(errors.New("the pod did not finish"), err)
	}
	return passes * fileMiB / times[1].Sub(times[0]).Seconds(), nil
}
