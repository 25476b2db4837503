package file

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// ErrForeign means that the files at a record's path are another root's or another volume's.
var ErrForeign = errors.New("not this root's to use")

// Owned is a Backend that touches a volume's files only once their directory
// and their label have proved them to be the ones that the record means.
type Owned struct {
	Backend
	// CheckDirectory fails unless the directory is the pool's, and is this
	// root's. If it is another root's, it fails with ErrForeign.
	CheckDirectory func(directory string) error
}

func (o Owned) prove(v ledger.Volume) error {
	err := o.CheckDirectory(v.Directory)
	if err == nil {
		err = proveLabel(v)
	}
	if err != nil {
		return fmt.Errorf("it is %w: %w", model.ErrMissing, err)
	}
	return nil
}

// proveLabel lets a lost or damaged label pass, since the directory and the ledger then say whose the image is.
func proveLabel(v ledger.Volume) error {
	switch l, err := readLabel(v.Directory, v.Name); {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, ledger.ErrCorrupt):
		return nil
	case err != nil:
		return err
	case !l.describes(v):
		return fmt.Errorf("%s is %w: its label is that of another volume or claim (%s/%s), so the ledger may be an old one; if only the label is wrong, remove %s",
			path(v, imageSuffix), ErrForeign, l.ClaimNamespace, l.ClaimName, path(v, labelSuffix))
	}
	return nil
}

// Locate implements pool.Backend.
func (o Owned) Locate(v ledger.Volume) (string, error) {
	if err := o.prove(v); err != nil {
		return "", err
	}
	return o.Backend.Locate(v)
}

// Attach implements pool.Backend.
func (o Owned) Attach(v ledger.Volume) (*os.File, error) {
	if err := o.prove(v); err != nil {
		return nil, err
	}
	return o.Backend.Attach(v)
}

// Device implements pool.Backend. Another root's loop device is not the volume's.
func (o Owned) Device(v ledger.Volume) (blockdev.Node, error) {
	if errors.Is(o.CheckDirectory(v.Directory), ErrForeign) {
		return blockdev.Node{}, model.ErrDetached
	}
	return o.Backend.Device(v)
}

// Detach implements pool.Backend.
func (o Owned) Detach(v ledger.Volume) error {
	if errors.Is(o.CheckDirectory(v.Directory), ErrForeign) {
		return nil
	}
	return o.Backend.Detach(v)
}

// Idle implements pool.Backend.
func (o Owned) Idle(ctx context.Context, v ledger.Volume) error {
	if errors.Is(o.CheckDirectory(v.Directory), ErrForeign) {
		return nil
	}
	if err := o.prove(v); err != nil && !errors.Is(err, ErrForeign) {
		return err
	}
	return o.Backend.Idle(ctx, v)
}

// Erase implements pool.Backend. A record whose files are another's has nothing to give back.
func (o Owned) Erase(v ledger.Volume) error {
	switch err := o.prove(v); {
	case errors.Is(err, ErrForeign):
		return nil
	case err != nil:
		return err
	}
	return o.Backend.Erase(v)
}

// Grow implements pool.ResizableBackend.
func (o Owned) Grow(ctx context.Context, v ledger.Volume) error {
	if err := o.prove(v); err != nil {
		return err
	}
	return o.Backend.Grow(ctx, v)
}

// WriteLabel makes a Ready volume's label say what its record does.
func (o Owned) WriteLabel(ctx context.Context, v ledger.Volume) error {
	if err := o.prove(v); err != nil {
		return err
	}
	return o.Backend.WriteLabel(ctx, v)
}

// Refill allocates again the holes in a Ready volume's image. It changes no data, so the volume may be in use.
func (o Owned) Refill(v ledger.Volume) error {
	if !Sparse(v) {
		return nil
	}
	if err := o.prove(v); err != nil {
		return err
	}
	return refill(v)
}

// Relabel writes a Ready volume's label again if all its image is there, and the
// label is lost, damaged or wrong in a detail. It reports whether it did.
func (o Owned) Relabel(v ledger.Volume) (bool, error) {
	if v.Rebinding || v.GrowBytes != 0 || checkLabel(v) == nil || o.GrownSize(v) != 0 {
		return false, nil
	}
	if _, err := o.Locate(v); err != nil {
		return false, nil //nolint:nilerr // Check reports a volume that is missing.
	}
	return true, writeLabel(v)
}

// GrownSize returns the size that a Ready volume has grown to since an older
// ledger recorded it, or zero.
func (o Owned) GrownSize(v ledger.Volume) int64 {
	l, err := readLabel(v.Directory, v.Name)
	if err != nil || l.SizeBytes <= v.PromisedBytes() {
		return 0
	}
	v.SizeBytes = l.SizeBytes
	if _, err := o.Locate(v); err != nil {
		return 0
	}
	return l.SizeBytes
}

// MarkLost leaves a label for a volume that has no files, so that it can be deleted.
func MarkLost(v ledger.Volume) error {
	if exists(path(v, labelSuffix)) || exists(path(v, imageSuffix)) {
		return nil
	}
	return writeLabel(v)
}
