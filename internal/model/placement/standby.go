package placement

import (
	"fmt"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
)

// The bounds of a standby's interval.
const (
	minInterval = 5 * time.Second
	maxInterval = 7 * 24 * time.Hour
)

// ParseStandby returns the interval that a parameter or an annotation asks for, or zero if it asks for no standby. What names it in the error.
func ParseStandby(what, value string) (time.Duration, error) {
	if value == v1alpha1.StandbyOff {
		return 0, nil
	}
	interval, err := time.ParseDuration(value)
	if err != nil || interval < minInterval || interval > maxInterval {
		return 0, fmt.Errorf(`%s must be %q or an interval from 5s to 168h, such as "5m", and is %.40q`, what, v1alpha1.StandbyOff, value)
	}
	return interval, nil
}

// JournalBytes is the room that the standby of a volume of that size always has for the changes of a refresh.
func JournalBytes(size int64) int64 { return roundUp(max(4*units.Mi, size/8), units.Mi) }
