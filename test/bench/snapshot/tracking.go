package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/writetrack"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/testbed/bench"
)

const (
	trackingFactor = 0.97
	deviceBytes    = 256 * units.Mi
	writers        = 4
)

// measureTracking writes to a loop device over memory, where the tracker's share of a write is as large as it gets.
func measureTracking(ctx context.Context, dir string, rounds int) (_ []bench.Result, err error) {
	memory := filepath.Join(dir, "memory")
	if err := errors.Join(os.Mkdir(memory, 0o700), unix.Mount("tmpfs", memory, "tmpfs", 0, "")); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, unix.Unmount(memory, unix.MNT_DETACH)) }()
	image := filepath.Join(memory, "image")
	if err := os.WriteFile(image, make([]byte, deviceBytes), 0o600); err != nil {
		return nil, err
	}
	out, err := command.Run(ctx, "losetup", "--find", "--show", image)
	if err != nil {
		return nil, err
	}
	device := strings.TrimSpace(string(out))
	defer func() {
		_, detaching := command.Run(ctx, "losetup", "--detach", device)
		err = errors.Join(err, detaching)
	}()
	// The third side is the baseline again, which shows the noise.
	var rates [3][]float64
	for round := range 3 * rounds {
		side := (round + round/3) % 3
		rate, err := writeRate(device, side == 0)
		if err != nil {
			return nil, err
		}
		rates[side] = append(rates[side], rate)
	}
	return []bench.Result{
		bench.AtLeastTimes("4 KiB random writes while tracked, a second", bench.Percentile(rates[0], 50), bench.Percentile(rates[1], 50), trackingFactor),
		bench.Figure("the baseline again, a second", bench.Percentile(rates[2], 50)),
	}, nil
}

func writeRate(path string, tracked bool) (float64, error) {
	if number, _ := blockdev.NumberAt(path); tracked {
		tracker, err := writetrack.Start(number, deviceBytes, copier.ChunkBytes(deviceBytes))
		if err != nil {
			return 0, err
		}
		defer tracker.Close()
	}
	device, err := os.OpenFile(path, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		return 0, err
	}
	defer device.Close()
	page, err := unix.Mmap(-1, 0, int(pageBytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return 0, err
	}
	var group errgroup.Group
	var writes atomic.Int64
	start := time.Now()
	for range writers {
		group.Go(func() error {
			for ; time.Since(start) < time.Second/2; writes.Add(1) {
				if _, err := device.WriteAt(page, rand.Int64N(deviceBytes/pageBytes)*pageBytes); err != nil {
					return err
				}
			}
			return nil
		})
	}
	err = group.Wait()
	return float64(writes.Load()) / time.Since(start).Seconds(), errors.Join(err, unix.Munmap(page))
}
