// Command volumes measures how long a volume takes to make and mount, and how fast
// it is, beside the same done by hand. It measures file and whole pools on this
// machine's loop devices, and lvm pools in the test guest.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/guest/wire"
)

func main() {
	testbed.Run(func() int {
		if err := run(context.Background()); err != nil {
			fmt.Fprintln(os.Stderr, "bench:", err)
			return 1
		}
		return 0
	})
}

func run(ctx context.Context) error {
	native := flag.Bool("native", true, "measure file and whole pools, on this machine")
	lvm := flag.Bool("lvm", true, "measure lvm pools, in the guest")
	flag.Parse()
	if wire.InGuest() {
		results, err := measure(ctx, thick, thin)
		return errors.Join(err, json.NewEncoder(os.Stdout).Encode(results))
	}
	var results, more []bench.Result
	var err error
	if *native {
		results, err = measure(ctx, file, whole, wholeProbed)
	}
	if *lvm && err == nil {
		more, err = bench.InGuest(ctx)
	}
	load, _ := os.ReadFile("/proc/loadavg") // It is only a remark.
	fmt.Printf("load average: %s", load)
	return errors.Join(err, bench.Report(append(results, more...)))
}

func measure(ctx context.Context, pools ...func(*rig)) (results []bench.Result, _ error) {
	for _, pool := range pools {
		r := newRig(ctx)
		pool(r)
		results = append(results, r.results...)
		if err := r.close(); err != nil {
			return results, err
		}
	}
	return results, nil
}
