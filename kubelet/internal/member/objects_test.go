package member

import (
	"context"
	"testing"
	"testing/synctest"

	"berth.io/berth/internal/base/async"
)

func TestASlowServerIsAwaitedUnlessACopyCanStandIn(t *testing.T) {
	m := &Member{copies: &copies{dir: t.TempDir(), versions: map[string]string{}}}
	synctest.Test(t, func(t *testing.T) {
		for _, answer := range []string{"first", "second"} {
			got, err := fetch(t.Context(), m, reference{configMapKind, "ns", "name"}, func(ctx context.Context) (string, string, error) {
				return answer, answer, async.Sleep(ctx, 2*serverTimeout)
			})
			if got != "first" || err != nil {
				t.Errorf("the server slowly answers %q: got %q, %v", answer, got, err)
			}
		}
	})
}
