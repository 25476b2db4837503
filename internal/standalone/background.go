package standalone

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
)

// errCopying is no failure: the copy goes on, and a later reconcile takes it up.
var errCopying = errors.New("is still being copied; berth jobs shows its progress")

// copyCall is a call to storage that waits for a copy's job. It runs without n.changing,
// and stores nothing: a copy that it has made is unclaimed, until its object is given it.
type copyCall struct {
	source  manifest.Key
	abandon context.CancelFunc
	// err is the result, once done is closed.
	done chan struct{}
	err  error
}

func stillCopying(key manifest.Key) error { return fmt.Errorf("%s %w", key, errCopying) }

// startCopy makes the data of a stored claim or VolumeSnapshot in the background, and returns errCopying.
// Until stopCopy, that object is neither changed nor removed. These functions all need n.changing.
func (n *Node) startCopy(object manifest.Object, call func(context.Context) (model.Volume, error)) error {
	ctx, abandon := context.WithCancel(n.life)
	c := &copyCall{source: copySource(object), abandon: abandon, done: make(chan struct{})}
	n.copies[manifest.KeyOf(object)] = c
	go func() {
		defer n.wake()
		defer close(c.done)
		_, c.err = call(ctx)
	}()
	return stillCopying(manifest.KeyOf(object))
}

// stopCopy undoes an object's copy, if it has one that is not finished.
func (n *Node) stopCopy(ctx context.Context, object manifest.Object) error {
	c := n.copies[manifest.KeyOf(object)]
	if c == nil {
		return nil
	}
	c.abandon()
	<-c.done
	delete(n.copies, manifest.KeyOf(object))
	return n.dropReservation(ctx, object)
}

// endCopies ends the copies whose calls have returned, or all once the node is stopping.
// What they have made is then among the unclaimed, as is what a Pool or a disk has brought.
func (n *Node) endCopies(ctx context.Context) (err error) {
	for key, c := range n.copies {
		select {
		case <-c.done:
		case <-n.life.Done():
		default:
			continue
		}
		object := n.store.Snapshot().At(key)
		err = errors.Join(err, n.stopCopy(ctx, object))
		if failure := n.recordFailure(object, c.err); failure != nil {
			n.copies[key], err = c, errors.Join(err, failure) // Otherwise it could be begun again.
		}
	}
	n.forgetUnclaimed()
	return err
}

// recordFailure takes the result of a copy's call. One that was abandoned may have finished all the same.
func (n *Node) recordFailure(object manifest.Object, result error) error {
	switch v, _ := n.agent.Volumes.Get(newVolumeName(object)); {
	case result == nil || v.State == model.VolumeReady:
		return nil
	case errors.Is(result, model.ErrCancelled):
		return n.put(withFailure(object, "its job was cancelled"))
	case object.GetOwnerReferences() != nil: // An ephemeral volume is tried again.
		n.failures.note(newVolumeName(object), result)
		return nil
	case errors.Is(result, context.Canceled):
		return n.put(withFailure(object, errInterrupted.Error()))
	}
	return n.put(withFailure(object, result.Error()))
}

// isBeingCopied says whether a copy of a claim is under way.
func (n *Node) isBeingCopied(key manifest.Key) bool {
	for _, c := range n.copies {
		if c.source == key {
			return true
		}
	}
	return false
}

// dropReservation cancels a copy that is not finished, and gives back its space.
// Storage refuses the name of a cancelled one until then, though it has no volume.
func (n *Node) dropReservation(ctx context.Context, object manifest.Object) error {
	if v, err := n.agent.Volumes.Get(newVolumeName(object)); err == nil && v.State != model.VolumeReserved {
		return nil
	}
	return n.agent.Volumes.Delete(context.WithoutCancel(ctx), newVolumeName(object))
}
