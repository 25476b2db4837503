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
	"strings"
	"time"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/guest"
	"berth.io/berth/internal/testbed/guest/wire"
)

// settings are the flags.
type settings struct {
	berth, network                   string
	pods, rounds, guestPods, singles int
	idle                             time.Duration
}

func main() {
	var s settings
	flag.StringVar(&s.berth, "berth", built("berth"), "the program to measure")
	flag.StringVar(&s.network, "network", "bridge", "berth's --network")
	flag.IntVar(&s.pods, "pods", 110, "how many pods to run on this machine; 0 for none")
	flag.IntVar(&s.guestPods, "guest-pods", 30, "how many pods to run in the guest; 0 for no guest")
	flag.IntVar(&s.rounds, "rounds", 3, "how often to start all of this machine's pods in each way")
	flag.IntVar(&s.singles, "singles", 9, "how many pods to start one at a time in the guest, in each way")
	flag.DurationVar(&s.idle, "idle", time.Minute, "how long to measure an idle node")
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
		more, err = inGuest(ctx, s)
	}
	load, _ := os.ReadFile("/proc/loadavg") // It is only a remark.
	fmt.Printf("load average: %s", load)
	return errors.Join(err, bench.Report(append(results, more...)))
}

// inGuest runs this program again, in the guest.
func inGuest(ctx context.Context, s settings) (results []bench.Result, _ error) {
	g, err := guest.New(os.TempDir())
	if err != nil {
		return nil, err
	}
	defer g.Close()
	self, err := os.Executable()
	if err == nil {
		self, err = g.Share(self)
	}
	if err == nil {
		s.berth, err = g.Share(s.berth)
	}
	if err == nil {
		err = g.Boot()
	}
	if err != nil {
		return nil, err
	}
	var out strings.Builder
	args := []string{self, "-berth", s.berth, "-guest-pods", fmt.Sprint(s.guestPods), "-singles", fmt.Sprint(max(s.singles, 1)), "-idle", s.idle.String()}
	exit, err := g.Run(ctx, guest.Command{Args: args, Stdout: &out, Stderr: os.Stderr})
	if err == nil && exit != 0 {
		err = fmt.Errorf("the guest's part exited with %d", exit)
	}
	return results, errors.Join(err, json.Unmarshal([]byte(out.String()), &results))
}
