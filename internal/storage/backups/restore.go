package backups

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/repository"
	"berth.io/berth/internal/storage/volumes"
)

// Create is volumes.Manager's, and also makes a volume whose source is a backup. That waits for its order.
func (w *Worker) Create(ctx context.Context, demand placement.Demand) (model.Volume, error) {
	source, isBackup := backup.ParseSource(demand.Source)
	if !isBackup {
		return w.volumes.Create(ctx, demand)
	}
	return w.volumes.Populate(ctx, demand, func(ctx context.Context, blank volumes.Blank, progress jobs.Progress) (ledger.Due, error) {
		due, err := w.restore(ctx, source, blank, progress)
		if err != nil && strings.Contains(err.Error(), repository.FilesPath+"/") && strings.Contains(err.Error(), unix.ENOSPC.Error()) {
			err = fmt.Errorf("its files do not fit, so it needs a larger claim: %w", err)
		}
		if err != nil && ctx.Err() == nil {
			err = fmt.Errorf("restore backup %s: %w", source.ID, err)
		}
		return due, err
	})
}

func (w *Worker) restore(ctx context.Context, source backup.Source, blank volumes.Blank, progress jobs.Progress) (due ledger.Due, _ error) {
	v := blank.Volume
	var order v1alpha1.BackupOrder
	if err := w.await(ctx, func() bool {
		for _, t := range w.tasks {
			if t.order.Restore == v.Name && t.order.Namespace == v.ClaimNamespace {
				order = t.order
			}
		}
		return order.ID != ""
	}); err != nil {
		return due, err
	}
	r, err := w.open(ctx, order)
	if err != nil {
		return due, err
	}
	progress(0, 0)
	c, err := claimOf(ctx, r, order, source)
	if err != nil {
		return due, err
	}
	if _, err := (placement.Demand{Bytes: v.SizeBytes, FSType: v.FSType, Encrypted: v.Encrypted}).From(backup.OriginOf(source, c)); err != nil {
		return due, err
	}
	defer failpoint.RestoreWritten.Reach()
	if backup.AsFiles(c) {
		return ledger.Due{Permit: c.Unused}, blank.WriteFiles(ctx, func(mount func(string) error) error { return restoreFiles(ctx, r, c, mount, progress) })
	}
	return ledger.Due{Format: c.Unformatted, Permit: c.Unused, Identity: true, Fill: true},
		blank.WriteImage(ctx, c.SizeBytes, func(to io.Writer) error { return r.Dump(ctx, c.Snapshot, "", to) }, progress)
}

func claimOf(ctx context.Context, r repository.Repository, order v1alpha1.BackupOrder, source backup.Source) (none v1alpha1.BackupClaim, _ error) {
	if order.Claim != nil {
		return *order.Claim, nil
	}
	record, err := r.Find(ctx, source.ID)
	if i := slices.IndexFunc(record.Claims, func(c v1alpha1.BackupClaim) bool { return c.Name == source.Claim }); i >= 0 && err == nil {
		return record.Claims[i], nil
	}
	return none, cmp.Or(err, fmt.Errorf("it has no claim %q", source.Claim))
}

func restoreFiles(ctx context.Context, r repository.Repository, c v1alpha1.BackupClaim, mount func(string) error, progress jobs.Progress) error {
	// It is open from the start, since syncfs reports only the failures since then.
	var root *os.File
	defer func() { _ = root.Close() }() // It is closed already, unless restic has failed.
	return r.RestoreFiles(ctx, c, func(target string) (err error) {
		_ = root.Close() // restic may be run again.
		if err := mount(target); err != nil {
			return err
		}
		root, err = os.Open(target)
		return err
	}, func(target string) error {
		return errors.Join(os.NewSyscallError("syncfs", unix.Syncfs(int(root.Fd()))), root.Close(), unix.Unmount(target, 0))
	}, progress)
}
