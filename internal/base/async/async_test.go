package async_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"berth.io/berth/internal/base/async"
)

func TestStopWaitsForTheTask(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ended := false
		stop := async.Start(t.Context(), func(ctx context.Context) {
			<-ctx.Done()
			time.Sleep(time.Minute)
			ended = true
		})
		stop()
		if stop(); !ended {
			t.Error("the task still runs")
		}
	})
}

func TestAContextOutlastsItsParentWhileItLingers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		parent, end := context.WithTimeout(t.Context(), time.Hour)
		defer end()
		longer, cancel := async.Outlast(parent, func(ctx context.Context) { _ = async.Sleep(ctx, time.Minute) })
		defer cancel()
		began := time.Now()
		if <-longer.Done(); time.Since(began) != time.Hour+time.Minute {
			t.Errorf("it ended after %v", time.Since(began))
		}
	})
}
