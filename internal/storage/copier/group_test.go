package copier_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/storage/copier"
)

// gated is an empty volume with its writer, whose freezes each wait to be let in.
type gated struct {
	enter  chan error
	frozen atomic.Bool
}

func (*gated) ReadAt(data []byte, _ int64) (int, error)  { return len(data), nil }
func (*gated) WriteAt(data []byte, _ int64) (int, error) { return len(data), nil }
func (*gated) Extents(func(blockdev.Span)) error         { return nil }
func (*gated) Sync() error                               { return nil }
func (*gated) Flush()                                    {}

func (g *gated) Frozen(do func(bool) error) error {
	if err := <-g.enter; err != nil {
		return err
	}
	g.frozen.Store(true)
	defer g.frozen.Store(false)
	return do(false)
}

func TestAMemberStaysFrozenUntilTheLastIsCapturedOrFails(t *testing.T) {
	for _, outcome := range []error{nil, errors.New("it cannot be frozen")} {
		synctest.Test(t, func(t *testing.T) {
			quick, slow := &gated{enter: make(chan error)}, &gated{enter: make(chan error)}
			var befores atomic.Int32
			group, ctx := copier.NewGroup(t.Context(), 2, func(context.Context) error { befores.Add(1); return nil })
			defer group.Fail(nil)
			var results [2]copier.Result
			var running sync.WaitGroup
			for i, v := range []*gated{quick, slow} {
				running.Go(func() {
					var err error
					results[i], err = copier.Copy{From: v, To: v, Size: 1 << 20, Writer: v, Member: group.Member(), Progress: func(int64, int64) {}}.Run(ctx)
					if !errors.Is(err, outcome) {
						t.Errorf("copy %d ended with %v, want %v", i, err, outcome)
					}
				})
			}
			step := func(v *gated, err error, wantBefores int32, wantFrozen bool) {
				t.Helper()
				v.enter <- err
				if synctest.Wait(); befores.Load() != wantBefores || quick.frozen.Load() != wantFrozen {
					t.Errorf("before has run %d times, want %d; the quick one is frozen: %t, want %t", befores.Load(), wantBefores, quick.frozen.Load(), wantFrozen)
				}
			}
			// Each is frozen once as its copy begins, and once for its capture.
			step(quick, nil, 0, false)
			step(slow, nil, 1, false)
			step(quick, nil, 1, true)
			step(slow, outcome, 1, false)
			<-group.Left()
			if running.Wait(); outcome == nil && (results[0].Moment.IsZero() || !results[0].Moment.Equal(results[1].Moment)) {
				t.Errorf("the moments are %v and %v", results[0].Moment, results[1].Moment)
			}
		})
	}
}
