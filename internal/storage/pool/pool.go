// Package pool says what each kind of pool does for a volume that the ledger
// describes. A pool acts on storage, and never decides who owns it.
package pool

import (
	"context"
	"errors"
	"os"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/storage/ledger"
)

// ErrUnchanged means that a change failed, and left nothing to finish.
var ErrUnchanged = errors.New("nothing was changed")

// Backend is one kind of pool. Every method may be repeated, also after a crash
// halfway through it. Calls that change one volume never overlap.
type Backend interface {
	// Create makes a Reserved volume that has no Source, and calls Format on it.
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

// ResizableBackend is a Backend that cuts volumes to size, and so can grow and copy them.
type ResizableBackend interface {
	Backend
	// Grow takes a Ready volume, its label and its block device if it has one to
	// GrowBytes. It leaves alone what is inside. After any error but
	// ErrUnchanged it is called again.
	Grow(ctx context.Context, v ledger.Volume) error
	// Copy makes a Reserved snapshot, clone or restored volume, which starts with
	// the bytes of its source and reads zeros after them. The copy outlives its
	// source. If it is finished already, Copy does not touch the source.
	Copy(ctx context.Context, v ledger.Volume, source Source) error
}

// Source is what a ResizableBackend copies from. Nothing stages, grows or deletes it meanwhile.
type Source struct {
	ledger.Volume
	// Hold runs capture with the source flushed, and frozen if it is mounted. If
	// a writer cannot be held back, as that of a raw volume cannot, capture is
	// told that it is live. It must then be atomic, or fail with ErrInUse.
	Hold func(capture func(live bool) error) error
}

// Format readies a new volume, whose storage is the device or file at path. An
// encrypted one gets its filesystem when it is first staged, and has a key.
func Format(ctx context.Context, v ledger.Volume, path string) error {
	switch {
	case v.Encrypted:
		return luks.Clear(path)
	case v.FSType != "":
		return filesystem.Format(ctx, v.FSType, path)
	}
	return nil
}

// Rediscover returns what may be due in a volume that only a label describes.
func Rediscover(v ledger.Volume, path string) ledger.Due {
	return ledger.Due{Format: v.Encrypted && luks.Virgin(path), Identity: v.Source != "", Fill: true}
}
