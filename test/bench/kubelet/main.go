// Command kubelet measures a full node: its start beside the bare CRI calls, its idle
// cost, and how soon an exit shows. In the test guest, and nowhere else, it then
// measures upstream kubelet beside berth.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/guest/wire"
)

// settings are the flags.
type settings struct {
	berth, network                   string
	pods, rounds, guestPods, singles int
	idle                             time.Duration
	memoryOnly                       bool
}

func main() {
	var s settings
	flag.StringVar(&s.berth, "berth", built("berth"), "the absolute path of the program to measure")
	flag.StringVar(&s.network, "network", "bridge", "berth's --network")
	flag.IntVar(&s.pods, "pods", 110, "how many pods to run on this machine; 0 for none")
	flag.IntVar(&s.guestPods, "guest-pods", 30, "how many pods to run in the guest; 0 for no guest")
	flag.IntVar(&s.rounds, "rounds", 3, "how often to start all of this machine's pods in each way")
	flag.IntVar(&s.singles, "singles", 9, "how many pods to start one at a time in the guest, in each way")
	flag.DurationVar(&s.idle, "idle", time.Minute, "how long to measure an idle node")
	flag.BoolVar(&s.memoryOnly, "memory", false, "measure only the idle nodes")
	flag.Parse()
	ctx := context.Background()
	if wire.InGuest() {
		// Upstream kubelet needs the writable /proc/sys that the test bed would take away.
		results, err := compare(ctx, s)
		os.Exit(status(errors.Join(err, json.NewEncoder(os.Stdout).Encode(results))))
	}
	testbed.Run(func() int { return status(run(ctx, s)) })
}

func built(name string) string { return filepath.Join(testbed.Checkout(), "bin", name) }

func status(err error) int {
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		return 1
	}
	return 0
}

func run(ctx context.Context, s settings) (err error) {
	var results, more []bench.Result
	if s.pods > 0 {
		results, err = native(ctx, s)
	}
	if s.guestPods > 0 && err == nil {
		more, err = bench.InGuest(ctx, "-berth", s.berth, "-guest-pods", fmt.Sprint(s.guestPods), "-singles", fmt.Sprint(max(s.singles, 1)),
			"-idle", s.idle.String(), fmt.Sprint("-memory=", s.memoryOnly))
	}
	load, _ := os.ReadFile("/proc/loadavg") // It is only a remark.
	fmt.Printf("load average: %s", load)
	return errors.Join(err, bench.Report(append(results, more...)))
}
