package logonce_test

import (
	"io"
	"testing"

	"berth.io/berth/internal/base/logonce"
)

func TestAFailureIsFreshUntilItRepeats(t *testing.T) {
	var f logonce.Filter
	for i, step := range []struct {
		err   error
		fresh bool
	}{{nil, false}, {io.EOF, true}, {io.EOF, false}, {io.ErrShortWrite, true}, {nil, false}, {io.ErrShortWrite, true}} {
		if got := f.Fresh(step.err); got != step.fresh {
			t.Errorf("step %d: %v is fresh: %t", i, step.err, got)
		}
	}
}
