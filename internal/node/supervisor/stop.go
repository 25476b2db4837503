package supervisor

import (
	"context"
	"errors"
	"path/filepath"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/host/namespace"
	"berth.io/berth/internal/host/teardown"
)

// Abandon is for a process that is about to exit while its Run has not returned. It kills
// the containers of berth's own containerd, and leaves nothing mounted. The containers
// of another runtime are not berth's to kill, so their volumes stay while any runs.
func (r Runtime) Abandon(root, kubeletDir string) (err error) {
	if r.Socket == "" {
		err = containerd.Kill(RuntimeDir(root))
	} else if paths, err := teardown.Abandoned(kubeletDir); len(paths) == 0 {
		return err
	}
	return errors.Join(err, DetachAll(kubeletDir))
}

// supervise restarts containerd no longer once the stop is hurried, or it would undo Abandon.
func (r Runtime) supervise(ctx context.Context, daemon *containerd.Daemon) {
	supervising, stop := context.WithCancel(ctx)
	defer stop()
	defer r.whenHurried(stop)()
	daemon.Supervise(supervising)
	<-ctx.Done()
}

// whenHurried calls do once Hurry is closed, unless stop is called first.
func (r Runtime) whenHurried(do func()) (stop func()) {
	return async.Start(context.Background(), func(ctx context.Context) {
		select {
		case <-r.Hurry:
			do()
		case <-ctx.Done():
		}
	})
}

// DetachAll takes away the mounts of all the pods and plugins of a kubelet's directory.
func DetachAll(kubeletDir string) error {
	return errors.Join(
		teardown.DetachBelow(filepath.Join(kubeletDir, "pods")),
		teardown.DetachBelow(filepath.Join(kubeletDir, "plugins")),
		namespace.Unshare(kubeletDir),
	)
}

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
