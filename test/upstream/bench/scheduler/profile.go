package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/google/pprof/profile"

	"berth.io/berth/test/upstream/scheduling/rig"
)

// slice is the length of one profile. They follow each other until the run ends.
const slice = 10 * time.Second

// cost is CPU time. The scheduler's own timers are no use for this: they cost as
// much as one call of Filter, and go on while a goroutine waits for a core.
type cost struct {
	plugin, cycle time.Duration
	// nodes is how many calls of Filter there were.
	nodes float64
}

type profiler struct {
	rig      *rig.Rig
	stop     func()
	profiles []*profile.Profile
	nodes    float64
}

func startProfiler(r *rig.Rig, scheduler *rig.Scheduler) *profiler {
	filtered := func() float64 {
		return scheduler.Metrics().Sum("scheduler_plugin_evaluation_total", `extension_point="Filter"`, `plugin="Berth"`)
	}
	p, before := &profiler{rig: r}, filtered()
	stop := r.Background(func(ctx context.Context) error {
		for ctx.Err() == nil {
			data, err := scheduler.Profile(context.WithoutCancel(ctx), slice)
			if err != nil {
				return err
			}
			parsed, err := profile.ParseData(data)
			if err != nil {
				return err
			}
			p.profiles = append(p.profiles, parsed)
		}
		return nil
	})
	p.stop = func() {
		stop()
		p.nodes = filtered() - before
	}
	return p
}

func (p *profiler) finish() (c cost) {
	p.stop()
	c.nodes = p.nodes
	for _, one := range p.profiles {
		for _, sample := range one.Sample {
			// The goroutines that filter and score do not have the cycle on their stacks.
			if spent := time.Duration(sample.Value[1]); within(sample, ".schedulingCycle", ".findNodesThatPassFilters", ".RunScorePlugins", ".RunRawScorePlugins") {
				if c.cycle += spent; within(sample, "berth.io/berth/") {
					c.plugin += spent
				}
			}
		}
	}
	return c
}

func within(sample *profile.Sample, names ...string) bool {
	for _, location := range sample.Location {
		for _, line := range location.Line {
			if slices.ContainsFunc(names, func(name string) bool { return strings.Contains(line.Function.Name, name) }) {
				return true
			}
		}
	}
	return false
}

func (p *profiler) keep(dir string, nodes int) {
	if dir == "" {
		return
	}
	merged, err := profile.Merge(p.profiles)
	p.rig.Must(err)
	file, err := os.Create(filepath.Join(dir, fmt.Sprint(nodes, ".pprof")))
	p.rig.Must(err)
	defer file.Close()
	p.rig.Must(merged.Write(file))
}
