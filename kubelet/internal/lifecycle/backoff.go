package lifecycle

import "time"

const (
	firstBackOff = 10 * time.Second
	maxBackOff   = 5 * time.Minute
	// stableAfter is how long a run must last for its failures to be forgotten.
	stableAfter = 10 * time.Minute
)

// BackOff spaces out the retries of one container's starts or pulls. The zero
// value allows a try at once.
type BackOff struct{ delay time.Duration }

// Due returns when the next try may begin, if the last one ended at end.
func (b BackOff) Due(end time.Time) time.Time { return end.Add(b.delay) }

// Holds says whether the next try must wait. None waits for a clock that has been set back.
func (b BackOff) Holds(end, now time.Time) bool { return !now.Before(end) && now.Before(b.Due(end)) }

// Longer returns the BackOff after one more failure.
func (b BackOff) Longer() BackOff {
	return BackOff{min(max(2*b.delay, firstBackOff), maxBackOff)}
}

// After returns the BackOff that applies once run has exited, if the next has that image.
func (b BackOff) After(run *Run, image string) BackOff {
	if run.Image != image || !run.StartedAt.IsZero() && run.FinishedAt.Sub(run.StartedAt) >= stableAfter {
		return BackOff{}
	}
	return b
}

func (b BackOff) String() string { return b.delay.String() }
