package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/async"
)

// Kind names one of a container's probes.
type Kind string

// The kinds of probe. The first two can end in a Failure.
const (
	Startup   Kind = "startup"
	Liveness  Kind = "liveness"
	readiness Kind = "readiness"
)

// Failure says why a container must be stopped.
type Failure struct {
	Probe   Kind
	Message string
	// TerminationGracePeriodSeconds, if set, replaces the pod's.
	TerminationGracePeriodSeconds *int64
}

// State is what the probes say of a container. One that has Failed is not
// Ready, and never changes again.
type State struct {
	Started, Ready bool
	Failed         *Failure
}

// Watch probes the container until ctx ends, and reports each change from
// initial, one at a time and never after it returns. A container with no
// startup probe is Started at once, and with no readiness probe is Ready once
// Started. Initial delays count from startedAt.
func Watch(ctx context.Context, target Target, startedAt time.Time, initial State, report func(State)) {
	if initial.Failed == nil {
		probing, stop := context.WithCancel(ctx)
		defer stop()
		w := &watch{target: target, startedAt: startedAt, state: initial, report: report, stop: stop}
		w.run(probing)
	}
	<-ctx.Done()
}

type watch struct {
	target    Target
	startedAt time.Time
	report    func(State)
	stop      context.CancelFunc

	mu    sync.Mutex
	state State
}

func (w *watch) run(ctx context.Context) {
	container := w.target.Container
	if probe := container.StartupProbe; probe != nil && !w.state.Started {
		started := false
		w.repeat(ctx, Startup, probe, func(err error) bool {
			if started = err == nil; !started {
				w.fail(Startup, probe, err)
			}
			return false
		})
		if !started {
			return
		}
	}
	w.update(func(s *State) { s.Started, s.Ready = true, s.Ready || container.ReadinessProbe == nil })

	var beside sync.WaitGroup
	defer beside.Wait()
	if probe := container.ReadinessProbe; probe != nil {
		beside.Go(func() {
			w.repeat(ctx, readiness, probe, func(err error) bool {
				w.update(func(s *State) { s.Ready = err == nil })
				return true
			})
		})
	}
	if probe := container.LivenessProbe; probe != nil {
		w.repeat(ctx, Liveness, probe, func(err error) bool {
			if err != nil {
				w.fail(Liveness, probe, err)
			}
			return err == nil
		})
	}
}

// repeat runs the probe on its schedule. It passes verdict each result that
// meets its threshold, until verdict returns false or ctx ends.
func (w *watch) repeat(ctx context.Context, kind Kind, probe *corev1.Probe, verdict func(error) (again bool)) {
	delay := seconds(probe.InitialDelaySeconds)
	// A start time in the future means that the clock was set back.
	if async.Sleep(ctx, min(delay, time.Until(w.startedAt.Add(delay)))) != nil {
		return
	}
	period := time.NewTicker(seconds(cmp.Or(max(probe.PeriodSeconds, 0), 10)))
	defer period.Stop()
	var successes, failures int32
	for warned := ""; ; {
		if w.moot(kind) {
			return
		}
		result := Check(ctx, w.target, probe)
		if ctx.Err() != nil || w.moot(kind) {
			return
		}
		reason, message := warning(kind, result)
		if reason != "" && reason != warned && w.target.Warn != nil {
			w.target.Warn(reason, message)
		}
		warned = reason
		err, settled := verdictOf(result), false
		switch {
		case errors.Is(err, ErrUnavailable), errors.Is(err, errNoAddress):
		case err == nil:
			successes, failures = successes+1, 0
			settled = successes >= cmp.Or(probe.SuccessThreshold, 1)
		default:
			successes, failures = 0, failures+1
			settled = failures >= cmp.Or(probe.FailureThreshold, 3)
		}
		if settled && !verdict(err) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-period.C:
		}
	}
}

// moot reports whether a probe could only condemn a container that is being stopped anyway.
func (w *watch) moot(kind Kind) bool {
	return kind != readiness && w.target.Stopping != nil && w.target.Stopping()
}

// warning words a result as Kubernetes' events do. Only the first of a series is worth one.
func warning(kind Kind, result error) (reason, message string) {
	name := strings.ToUpper(string(kind[:1])) + string(kind[1:])
	switch {
	case result == nil:
		return "", ""
	case verdictOf(result) == nil:
		return "ProbeWarning", fmt.Sprintf("%s probe warning: %v", name, result)
	}
	return "Unhealthy", fmt.Sprintf("%s probe failed: %v", name, result)
}

func (w *watch) fail(kind Kind, probe *corev1.Probe, err error) {
	w.update(func(s *State) {
		s.Ready = false
		s.Failed = &Failure{Probe: kind, Message: err.Error(), TerminationGracePeriodSeconds: probe.TerminationGracePeriodSeconds}
	})
	w.stop()
}

func (w *watch) update(change func(*State)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	next := w.state
	change(&next)
	if w.state.Failed == nil && next != w.state {
		w.state = next
		w.report(next)
	}
}
