package supervisor

import (
	"context"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/containerd"
)

// startPatience is how long a start goes on after it is told to stop.
const startPatience = time.Minute

// Starting returns the context for the steps before the kubelet runs. Only that can
// stop the pods of an earlier berth, so if there may be any, it outlasts ctx.
func (r Runtime) Starting(ctx context.Context, root string) (context.Context, context.CancelFunc) {
	if r.Socket == "" && !containerd.InUse(ctx, RuntimeDir(root)) {
		return context.WithCancel(ctx)
	}
	return patient(ctx)
}

// patient returns a context that ends startPatience after ctx.
func patient(ctx context.Context) (context.Context, context.CancelFunc) {
	return async.Outlast(ctx, func(longer context.Context) { _ = async.Sleep(longer, startPatience) })
}
