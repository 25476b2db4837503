package member

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAPodNeedsALastDeleteUnlessOnlyFinalizersKeepIt(t *testing.T) {
	for name, c := range map[string]struct {
		grace      *int64
		finalizers []string
		want       bool
	}{
		"not deleted":                {nil, nil, false},
		"in its grace period":        {new(int64(30)), []string{"example.com/keep"}, true},
		"kept by a finalizer":        {new(int64(0)), []string{"example.com/keep"}, false},
		"half deleted by the server": {new(int64(0)), nil, true},
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{DeletionGracePeriodSeconds: c.grace, Finalizers: c.finalizers}}
		if got := needsLastDelete(pod); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
