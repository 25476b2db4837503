package inventory

import (
	"context"
	"maps"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
)

// ReadChunk is a step of a full read that a spinning disk takes half a second over.
const ReadChunk = 64 << 20

// Reading is what is known of the bytes between a disk's two ends.
type Reading struct {
	// Sampled and ZeroBytes hold only while Attachment, SizeBytes and WrittenBytes,
	// the kernel's count, stay the same.
	Attachment   string `json:"attachment,omitempty"`
	SizeBytes    int64  `json:"sizeBytes,omitempty"`
	WrittenBytes uint64 `json:"writtenBytes,omitempty"`
	// Sampled says that a sample of the whole disk was zeros.
	Sampled bool `json:"sampled,omitempty"`
	// ZeroBytes is how much, from its start, is known to be zeros.
	ZeroBytes int64 `json:"zeroBytes,omitempty"`
	// HasData says that a full read met a byte at DataAt that is not zero. It
	// holds until a probe finds zeros there.
	HasData bool  `json:"hasData,omitempty"`
	DataAt  int64 `json:"dataAt,omitempty"`
	// Suspect says that the disk may have a holder whose record was lost, so that
	// nobody gets it before a full read, not even to format it.
	Suspect bool `json:"suspect,omitempty"`
}

// Zeros says whether all of the disk is known to be zeros.
func (r Reading) Zeros() bool { return !r.HasData && r.ZeroBytes >= r.SizeBytes }

// Buried says whether data was met where a look at the disk's two ends does not find it.
func (r Reading) Buried() bool {
	return r.HasData && r.DataAt >= edgeBytes && r.DataAt < r.SizeBytes-edgeBytes
}

func (r Reading) at(d Disk, written uint64) Reading {
	if r.Attachment == d.Attachment() && r.SizeBytes == d.SizeBytes && r.WrittenBytes == written {
		return r
	}
	return Reading{Attachment: d.Attachment(), SizeBytes: d.SizeBytes, WrittenBytes: written, HasData: r.HasData, DataAt: r.DataAt, Suspect: r.Suspect}
}

// LastReading returns what was known of the disk at the last look. It does no I/O.
func (inv *Inventory) LastReading(d Disk) Reading {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	last := inv.readings[d.ID]
	if last = last.at(d, last.WrittenBytes); inv.simulated {
		last.ZeroBytes = d.SizeBytes
	}
	return last
}

// Reading is LastReading, less what a write since then has outdated.
func (inv *Inventory) Reading(d Disk) Reading {
	inv.editReading(d, inv.writtenBytes(d), func(*Reading) {})
	return inv.LastReading(d)
}

func (inv *Inventory) editReading(d Disk, written uint64, edit func(*Reading)) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	r := inv.readings[d.ID].at(d, written)
	edit(&r)
	inv.readings[d.ID] = r
}

// ReadOn takes the full read of a disk one ReadChunk further. A write to the
// disk makes it start again.
func (inv *Inventory) ReadOn(ctx context.Context, d Disk) error {
	before := inv.Reading(d)
	at, err := inv.FirstData(ctx, d, blockdev.Span{Offset: before.ZeroBytes, Length: ReadChunk})
	if err != nil {
		return err
	}
	inv.editReading(d, inv.writtenBytes(d), func(r *Reading) {
		switch {
		case *r != before:
		case at != NoData:
			r.HasData, r.DataAt = true, at
		default:
			r.ZeroBytes = min(r.ZeroBytes+ReadChunk, r.SizeBytes)
			r.Suspect = r.Suspect && !r.Zeros()
		}
	})
	return nil
}

// NoteZeroed records that all of a disk has just been overwritten with zeros.
func (inv *Inventory) NoteZeroed(d Disk) {
	inv.editReading(d, inv.writtenBytes(d), func(r *Reading) {
		r.Sampled, r.ZeroBytes, r.HasData, r.DataAt, r.Suspect = true, r.SizeBytes, false, 0, false
	})
}

// NoteSuspect sets Reading.Suspect.
func (inv *Inventory) NoteSuspect(d Disk) {
	inv.editReading(d, inv.writtenBytes(d), func(r *Reading) { r.Suspect = !r.Zeros() })
}

// Readings returns those that are worth keeping across a restart.
func (inv *Inventory) Readings() map[model.DiskID]Reading {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	kept := maps.Clone(inv.readings)
	maps.DeleteFunc(kept, func(_ model.DiskID, r Reading) bool { return r.ZeroBytes == 0 && !r.HasData && !r.Suspect })
	return kept
}

// AddReadings takes up what Readings returned, for the disks of which nothing is known yet.
func (inv *Inventory) AddReadings(readings map[model.DiskID]Reading) {
	inv.mu.Lock()
	defer inv.mu.Unlock()
	for id, r := range readings {
		if _, known := inv.readings[id]; !known {
			inv.readings[id] = r
		}
	}
}

// sample returns the offset of data between a disk's ends, or NoData. It reads
// nothing if a sample was zeros before, and nothing has been written since.
func (inv *Inventory) sample(d Disk) (int64, error) {
	before := inv.Reading(d)
	if before.Sampled && !before.HasData {
		return NoData, nil
	}
	reader, err := blockdev.OpenReader(d.Node)
	if err != nil {
		return NoData, err
	}
	defer reader.Close()
	spans := reader.Samples()
	if before.HasData {
		spans = append([]blockdev.Span{blockdev.Around(before.DataAt)}, spans...)
	}
	at, err := firstData(reader, spans...)
	if err == nil && at == NoData {
		inv.editReading(d, before.WrittenBytes, func(r *Reading) {
			if r.Sampled = true; before.HasData {
				r.HasData, r.DataAt = false, 0
			}
		})
	}
	return at, err
}
