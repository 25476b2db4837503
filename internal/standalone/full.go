package standalone

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/store"
)

// maintenancePeriod is how often a node looks after its reserve and its store's file, which it reads in full every verifyEvery'th time.
const maintenancePeriod, verifyEvery = 5 * time.Second, 12

// maintainRoot keeps the reserve and the store's file whole until ctx ends. While
// pods are leaving, it gives the runtime the space that removing them takes.
func (n *Node) maintainRoot(ctx context.Context) {
	var failures logonce.Filter
	for round := 1; async.Sleep(ctx, maintenancePeriod) == nil; round++ {
		if leaving, _ := n.cluster.departures(); len(leaving) > 0 {
			supervisor.FreeSpace(n.Root, supervisor.ChangePieces)
		}
		restored, err := n.store.Restore(round%verifyEvery == 0)
		if restored && err == nil {
			n.log.Warn("the object store's file was changed or damaged, and has been written again")
		}
		if err = errors.Join(err, supervisor.RefillReserve(n.Root)); failures.Fresh(err) {
			n.log.Warn("cannot look after the root", "error", err)
		}
	}
}

// awaitFreeSpace serves listings and deletions without a runtime, until the root has space to try again.
func (n *Node) awaitFreeSpace(ctx context.Context, cause error) error {
	stalled := fmt.Errorf("the filesystem of %s is full, so pods neither start nor stop; free some space, as with berth delete", n.Root)
	n.log.Error(stalled.Error(), "cause", cause)
	n.setStalled(stalled)
	defer n.setStalled(nil)
	serving, stop := context.WithCancel(ctx)
	defer stop()
	parts, serving := errgroup.WithContext(serving)
	parts.Go(func() error { return socket.ServeHTTP(serving, control.Socket(n.Root), n.routes()) })
	for serving.Err() == nil {
		_, changed := n.store.Watch()
		select {
		case <-serving.Done():
		case <-changed:
		case <-time.After(retry):
		}
		n.changing.Lock() // A deletion that is under way ends first.
		if supervisor.HasSpace(n.Root, supervisor.StartPieces, supervisor.PieceBytes) {
			stop()
		}
		n.changing.Unlock()
	}
	return parts.Wait()
}

func (n *Node) setStalled(err error) {
	n.changing.Lock()
	defer n.changing.Unlock()
	n.stalled = err
}

// clearStalled does the kubelet's part of a deletion that frees space, while there
// is no kubelet. The rest is done at its start. It needs n.changing.
func (n *Node) clearStalled(ctx context.Context, before store.Objects) (err error) {
	after := n.store.Snapshot()
	gone := slices.DeleteFunc(store.List[*corev1.Pod](before), func(pod *corev1.Pod) bool { return after.At(manifest.KeyOf(pod)) != nil })
	if len(gone) > 0 && n.mayRunContainers(ctx) {
		return fmt.Errorf("the deletion is stored, and containers may still run: %w", n.stalled)
	}
	for _, pod := range gone {
		for _, dir := range []string{
			filepath.Join(n.KubeletDir(), "pod-logs", string(pod.UID)),
			filepath.Join(n.KubeletDir(), "pods", string(pod.UID), "volumes", "kubernetes.io~empty-dir"),
		} {
			mounts, failure := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
			if failure == nil && len(mounts) == 0 {
				failure = os.RemoveAll(dir)
			}
			err = errors.Join(err, failure)
		}
	}
	return err
}
