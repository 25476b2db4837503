// Command scale measures the CPU time that berth node takes to create 1,000 claims,
// snapshots, or pods with claims, beside the time for 100, and to sit idle with those pods.
//
// Each figure is from a fresh node and one berth apply --wait, and counts the node's own process:
// not the command, and not the tools that the node runs. The pods take berth's whole path. They
// are admitted and placed, their volumes are made, attached and published, and their
// containers are asked for and watched. Only the container runtime is a stand-in, which starts nothing.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
)

const (
	// target is how many times the CPU ten times the objects may cost.
	target = 12
	// settleTime covers the work that follows an apply.
	settleTime = 2 * time.Second
)

type options struct {
	binary, volumeMode string
	count              int
	timeout, idle      time.Duration
}

// scenario makes some objects, of which only those of measured count.
type scenario struct {
	name     string
	given    string
	measured func(i int) string
	idles    bool
}

func main() {
	var o options
	flag.StringVar(&o.binary, "berth", filepath.Join(testbed.Checkout(), "bin", "berth"), "the program to measure")
	flag.StringVar(&o.volumeMode, "volume-mode", "Filesystem", "that of the pods' claims, which take 16 MiB each; the others are Block claims of 1 MiB")
	flag.DurationVar(&o.idle, "idle", time.Minute, "how long to leave the pods idle; a minute has each of the node's periodic checks")
	flag.IntVar(&o.count, "count", 1000, "how many objects to compare with a tenth as many")
	flag.DurationVar(&o.timeout, "timeout", 10*time.Minute, "how long the pods may take to be ready")
	only := flag.String("only", "claims,snapshots,pods", "what to create")
	flag.Parse()
	testbed.Run(func() int {
		if err := o.measure(context.Background(), *only); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return 0
	})
}

func (o options) measure(ctx context.Context, only string) error {
	const class = "{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: now}, provisioner: csi.berth.io, volumeBindingMode: Immediate, parameters: {pool: default}}\n"
	var results []bench.Result
	for _, s := range []scenario{
		{name: "claims", given: class, measured: func(i int) string { return claim(i, "Block") }},
		{name: "snapshots", given: class + claim(0, "Block"), measured: snapshot},
		{name: "pods with claims", given: class, measured: func(i int) string { return claim(i, o.volumeMode) + o.pod(i) }, idles: o.idle > 0},
	} {
		if !slices.Contains(strings.Split(only, ","), strings.Fields(s.name)[0]) {
			continue
		}
		few, err := o.run(ctx, s, o.count/10)
		if err != nil {
			return err
		}
		many, err := o.run(ctx, s, o.count)
		if err != nil {
			return err
		}
		name := fmt.Sprintf("%d %s against %d, CPU (s)", o.count, s.name, o.count/10)
		results = append(results, bench.AtMostTimes("create "+name, many.create.Seconds(), few.create.Seconds(), target))
		if s.idles {
			results = append(results, bench.AtMostTimes(fmt.Sprintf("idle for %v with %s", o.idle, name), many.idle.Seconds(), few.idle.Seconds(), target))
		}
	}
	return bench.Report(results)
}

type cost struct{ create, idle time.Duration }

func (o options) run(ctx context.Context, s scenario, count int) (spent cost, err error) {
	dir, err := os.MkdirTemp("", "scale")
	if err != nil {
		return spent, err
	}
	root, cri := filepath.Join(dir, "root"), filepath.Join(dir, "cri.sock")
	stopRuntime, err := startRuntime(cri)
	if err != nil {
		return spent, err
	}
	defer stopRuntime()
	node := exec.Command(o.binary, "node", "--root", root, "--cri-socket", cri, "--max-pods", fmt.Sprint(count))
	var log strings.Builder
	if node.Stderr = &log; node.Start() != nil {
		return spent, fmt.Errorf("cannot run %s; run make build", o.binary)
	}
	defer func() {
		if err = errors.Join(err, node.Process.Signal(syscall.SIGTERM), node.Wait()); err != nil {
			err = fmt.Errorf("%w\nthe node's log ends:\n%s", err, log.String()[max(0, log.Len()-1024):])
			return
		}
		err = os.RemoveAll(filepath.Join(root, "pool"))
	}()
	for deadline := time.Now().Add(time.Minute); !socket.Live(ctx, control.Socket(root)); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			return spent, errors.New("berth node does not start; run berth doctor")
		}
	}
	var manifests strings.Builder
	for i := range count {
		manifests.WriteString(s.measured(i + 1))
	}
	if err := o.apply(root, s.given); err != nil {
		return spent, err
	}
	began := cpuTime(node.Process.Pid)
	if err := o.apply(root, manifests.String()); err != nil {
		return spent, err
	}
	spent.create = cpuTime(node.Process.Pid) - began
	if s.idles {
		time.Sleep(o.idle)
		spent.idle = cpuTime(node.Process.Pid) - began - spent.create
	}
	fmt.Fprintf(os.Stderr, "%d %s: %v\n", count, s.name, spent.create)
	return spent, nil
}

// apply returns once the node has also done what follows.
func (o options) apply(root, manifests string) error {
	cmd := exec.Command(o.binary, "apply", "--root", root, "--wait", "--timeout", o.timeout.String(), "-f", "-")
	cmd.Stdin = strings.NewReader(manifests)
	cmd.Stderr = os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("berth apply: %w", err)
	}
	time.Sleep(settleTime)
	return nil
}

// cpuTime reads a process's CPU clock, as clock_getcpuclockid(3) names it. /proc counts only in hundredths of a second.
func cpuTime(pid int) time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(int32(^pid<<3|2), &now) // A node that has died fails its Wait.
	return time.Duration(now.Nano())
}

func claim(i int, volumeMode string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: c%d}, spec: {storageClassName: now, "+
		"volumeMode: %s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}\n", i, volumeMode)
}

func snapshot(i int) string {
	return fmt.Sprintf("---\n{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: s%d}, spec: {source: {persistentVolumeClaimName: c0}}}\n", i)
}

// pod has a long grace period, which is also how long a stopping node has to unmount all the volumes.
func (o options) pod(i int) string {
	use := "volumeMounts: [{name: data, mountPath: /data}]"
	if o.volumeMode == "Block" {
		use = "volumeDevices: [{name: data, devicePath: /dev/xvda}]"
	}
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {name: p%d}, spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: c%[1]d}}], "+
		"terminationGracePeriodSeconds: 600, "+
		"containers: [{name: main, image: 'none:1', imagePullPolicy: Never, %s}]}}\n", i, use)
}
