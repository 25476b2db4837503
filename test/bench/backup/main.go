// Command backup measures a backup and a restore beside the same snapshot and restic run by hand, and what a second backup adds.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/backups"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
)

const (
	fileBytes  = 256 * units.Ki
	timeFactor = 1.15
	// changedShare of the files are written again, and the repository may then grow by growthPercent.
	changedShare  = 100
	growthPercent = 3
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
	data := flag.Int64("data", 2048, "MiB of data in the volume")
	rounds := flag.Int("rounds", 3, "backups and restores of each kind")
	flag.Parse()
	r := &rig{bytes: *data * units.Mi, news: make(chan struct{}, 1)}
	if r.dir, err = os.MkdirTemp("", "backup"); err != nil {
		return err
	}
	if r.Engine, err = storage.Open(ctx, storage.Config{Root: filepath.Join(r.dir, "root"), Log: slog.New(slog.DiscardHandler)}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.Close()) }()
	if r.worker, err = backups.New(r.Volumes, r.notify); err != nil {
		return err
	}
	defer r.worker.Close()
	pool := v1alpha1.Pool{Spec: v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: filepath.Join(r.dir, "pool")}}}
	pool.Name = "files"
	if err := r.SetPools(ctx, []v1alpha1.Pool{pool}); err != nil {
		return err
	}
	return r.with(ctx, "data", func(dir string) error {
		if err := r.write(dir, 1); err != nil {
			return err
		}
		results, err := r.measure(ctx, dir, *rounds)
		return cmp.Or(err, bench.Report(results))
	})
}

// write gives every nth file new random data.
func (r *rig) write(dir string, nth int64) error {
	data := make([]byte, fileBytes)
	for i := int64(0); i < r.bytes/fileBytes; i += nth {
		_, _ = rand.Read(data) // It never fails.
		parent := filepath.Join(dir, strconv.FormatInt(i%64, 10))
		if err := errors.Join(os.MkdirAll(parent, 0o700), os.WriteFile(filepath.Join(parent, strconv.FormatInt(i, 10)), data, 0o600)); err != nil {
			return err
		}
	}
	return nil
}

func (r *rig) measure(ctx context.Context, dir string, rounds int) ([]bench.Result, error) {
	var seconds [2][2][]float64 // By side, and then backup or restore.
	var making, growth []float64
	for round := range 2 * rounds {
		side := (round + round/2) % 2
		made, err := timed(func() error { return r.newRepository(ctx, round) })
		if making = append(making, made); err != nil {
			return nil, err
		}
		for i, step := range [][]func(context.Context) error{{r.backUp, r.restore}, {r.backUpByHand, r.restoreByHand}}[side] {
			took, err := timed(func() error { return step(ctx) })
			if seconds[side][i] = append(seconds[side][i], took); err != nil {
				return nil, err
			}
			fmt.Fprintf(os.Stderr, "%s, %s: %.1f s\n", []string{"berth", "by hand"}[side], []string{"backup", "restore"}[i], took)
		}
		if side == 0 {
			before := sizeOf(r.access.Location())
			if err := cmp.Or(r.write(dir, changedShare), r.backUp(ctx)); err != nil {
				return nil, err
			}
			growth = append(growth, 100*float64(sizeOf(r.access.Location())-before)/float64(before))
		}
		if err := errors.Join(r.Volumes.Delete(ctx, "restored"), os.RemoveAll(r.access.Address)); err != nil {
			return nil, err
		}
	}
	median := func(samples []float64) float64 { return bench.Percentile(samples, 50) }
	return []bench.Result{
		bench.AtMostTimes("a first backup, s", median(seconds[0][0]), median(seconds[1][0]), timeFactor),
		bench.AtMostTimes("a verified restore, s", median(seconds[0][1]), median(seconds[1][1]), timeFactor),
		bench.AtMost("stored after 1% of the files change, % more", bench.Percentile(growth, 100), growthPercent),
		bench.Figure("making the first repository and the index, s", median(making)),
	}, nil
}

func timed(do func() error) (seconds float64, _ error) {
	unix.Sync()
	start := time.Now()
	err := do()
	return time.Since(start).Seconds(), err
}

func sizeOf(dir string) (bytes int64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error { // One that is missing makes the figure absurd.
		if err == nil && !info.IsDir() {
			bytes += info.Size()
		}
		return nil
	})
	return bytes
}
