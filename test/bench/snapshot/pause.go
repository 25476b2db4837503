package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed/bench"
)

const (
	pauseFactor = 0.05
	pageBytes   = 4 * units.Ki
	// The light writer syncs one page this often.
	writePeriod = 5 * time.Millisecond
)

// volume is a mounted file volume, with one file of data.
type volume struct {
	engine       *storage.Engine
	image, mount string
	data         *os.File
	bytes        int64
}

func measurePauses(ctx context.Context, dir string, bytes int64, rounds int) (_ []bench.Result, err error) {
	engine, err := storage.Open(ctx, storage.Config{Root: filepath.Join(dir, "root"), Log: slog.Default()})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, engine.Close()) }()
	v := &volume{engine: engine, image: filepath.Join(dir, "pool", "v.img"), mount: filepath.Join(dir, "v"), bytes: bytes}
	if err := v.stage(ctx); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, v.data.Close(), filesystem.Unmount(v.mount)) }()
	if err := v.fill(); err != nil {
		return nil, err
	}
	var pauses, times [2][]float64
	for round := range 2 * rounds {
		side := (round + round/2) % 2
		pause, took, err := v.underWriter(func() error { return []func(context.Context) error{v.snapshot, v.copyFrozen}[side](ctx) })
		if err = errors.Join(err, v.tidy(ctx)); err != nil {
			return nil, err
		}
		pauses[side], times[side] = append(pauses[side], bench.Milliseconds(pause)), append(times[side], took.Seconds())
	}
	return []bench.Result{
		bench.AtMostTimes("the writer's longest wait, ms", bench.Percentile(pauses[0], 50), bench.Percentile(pauses[1], 50), pauseFactor),
		bench.Figure("the same in berth's worst round, ms", bench.Percentile(pauses[0], 100)),
		bench.Figure("until the snapshot is durable, s", bench.Percentile(times[0], 50)),
		bench.Figure("until the baseline's copy is durable, s", bench.Percentile(times[1], 50)),
	}, nil
}

func (v *volume) stage(ctx context.Context) error {
	pool := v1alpha1.Pool{Spec: v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: filepath.Dir(v.image)}}}
	pool.Name = "p"
	if err := v.engine.SetPools(ctx, []v1alpha1.Pool{pool}); err != nil {
		return err
	}
	if _, err := v.engine.Volumes.Create(ctx, placement.Demand{Name: "v", Pool: "p", Bytes: v.bytes + v.bytes/4, FSType: placement.Ext4}); err != nil {
		return err
	}
	locked, err := v.engine.Volumes.Lock(ctx, "v")
	if err != nil {
		return err
	}
	defer locked.Unlock()
	if err := locked.Stage(ctx, volumes.Staging{Path: v.mount}); err != nil {
		return err
	}
	v.data, err = os.Create(filepath.Join(v.mount, "data"))
	return err
}

func (v *volume) fill() error {
	_, err := io.CopyN(v.data, rand.Reader, v.bytes)
	return errors.Join(err, v.data.Sync())
}

func (v *volume) snapshot(ctx context.Context) error {
	_, err := v.engine.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "s", Source: "v"})
	return err
}

// copyFrozen is the baseline. It thaws once the copy is in the page cache, and syncs that afterwards.
func (v *volume) copyFrozen(ctx context.Context) error {
	if _, err := command.Run(ctx, "fsfreeze", "--freeze", v.mount); err != nil {
		return err
	}
	_, copying := command.Run(ctx, "cp", "--reflink=never", "--sparse=always", v.image, v.mount+".copy")
	if _, err := command.Run(ctx, "fsfreeze", "--unfreeze", v.mount); err != nil || copying != nil {
		return errors.Join(copying, err)
	}
	_, err := command.Run(ctx, "sync", v.mount+".copy")
	return err
}

// tidy leaves no copy, and nothing of the image in the page cache.
func (v *volume) tidy(ctx context.Context) error {
	image, err := os.Open(v.image)
	if err != nil {
		return err
	}
	defer image.Close()
	return errors.Join(v.engine.Volumes.Delete(ctx, "s"), os.RemoveAll(v.mount+".copy"),
		unix.Fadvise(int(image.Fd()), 0, 0, unix.FADV_DONTNEED), unix.Syncfs(int(image.Fd())))
}

// underWriter returns the longest that one synced write took while do ran, and how long do took.
func (v *volume) underWriter(do func() error) (longest, took time.Duration, err error) {
	done, start := make(chan error), time.Now()
	go func() { done <- do() }()
	page := make([]byte, pageBytes)
	for serial := int64(0); ; serial++ {
		select {
		case failure := <-done:
			return longest, time.Since(start), errors.Join(err, failure)
		case <-time.After(writePeriod):
		}
		copy(page, fmt.Sprint(start, serial))
		before := time.Now()
		if _, failure := v.data.WriteAt(page, serial*7919%(v.bytes/pageBytes)*pageBytes); err == nil {
			err = errors.Join(failure, unix.Fdatasync(int(v.data.Fd())))
		}
		longest = max(longest, time.Since(before))
	}
}
