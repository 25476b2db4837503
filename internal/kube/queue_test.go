package kube

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/internal/testbed"
)

func TestAKeyThatFailsIsRetriedAndHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		var done []string
		failures := map[string]error{"broken": errors.New("I/O error"), "stale": apierrors.NewConflict(corev1.Resource("pods"), "p", nil)}
		q := NewQueue("volume")
		for _, key := range []string{"broken", "sound", "sound"} {
			q.Add(key)
		}
		q.AddAfter("stale", time.Minute)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		q.Work(ctx, slog.New(slog.NewTextHandler(&log, nil)), 1, func(_ context.Context, key string) error {
			defer delete(failures, key)
			done = append(done, key)
			return failures[key]
		})
		testbed.WantEqual(t, "the work", done, []string{"broken", "sound", "broken", "stale", "stale"})
		if strings.Count(log.String(), "\n") != 1 || !strings.Contains(log.String(), "volume=broken") {
			t.Errorf("the log should have the failure and not the conflict:\n%s", &log)
		}
	})
}

func TestPersistNoticesARecoverySoonAfterALongOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		recovery, log, tries := time.Now().Add(time.Hour), slog.New(slog.DiscardHandler), 0
		call := func() error {
			if tries++; time.Now().Before(recovery) {
				return errors.New("connection refused")
			}
			return nil
		}
		brief, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		testbed.WantError(t, Persist(brief, log, call), "deadline exceeded")
		testbed.Check(t, Persist(t.Context(), log, call))
		if late := time.Since(recovery); late > 10*time.Second || tries > 400 {
			t.Errorf("it succeeded %v late, after %d tries", late, tries)
		}
	})
}
