package kube

import (
	"context"
	"log/slog"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"

	"berth.io/berth/internal/base/async"
)

// The least and greatest pauses before work that failed is tried again.
const (
	firstRetry = 20 * time.Millisecond
	lastRetry  = 10 * time.Second
)

// Queue holds the keys that need work. No two workers have one key at a time.
type Queue struct {
	workqueue.TypedRateLimitingInterface[string]
	subject string
}

// NewQueue returns a queue whose keys the log calls by subject. Work, or ShutDown, must follow.
func NewQueue(subject string) Queue {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[string](firstRetry, lastRetry)
	return Queue{workqueue.NewTypedRateLimitingQueue(backoff), subject}
}

// Work calls do for each key, again after a failure, until ctx ends.
func (q Queue) Work(ctx context.Context, log *slog.Logger, workers int, do func(ctx context.Context, key string) error) {
	var tasks sync.WaitGroup
	for range workers {
		tasks.Go(func() {
			for key, closed := q.Get(); !closed && ctx.Err() == nil; key, closed = q.Get() {
				if err := do(ctx, key); err == nil {
					q.Forget(key)
				} else if q.AddRateLimited(key); ctx.Err() == nil && !apierrors.IsConflict(err) {
					log.Warn("will try again", q.subject, key, "error", err)
				}
				q.Done(key)
			}
		})
	}
	<-ctx.Done()
	q.ShutDown()
	tasks.Wait()
}

// Persist calls do until it succeeds, or returns ctx's error.
func Persist(ctx context.Context, log *slog.Logger, do func() error) error {
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		err := do()
		if err == nil {
			return nil
		}
		if ctx.Err() == nil && !apierrors.IsConflict(err) {
			log.Warn("will try again", "error", err)
		}
		if err := async.Sleep(ctx, pause); err != nil {
			return err
		}
	}
}
