// Command standby measures what a standby's refresh sends and how long it takes, for the same changes to
// a small and a large volume, and whether memory grows from one idle refresh to the next.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
)

const (
	sentFactor, timeFactor = 2, 1.5
	// memoryFactor allows for the heap's noise.
	memoryFactor  = 1.05
	idleRefreshes = 100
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

func run(ctx context.Context) (err error) {
	small, large := flag.Int64("small", 1024, "MiB of the small volume"), flag.Int64("large", 10240, "MiB of the large volume")
	writes, rounds := flag.Int("writes", 1000, "scattered writes of 4 KiB before each refresh"), flag.Int("rounds", 9, "refreshes of each volume")
	flag.Parse()
	dir, err := os.MkdirTemp("", "standby")
	if err != nil {
		return err
	}
	r, err := newRig(ctx, dir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.close()) }()
	for _, size := range []int64{*small, *large} {
		if err := r.add(ctx, size*units.Mi); err != nil {
			return err
		}
	}
	start := time.Now()
	if err := errors.Join(r.refresh(ctx, 0), r.refresh(ctx, 1)); err != nil {
		return err
	}
	first := time.Since(start)
	var times, sent, held [2][]float64
	var changed float64
	for round := range 2 * *rounds {
		side := (round + round/2) % 2
		if changed, err = r.volumes[side].scatter(*writes); err != nil {
			return err
		}
		before, start := r.status(side), time.Now()
		if err := r.refresh(ctx, side); err != nil {
			return err
		}
		times[side] = append(times[side], bench.Milliseconds(time.Since(start)))
		sent[side], held[side] = append(sent[side], float64(r.status(side).SentBytes-before.SentBytes)/float64(units.Mi)), append(held[side], bench.Milliseconds(r.status(side).Held))
	}
	var memory [2]float64
	for i := range memory {
		if memory[i], err = r.idle(ctx); err != nil {
			return err
		}
	}
	for _, v := range r.volumes {
		if err := v.compare(); err != nil {
			return err
		}
	}
	return bench.Report([]bench.Result{
		bench.AtMostTimes("the most that a refresh sent, against the changed chunks, MiB", bench.Percentile(append(sent[0], sent[1]...), 100), changed, sentFactor),
		bench.AtMostTimes("a refresh of the large volume, against the small one, ms", bench.Percentile(times[1], 50), bench.Percentile(times[0], 50), timeFactor),
		bench.Figure("the slowest refresh of the large volume, ms", bench.Percentile(times[1], 100)),
		bench.Figure("the longest freeze, ms", bench.Percentile(append(held[0], held[1]...), 100)),
		bench.Figure("the times that a volume was read again in full", float64(r.status(0).Compared+r.status(1).Compared)),
		bench.Figure("the first refreshes of both, s", first.Seconds()),
		bench.AtMostTimes("anonymous memory of both nodes after more idle refreshes, MiB", memory[1], memory[0], memoryFactor),
	})
}

// idle refreshes both volumes many times with no write between, and returns the memory that the garbage collector then cannot give back.
func (r *rig) idle(ctx context.Context) (mebibytes float64, _ error) {
	for i := range idleRefreshes {
		if err := r.refresh(ctx, i%2); err != nil {
			return 0, err
		}
	}
	debug.FreeOSMemory()
	used, err := bench.MeasureMemory(os.Getpid())
	return used.Alone.Anonymous, err
}
