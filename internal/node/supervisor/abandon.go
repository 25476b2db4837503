package supervisor

import (
	"context"
	"errors"
	"path/filepath"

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
	go func() {
		select {
		case <-r.Hurry:
			stop()
		case <-supervising.Done():
		}
	}()
	daemon.Supervise(supervising)
	<-ctx.Done()
}

// DetachAll takes away the mounts of all the pods and plugins of a kubelet's directory.
func DetachAll(kubeletDir string) error {
	return errors.Join(
		teardown.DetachBelow(filepath.Join(kubeletDir, "pods")),
		teardown.DetachBelow(filepath.Join(kubeletDir, "plugins")),
		namespace.Unshare(kubeletDir),
	)
}
