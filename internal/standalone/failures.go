package standalone

import (
	"errors"
	"time"

	"berth.io/berth/internal/model/placement"
)

// failurePause spaces the tries to make a volume or snapshot. Each writes the ledger,
// which wakes the reconciler, and may freeze a source or send a disk to be wiped.
const failurePause = 10 * time.Second

// failures holds, by name, why each volume or snapshot could not be made at the last try.
type failures map[string]failure

type failure struct {
	err   error
	retry time.Time
}

// recent returns the error of a try that it is too soon to repeat.
func (f failures) recent(name string) error {
	if last := f[name]; time.Now().Before(last.retry) {
		return last.err
	}
	return nil
}

// note remembers the result of a try. One that did not fit may be repeated at once.
func (f failures) note(name string, err error) {
	delete(f, name)
	if _, misfit := errors.AsType[*placement.Misfit](err); err != nil && !misfit {
		f[name] = failure{err, time.Now().Add(failurePause)}
	}
}

// nextRetry returns the first end of a pause that lies between since and latest, or else latest.
func (f failures) nextRetry(since, latest time.Time) time.Time {
	for _, last := range f {
		if last.retry.After(since) && last.retry.Before(latest) {
			latest = last.retry
		}
	}
	return latest
}
