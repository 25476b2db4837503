package guest

import (
	"context"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Patience allows for emulation on a busy machine.
const Patience = 10 * time.Minute

// Await is testbed.Eventually at a guest's pace.
func Await(t testing.TB, what string, condition func() error) {
	t.Helper()
	t.Log(time.Now().Format(time.TimeOnly), "waiting for", what)
	var last error
	if wait.PollUntilContextTimeout(t.Context(), 2*time.Second, Patience, true, func(context.Context) (bool, error) {
		last = condition()
		return last == nil, nil
	}) != nil {
		t.Fatalf("waiting for %s: %v", what, last)
	}
}
