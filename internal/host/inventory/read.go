package inventory

import (
	"context"
	"fmt"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/machine"
)

// Attachment names the boot and the plugging-in. While it stays the same, so
// does the disk behind the ID, from Linux 5.15 on.
func (d Disk) Attachment() string { return fmt.Sprintf("%s/%d", machine.BootID(), d.Seq) }

// writtenBytes is the kernel's count, or zero where it keeps none.
func (inv *Inventory) writtenBytes(d Disk) uint64 {
	counters, _ := inv.Counters(d)
	return counters.WrittenBytes
}

// inTurn runs one look at a disk at a time, so that none takes another for a
// user of the disk. A read of a dying disk cannot be interrupted, so look may
// outlive the call, which ends when a probe would count as hung.
func inTurn[T any](ctx context.Context, inv *Inventory, d Disk, look func(context.Context) (T, error)) (none T, _ error) {
	ctx, cancel := context.WithTimeoutCause(ctx, inv.options.ProbeTimeout, fmt.Errorf("%s did not answer within %v", d.Path, inv.options.ProbeTimeout))
	defer cancel()
	// A channel serves its waiters in order, so a long series of reads starves nobody.
	stored, _ := inv.turns.LoadOrStore(d.ID, make(chan struct{}, 1))
	turn := stored.(chan struct{})
	select {
	case turn <- struct{}{}:
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
	type outcome struct {
		value T
		err   error
	}
	done := make(chan outcome, 1)
	go func() {
		value, err := look(ctx)
		<-turn
		done <- outcome{value, err}
	}()
	select {
	case o := <-done:
		return o.value, o.err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

// read gives look a Reader, and fails unless the device was d from start to end.
func read[T any](ctx context.Context, inv *Inventory, d Disk, look func(context.Context, *blockdev.Reader) (T, error)) (T, error) {
	return inTurn(ctx, inv, d, func(ctx context.Context) (none T, _ error) {
		if err := inv.Verify(d); err != nil {
			return none, err
		}
		reader, err := blockdev.OpenReader(d.Node)
		if err != nil {
			return none, err
		}
		defer reader.Close()
		value, err := look(ctx, reader)
		if err != nil {
			return none, err
		}
		return value, inv.Verify(d)
	})
}

// FirstData returns the offset of the first byte in a span that is not zero, or NoData.
func (inv *Inventory) FirstData(ctx context.Context, d Disk, span blockdev.Span) (int64, error) {
	if inv.simulated {
		return NoData, nil
	}
	return read(ctx, inv, d, func(_ context.Context, r *blockdev.Reader) (int64, error) { return firstData(r, span) })
}

// NoData is in place of an offset, where only zeros were read.
const NoData = -1

func firstData(r *blockdev.Reader, spans ...blockdev.Span) (int64, error) {
	at, found, err := r.FirstData(spans...)
	if !found {
		return NoData, err
	}
	return at, err
}
