package file

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// ErrForeign means that the files at a record's path are another root's or another volume's.
var ErrForeign = errors.New("not this root's to use")

func (b images) prove(v ledger.Volume) error {
	err := b.checkDirectory(v.Directory)
	if err == nil {
		err = proveLabel(v)
	}
	if err != nil {
		return fmt.Errorf("it is %w: %w", model.ErrMissing, err)
	}
	return nil
}

func (b images) foreign(v ledger.Volume) bool {
	return errors.Is(b.checkDirectory(v.Directory), ErrForeign)
}

// proveLabel lets a lost or damaged label pass, since the directory and the ledger then say whose the image is.
func proveLabel(v ledger.Volume) error {
	switch l, err := readLabel(v.Directory, v.Handle()); {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, ledger.ErrCorrupt):
		return nil
	case err != nil:
		return err
	case !l.describes(v):
		return fmt.Errorf("%s is %w: its label is that of another volume or claim (%s/%s), so the ledger may be an old one; if only the label is wrong, remove %s",
			imagePath(v), ErrForeign, l.ClaimNamespace, l.ClaimName, path(v, labelSuffix))
	default:
		return cmp.Or(pool.CheckRole(v, l.Role), pool.CheckRollback(v, l.Rollback))
	}
}

// WriteLabel implements pool.Backend.
func (b images) WriteLabel(_ context.Context, v, next ledger.Volume) error {
	if _, err := b.Locate(v); err != nil {
		return err
	}
	return writeLabel(next)
}

// refill allocates again the holes in a Ready volume's image. It changes no data, so the volume may be in use.
func (b images) refill(v ledger.Volume) error {
	if holesIn(v) == 0 {
		return nil
	}
	if err := b.prove(v); err != nil {
		return err
	}
	f, err := os.OpenFile(imagePath(v), os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	return allocate(f, v.SizeBytes)
}

// relabel writes a Ready volume's label again if all its image is there, and the
// label is lost, damaged or wrong in a detail. It reports whether it did.
func (b images) relabel(v ledger.Volume) (bool, error) {
	if v.Rebinding || v.GrowBytes != 0 || checkLabel(v) == nil || b.grownSize(v) != 0 {
		return false, nil
	}
	if _, err := b.Locate(v); err != nil {
		return false, nil //nolint:nilerr // Check reports a volume that is missing.
	}
	return true, writeLabel(v)
}

// grownSize returns the size that a Ready volume has grown to since an older
// ledger recorded it, or zero.
func (b images) grownSize(v ledger.Volume) int64 {
	l, err := readLabel(v.Directory, v.Handle())
	if err != nil || l.SizeBytes <= v.PromisedBytes() {
		return 0
	}
	v.SizeBytes = l.SizeBytes
	if _, err := b.Locate(v); err != nil {
		return 0
	}
	return l.SizeBytes
}

// markLost leaves a label for a volume that has no files, so that it can be deleted.
func markLost(v ledger.Volume) error {
	if exists(path(v, labelSuffix)) || exists(imagePath(v)) {
		return nil
	}
	return writeLabel(v)
}
