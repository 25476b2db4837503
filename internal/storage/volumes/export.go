package volumes

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/archive"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

const (
	// exportBuffer is how much an export reads at once, and exportGrain what direct I/O needs that to be aligned to.
	exportBuffer = units.Mi
	exportGrain  = 4 * units.Ki
	// freeBlocksHint ends the refusal of an export that could hold what was on a disk before its volume.
	freeBlocksHint = "its free blocks may hold what a disk had before; if that is yours too, give --with-free-blocks"
)

// Export writes one moment of a volume or snapshot to a stream, as a job, which ends with ctx. The stream is whole only if it returns nil.
// It closes the stream to interrupt a write. Unless it is told otherwise, it leaves out all that may be from before the volume was made.
func (m *Manager) Export(ctx context.Context, name string, withFreeBlocks bool, to io.WriteCloser) error {
	v, id := m.Ledger.State().Volumes.Get(name), strings.ToLower(rand.Text()[:16])
	job := m.Jobs.Start(jobs.Spec{
		Kind: model.JobExport, Key: id, Subject: subjectOf(v),
		Run: func(ctx context.Context, progress jobs.Progress) error {
			defer context.AfterFunc(ctx, func() { _ = to.Close() })() // The write that it ends says why.
			return m.export(ctx, name, "export-"+id, withFreeBlocks, to, progress)
		},
		Cancel: func(context.Context) error { return nil }, // What it has written is not whole.
		End:    func(err error) error { return err },
	})
	defer context.AfterFunc(ctx, job.Stop)()
	return job.Wait(context.WithoutCancel(ctx))
}

func (m *Manager) export(ctx context.Context, name, temporary string, withFreeBlocks bool, to io.Writer, progress jobs.Progress) error {
	state := m.Ledger.State()
	v := state.Volumes.Get(name)
	scrub := !withFreeBlocks && !startedBlank(state, v)
	if scrub && v.Encrypted {
		return fmt.Errorf("%w request: it is encrypted, so berth cannot tell which blocks it uses, and %s", model.ErrInvalid, freeBlocksHint)
	}
	if err := filesystem.CheckScrub(v.FSType); scrub && err != nil {
		return fmt.Errorf("%w request: %w, and %s", model.ErrInvalid, err, freeBlocksHint)
	}
	if !scrub {
		if done, err := m.exportAtRest(ctx, name, to, progress); done {
			return err
		}
	}
	defer func() {
		if err := m.DropTemporary(context.WithoutCancel(ctx), temporary); err != nil {
			m.Log.Warn("cannot erase an export's snapshot", "snapshot", temporary, "error", err)
		}
	}()
	copied, err := m.snapshotAnywhere(ctx, v, temporary, scrub)
	if err != nil {
		return err
	}
	failpoint.ExportCaptured.Reach()
	if scrub {
		if err := m.changeLocked(ctx, temporary, func(copied ledger.Volume) error { // The lock keeps its pool from turning discards off.
			path, err := m.pools.Of(copied).Locate(copied)
			if err != nil {
				return err
			}
			return filesystem.Scrub(ctx, v.FSType, path)
		}); err != nil {
			return fmt.Errorf("%w, and %s", err, freeBlocksHint)
		}
	}
	header := headerOf(state, v)
	header.Unused = copied.Due.Permit
	if v.SnapshotAt == 0 {
		header.Time = copied.Model("").SnapshotTime
	}
	// Its source may have grown just before it was taken. A pool rounds a disk's snapshot up.
	if now := m.Ledger.State().Volumes.Get(name); now.SizeBytes != v.SizeBytes {
		header.SizeBytes = copied.SizeBytes
	}
	return m.writeArchive(ctx, copied, header, to, progress)
}

// startedBlank says whether a volume is known to hold nothing that its tenant has not written, or could not read.
// A raw volume is given out only as zeros. A filesystem may be made on a disk that has not been read, and a copy has all that its source had.
func startedBlank(state ledger.State, v ledger.Volume) bool {
	if v.FSType == "" && !v.Encrypted {
		return true
	}
	for range state.Volumes.Names() {
		switch {
		case v.Name == "", v.SnapshotAt == 0 && (v.Epoch > 0 || !pool.StartsBlank(v)):
			return false
		case v.Source == "":
			return true
		}
		v = state.Volumes.Get(v.Source)
	}
	return false
}

func headerOf(state ledger.State, v ledger.Volume) archive.Header {
	h := archive.Header{
		Namespace: v.ClaimNamespace, Claim: v.ClaimName, Class: v.Class,
		SizeBytes: v.SizeBytes, FSType: v.FSType, Encrypted: v.Encrypted, Unused: v.Due.Permit, Time: time.Now().UTC(),
	}
	if v.SnapshotAt != 0 {
		h.Claim, h.Class, h.Time = "", "", v.Model("").SnapshotTime
		if source := state.Volumes.Get(v.Source); source.ClaimNamespace == v.ClaimNamespace {
			h.Claim, h.Class = source.ClaimName, source.Class
		}
	}
	return h
}

