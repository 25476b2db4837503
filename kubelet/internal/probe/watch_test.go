package probe_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/probe"
)

// scripted returns a probe whose results are script's: + passes, - fails, ? cannot be run. The last repeats.
func scripted(script string, delay, successes int32) *corev1.Probe {
	return &corev1.Probe{
		ProbeHandler:        corev1.ProbeHandler{Exec: &corev1.ExecAction{Command: []string{script}}},
		InitialDelaySeconds: delay, SuccessThreshold: successes,
	}
}

// timeline watches the container for five minutes of a simulated clock.
func timeline(t *testing.T, container corev1.Container, initial probe.State) string {
	var events []string
	turns := map[string]*int{}
	for _, p := range []*corev1.Probe{container.StartupProbe, container.LivenessProbe, container.ReadinessProbe} {
		if p != nil && p.Exec != nil {
			turns[p.Exec.Command[0]] = new(int)
		}
	}
	exec := func(_ context.Context, argv []string, _ time.Duration) error {
		script, turn := argv[0], turns[argv[0]]
		*turn++
		return map[byte]error{'-': errors.New("sick"), '?': probe.ErrUnavailable}[script[min(*turn, len(script))-1]]
	}
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
		defer cancel()
		start := time.Now()
		probe.Watch(ctx, probe.Target{Exec: exec, Container: &container}, start, initial, func(s probe.State) {
			event := map[bool]string{true: "ready", false: "unready"}[s.Ready]
			if s.Failed != nil {
				event += fmt.Sprint(" ", s.Failed.Probe, " ", s.Failed.Message)
			}
			events = append(events, fmt.Sprint(time.Since(start).Seconds(), " ", event))
		})
	})
	return strings.Join(events, ", ")
}

func TestThresholds(t *testing.T) {
	misnamed := &corev1.Probe{ProbeHandler: corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: web}}}
	for name, c := range map[string]struct {
		startup, liveness, readiness *corev1.Probe
		initial                      probe.State
		want                         string
	}{
		"no probes":                     {want: "0 ready"},
		"readiness needs a run of each": {readiness: scripted("+-++--+---++", 5, 2), want: "0 unready, 35 ready, 95 unready, 115 ready"},
		"liveness fails for good":       {liveness: scripted("--+---+", 0, 1), want: "0 ready, 50 unready liveness sick"},
		"startup holds back liveness":   {startup: scripted("--+", 0, 1), liveness: scripted("-", 0, 1), want: "20 ready, 40 unready liveness sick"},
		"startup fails":                 {startup: scripted("-", 0, 1), readiness: scripted("+", 0, 1), want: "20 unready startup sick"},
		"a runtime that is down":        {liveness: scripted("--?????+", 0, 1), want: "0 ready"},
		"a misnamed port":               {liveness: misnamed, want: "0 ready"},
		"an adopted container":          {startup: scripted("-", 0, 1), readiness: scripted("--+", 0, 1), initial: probe.State{Started: true, Ready: true}},
	} {
		container := corev1.Container{StartupProbe: c.startup, LivenessProbe: c.liveness, ReadinessProbe: c.readiness}
		if got := timeline(t, container, c.initial); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestSleepHookEndsWithTheGracePeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		hook := &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 20}}
		expect(t, probe.Hook(ctx, probe.Target{}, hook), "")
		expect(t, probe.Hook(ctx, probe.Target{}, hook), "deadline")
	})
}

func TestEachSeriesOfFailuresIsOneWarning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
		defer cancel()
		var warnings []string
		turn := 0
		probe.Watch(ctx, probe.Target{
			Container: &corev1.Container{LivenessProbe: scripted("", 0, 1)},
			Exec: func(context.Context, []string, time.Duration) error {
				if turn++; turn == 3 {
					return nil
				}
				return fmt.Errorf("turn %d", turn)
			},
			Warn: func(reason, message string) { warnings = append(warnings, reason+": "+message) },
		}, time.Now(), probe.State{}, func(probe.State) {})
		if got, want := strings.Join(warnings, ", "), "Unhealthy: Liveness probe failed: turn 1, Unhealthy: Liveness probe failed: turn 4"; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}
