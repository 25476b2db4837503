// Package async has the small ways in which goroutines wait for time and for each other.
package async

import (
	"context"
	"time"
)

// Sleep waits that long, or until ctx ends. It returns ctx's error.
func Sleep(ctx context.Context, pause time.Duration) error {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
	return ctx.Err()
}

// Wake sends on a channel with a buffer of one, unless a wake-up is waiting there already. It never blocks.
func Wake(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}

// Start runs task until ctx ends or stop is called. Stop waits for it to return, and may be called again.
func Start(ctx context.Context, task func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	go func() {
		defer close(done)
		task(ctx)
	}()
	return func() {
		cancel()
		<-done
	}
}

// Outlast returns a context that ends only once ctx has ended and linger, which is then called with it, has returned.
func Outlast(ctx context.Context, linger func(context.Context)) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	forget := context.AfterFunc(ctx, func() {
		defer cancel()
		linger(longer)
	})
	return longer, func() {
		forget()
		cancel()
	}
}

// Every calls do at once, and then once in each period, until ctx ends.
func Every(ctx context.Context, period time.Duration, do func()) {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for ctx.Err() == nil {
		do()
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
}
