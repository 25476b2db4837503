// Package transfer is what the two ends of a copy say to each other, and the link that carries that
// between nodes. It knows no volume by name: a peer can reach only the copy that its key was pinned for.
package transfer

import (
	"context"
	"io"

	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/ledger"
)

// Offer describes a source before any of it is sent.
type Offer struct {
	SizeBytes   int64  `json:"sizeBytes"`
	SectorBytes uint32 `json:"sectorBytes"`
	// Epoch is the source's, for a standby. Verify has that read all of itself again.
	Epoch  int64 `json:"epoch,omitempty"`
	Verify bool  `json:"verify,omitempty"`
}

// Summary describes a source once all of it has been sent.
type Summary struct {
	Digest copier.Digest `json:"digest"`
	Due    ledger.Due    `json:"due"`
	// SnapshotAt is that of a snapshot which moves.
	SnapshotAt int64 `json:"snapshotAt,omitempty"`
	// HadStandby is that of a volume which moves.
	HadStandby bool `json:"hadStandby,omitempty"`
	// Round is set in the refresh of a standby.
	Round Round `json:"round,omitzero"`
}

// Round is one refresh of the standbys that show one moment. None takes it until all of its Members have it.
type Round struct {
	ID      string `json:"id"`
	Members int    `json:"members"`
	// At is the moment, as a Unix time in nanoseconds.
	At int64 `json:"at"`
}

// Session tells a sender's calls from those that it made before it last began, which a network may deliver late.
type Session string

// Target is the end that is written. An error that is model.ErrInvalid is final. After any other, the sender begins again.
type Target interface {
	// Begin ends the last session, and calls read with the hashes of what has arrived so far.
	Begin(ctx context.Context, session Session, offer Offer, read func(sums io.Reader) error) error
	// Write stores whole chunks. Several may be written at once.
	Write(ctx context.Context, session Session, offset, length int64, data io.Reader) error
	Sync(ctx context.Context, session Session) error
	// Finish returns once it is durably recorded that the copy has that digest. Nothing can be written after it, but to a standby.
	Finish(ctx context.Context, session Session, summary Summary) error
}
