// Command snapshot measures how long a snapshot without reflinks holds up a writer, beside a copy that
// freezes the filesystem throughout, and what tracking its writes costs a writer that does nothing else.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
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
	data := flag.Int64("data", 2560, "MiB of data in the volume")
	rounds := flag.Int("rounds", 5, "copies of each kind")
	trackingRounds := flag.Int("tracking-rounds", 40, "half-second runs of the writer, with and without a tracker")
	flag.Parse()
	dir, err := os.MkdirTemp("", "snapshot")
	if err != nil {
		return err
	}
	pauses, err := measurePauses(ctx, dir, *data*units.Mi, *rounds)
	if err != nil {
		return err
	}
	tracking, err := measureTracking(ctx, dir, *trackingRounds)
	return errors.Join(err, bench.Report(append(pauses, tracking...)))
}
