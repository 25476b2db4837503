package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed/bench"
)

const (
	// rounds is how many times each side is measured, in turn. The figure is the median.
	rounds = 5
	// Rates vary more from one second to the next than their targets allow.
	speedRounds = 25
	volumeBytes = 256 * units.Mi
)

// rig is one node's storage. After its first error, its methods do nothing.
type rig struct {
	ctx     context.Context
	dir     string
	core    *storage.Engine
	serial  int
	undo    [][]string
	staged  []string
	results []bench.Result
	err     error
}

func newRig(ctx context.Context) *rig {
	r := &rig{ctx: ctx}
	r.dir, r.err = os.MkdirTemp("", "volumes")
	return r
}

func (r *rig) run(argv ...string) string {
	var out []byte
	if r.err == nil {
		out, r.err = command.Run(r.ctx, argv[0], argv[1:]...)
	}
	return strings.TrimSpace(string(out))
}

// later runs a command at close, before those that were given earlier.
func (r *rig) later(argv ...string) {
	if r.err == nil {
		r.undo = append(r.undo, argv)
	}
}

func (r *rig) close() error {
	for _, argv := range slices.Backward(r.undo) {
		_, err := command.Run(r.ctx, argv[0], argv[1:]...)
		r.err = errors.Join(r.err, err)
	}
	if r.core == nil {
		return r.err
	}
	for _, name := range r.staged {
		if lease, err := r.core.Volumes.Lock(r.ctx, name); err == nil {
			r.err = errors.Join(r.err, lease.Detach(r.ctx))
			lease.Unlock()
		}
	}
	return errors.Join(r.err, r.core.Close())
}

// newPath returns a path that has not been used.
func (r *rig) newPath() string {
	r.serial++
	return filepath.Join(r.dir, fmt.Sprint("v", r.serial))
}

func (r *rig) newDisk(bytes int64) string {
	image := r.newPath()
	r.run("truncate", "--size", fmt.Sprint(bytes), image)
	return r.attach(image)
}

func (r *rig) attach(image string, options ...string) string {
	device := r.run(slices.Concat([]string{"losetup", "--find", "--show", "--direct-io=on", image}, options)...)
	r.later("losetup", "--detach", device)
	return device
}

// twin returns a raw disk that berth has never seen, on the very blocks that a disk has from
// that offset. Two files can differ in speed by where they lie.
func (r *rig) twin(disk string, offset int64) string {
	image := r.run("losetup", "--noheadings", "--output", "BACK-FILE", disk)
	return r.attach(image, fmt.Sprint("--offset=", offset), fmt.Sprint("--sizelimit=", volumeBytes))
}

// open starts berth's storage, or starts it again, with one Pool.
func (r *rig) open(spec v1alpha1.PoolSpec) {
	if r.core != nil {
		r.err, r.core = errors.Join(r.err, r.core.Close()), nil
	}
	if r.err == nil {
		r.core, r.err = storage.Open(r.ctx, storage.Config{Root: filepath.Join(r.dir, "root"), Log: slog.New(slog.DiscardHandler)})
	}
	if pool := (v1alpha1.Pool{Spec: spec}); r.err == nil {
		pool.Name = "p"
		r.err = r.core.SetPools(r.ctx, []v1alpha1.Pool{pool})
	}
}

// volume has berth make and stage a volume, and returns its directory, or its device if it is raw.
func (r *rig) volume(fsType string) string {
	path := r.newPath()
	if r.err == nil {
		_, r.err = r.core.Volumes.Create(r.ctx, placement.Demand{Name: filepath.Base(path), Pool: "p", Bytes: volumeBytes, FSType: fsType})
	}
	var lease *volumes.LockedVolume
	if r.err == nil {
		lease, r.err = r.core.Volumes.Lock(r.ctx, filepath.Base(path))
	}
	if r.err != nil {
		return ""
	}
	defer lease.Unlock()
	r.err = lease.Stage(r.ctx, volumes.Staging{Path: path})
	device, err := lease.Device()
	if r.err = errors.Join(r.err, err); fsType == "" {
		return device.Path
	}
	r.staged = append(r.staged, lease.Name)
	r.later("umount", path)
	return path
}

// formatAndMount ends each recipe by hand.
func (r *rig) formatAndMount(device string) {
	path := r.newPath()
	r.run("mkfs.ext4", "-q", "-b", "4096", device)
	r.err = errors.Join(r.err, os.Mkdir(path, 0o700))
	r.run("mount", device, path)
	r.later("umount", path)
}

// compare returns the medians of two measurements, which take turns at going first.
func compare(rounds int, berth, baseline func() float64) (float64, float64) {
	var samples [2][]float64
	for round := range 2 * rounds {
		side := (round + round/2) % 2
		samples[side] = append(samples[side], []func() float64{berth, baseline}[side]())
	}
	return bench.Percentile(samples[0], 50), bench.Percentile(samples[1], 50)
}

// record keeps a figure, unless something failed while it was taken.
func (r *rig) record(result bench.Result) {
	if r.err == nil {
		r.results = append(r.results, result)
	}
}

// creation compares berth's making and mounting of a volume with a recipe that returns a blank device.
func (r *rig) creation(name string, factor float64, byHand func() string) {
	timed := func(do func()) func() float64 {
		return func() float64 {
			start := time.Now()
			do()
			return bench.Milliseconds(time.Since(start))
		}
	}
	berth, baseline := compare(rounds, timed(func() { r.volume(placement.Ext4) }), timed(func() { r.formatAndMount(byHand()) }))
	r.record(bench.AtMostTimes(name+": create and mount, ms", berth, baseline, factor))
}

// speed compares fio's direct I/O on two files or devices.
func (r *rig) speed(name string, factor float64, volume, beneath string) {
	for _, job := range []struct{ label, mode, block string }{{"1 MiB writes", "write", "1m"}, {"4 KiB random reads", "randread", "4k"}} {
		fio := func(path string) func() float64 {
			return func() float64 {
				var report struct {
					Jobs []struct{ Read, Write struct{ BW float64 } }
				}
				out := r.run("fio", "--name=job", "--filename="+path, "--size=128m", "--direct=1", "--ioengine=libaio", "--iodepth=16",
					"--rw="+job.mode, "--bs="+job.block, "--time_based", "--runtime=1", "--output-format=json")
				if r.err = errors.Join(r.err, json.Unmarshal([]byte(out), &report)); len(report.Jobs) == 0 {
					return 0
				}
				return (report.Jobs[0].Read.BW + report.Jobs[0].Write.BW) / 1024
			}
		}
		berth, baseline := compare(speedRounds, fio(volume), fio(beneath))
		r.record(bench.AtLeastTimes(name+": "+job.label+", MiB/s", berth, baseline, factor))
	}
}
