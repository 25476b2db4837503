// Package pool says what each kind of pool does for a volume that the ledger
// describes. A pool acts on storage, and never decides who owns it.
package pool

import (
	"context"
	"errors"
	"os"

	"berth.io/berth/internal/blockdev"
	"berth.io/berth/internal/ledger"
)

var (
	// ErrInUse means that something has the storage mounted, attached or open.
	ErrInUse = errors.New("in use")
	// ErrMissing means that the storage is not there. It is never made again.
	ErrMissing = errors.New("missing")
	// ErrDetached means that the volume has no block device at present.
	ErrDetached = errors.New("not staged")
)

// Backend is one kind of pool. Every method may be repeated, also after a crash
// halfway through it. Calls that change one volume never overlap.
type Backend interface {
	// Create makes and formats a Reserved volume.
	Create(ctx context.Context, v ledger.Volume) error
	// Locate returns a file or device that holds the volume, or ErrMissing.
	Locate(v ledger.Volume) (string, error)
	// Attach gives the volume a block device, and returns it open, so that it
	// stays the volume's until the caller has mounted it.
	Attach(v ledger.Volume) (*os.File, error)
	// Device returns the volume's block device, or ErrDetached.
	Device(v ledger.Volume) (blockdev.Node, error)
	// Detach undoes Attach.
	Detach(v ledger.Volume) error
	// Idle returns ErrInUse unless the volume can be erased.
	Idle(ctx context.Context, v ledger.Volume) error
	// Erase gives back a Deleting volume's storage.
	Erase(v ledger.Volume) error
}