// exportAtRest reads a snapshot, or a volume that no pod has, where it is. No pod gets that volume meanwhile. It is not done if one has.
func (m *Manager) exportAtRest(ctx context.Context, name string, to io.Writer, progress jobs.Progress) (done bool, _ error) {
	if m.Ledger.State().Volumes.Get(name).SnapshotAt == 0 {
		release, err := m.captures.Lock(ctx, name)
		if err != nil {
			return true, err
		}
		defer release()
	}
	state := m.Ledger.State()
	v := state.Volumes.Get(name)
	switch {
	case v.Phase != ledger.Ready || v.Of != "":
		return true, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	case v.Role != "":
		return true, fmt.Errorf("it is %w: it is moving", model.ErrInUse)
	}
	if err := m.checkNotRollingBack(v); err != nil {
		return true, err
	}
	if err := m.checkAtRest(ctx, v); err != nil {
		return !errors.Is(err, model.ErrInUse), err
	}
	// A device that something else keeps open has not been flushed by its last user's close.
	if device, err := m.pools.Of(v).Device(v); err == nil {
		if err := durable.SyncDir(device.Path); err != nil {
			return true, err
		}
	}
	return true, m.writeArchive(ctx, v, headerOf(state, v), to, progress)
}

// snapshotAnywhere takes a temporary snapshot in the volume's own pool, or else in the first other that has room.
func (m *Manager) snapshotAnywhere(ctx context.Context, v ledger.Volume, name string, asFile bool) (ledger.Volume, error) {
	var refusal error
	for _, p := range pool.ForSnapshot(v, m.Disks.Survey().Pools, asFile) {
		_, err := m.Snapshot(ctx, model.SnapshotRequest{Name: name, Source: v.Name, Pool: p, ObjectNamespace: v.ClaimNamespace, Temporary: true})
		if _, misfit := errors.AsType[*placement.Misfit](err); !misfit && !errors.Is(err, model.ErrInvalid) {
			return m.Ledger.State().Volumes.Get(name), err
		}
		refusal = cmp.Or(refusal, err)
	}
	if refusal = cmp.Or(refusal, errors.New("this node has none")); asFile {
		return ledger.Volume{}, fmt.Errorf("no file pool has room for a copy to take the free blocks out of (%w), and %s", refusal, freeBlocksHint)
	}
	return ledger.Volume{}, fmt.Errorf("it is in use, and no pool has room for a snapshot (%w); stop its pod, and it needs none", refusal)
}

// writeArchive reads a volume that nothing writes to.
func (m *Manager) writeArchive(ctx context.Context, v ledger.Volume, header archive.Header, to io.Writer, progress jobs.Progress) error {
	v.Rebinding = true // Its label may come to name another claim while it is read.
	from, err := m.pools.Of(v).Open(ctx, v, blockdev.ReadOnly)
	if err != nil {
		return err
	}
	defer from.Close()
	if pool.CountsSectors(v) {
		header.SectorBytes = sectorOf(v, from)
	}
	spans, total, err := dataSpans(from, header.SizeBytes)
	if err != nil {
		return err
	}
	buffer, err := unix.Mmap(-1, 0, int(exportBuffer), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer func() { _ = unix.Munmap(buffer) }() // It is a whole mapping.
	w, err := archive.NewWriter(to, header)
	if err != nil {
		return err
	}
	var done int64
	for _, span := range spans {
		for offset, end := span.Offset, span.Offset+span.Length; offset < end; offset += exportBuffer {
			progress(done, total)
			data := buffer[:min(exportBuffer, end-offset)]
			if _, err := from.ReadAt(data, offset); err != nil {
				return fmt.Errorf("read at byte %d: %w", offset, err)
			}
			// Storage that has been given back may be zeros by now, or another's.
			if now := m.Ledger.State().Volumes.Get(v.Name); now.Phase != ledger.Ready || now.Epoch != v.Epoch || now.ID != v.ID || now.LVM.Name != v.LVM.Name {
				return errors.New("it has been deleted or moved meanwhile")
			}
			if err := cmp.Or(ctx.Err(), w.Add(data, offset)); err != nil {
				return err
			}
			done += int64(len(data))
		}
	}
	return w.End()
}

// dataSpans returns, in order and apart, ranges that cover all of a source's first bytes that may not be zeros.
func dataSpans(from copier.Source, size int64) (spans []blockdev.Span, total int64, _ error) {
	var extents []blockdev.Span
	if err := from.Extents(func(span blockdev.Span) { extents = append(extents, span) }); err != nil {
		return nil, 0, err
	}
	slices.SortFunc(extents, func(a, b blockdev.Span) int { return cmp.Compare(a.Offset, b.Offset) })
	var covered int64
	for _, e := range extents {
		start, end := max(covered, e.Offset/exportGrain*exportGrain), min(size, (e.Offset+e.Length+exportGrain-1)/exportGrain*exportGrain)
		if start < end {
			spans, total, covered = append(spans, blockdev.Span{Offset: start, Length: end - start}), total+end-start, end
		}
	}
	return spans, total, nil
}
