package backups

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/repository"
)

// dropPause spaces the tries to erase a temporary snapshot.
const dropPause = 5 * time.Second

// take makes a backup, as a job.
func (w *Worker) take(ctx context.Context, t *task, order v1alpha1.BackupOrder, r repository.Repository) (repository.Record, error) {
	record := repository.Record{ID: order.ID, Name: order.Take.Name, Namespace: order.Namespace, Policy: order.Take.Policy, Claims: slices.Clone(order.Take.Claims)}
	job := w.volumes.Jobs.Start(jobs.Spec{
		Kind: model.JobBackup, Key: order.ID, Subject: "claim " + order.Namespace + "/" + strings.Join(backup.Names(record.Claims), ", "),
		Run: func(ctx context.Context, progress jobs.Progress) error {
			progress(0, 0)
			return w.store(ctx, t, *order.Take, r, &record, progress)
		},
		Cancel: func(context.Context) error { return nil }, // What it has stored is not whole.
		End:    func(err error) error { return err },
	})
	defer context.AfterFunc(ctx, job.Stop)()
	err := job.Wait(context.WithoutCancel(ctx))
	if errors.Is(err, model.ErrCancelled) {
		err = errors.New("its job was cancelled")
	}
	return record, err
}

func (w *Worker) store(ctx context.Context, t *task, take v1alpha1.BackupTake, r repository.Repository, record *repository.Record, progress jobs.Progress) error {
	var requests []model.SnapshotRequest
	for i, c := range take.Claims {
		if v, err := w.volumes.Get(c.Volume); err != nil || v.ClaimNamespace != record.Namespace || v.IsSnapshot() {
			return fmt.Errorf("claim %q: this node has no volume %q of its namespace", c.Name, c.Volume)
		}
		request := model.SnapshotRequest{Name: fmt.Sprintf("backup-%s-%d", record.ID, i), Source: c.Volume, Pool: take.SnapshotPool, ObjectNamespace: record.Namespace, Temporary: true}
		requests = append(requests, request)
		defer w.drop(request.Name)
	}
	snapshots, err := w.capture(ctx, t, take, r, requests)
	if err != nil {
		return err
	}
	record.Time = snapshots[0].SnapshotTime.Truncate(time.Microsecond)
	for i, s := range snapshots {
		if err := w.storeClaim(ctx, r, *record, &record.Claims[i], s.Name, progress); err != nil {
			return fmt.Errorf("claim %q: %w", take.Claims[i].Name, repository.Gone(err))
		}
	}
	return r.Commit(ctx, *record)
}

// capture takes the snapshots. It waits for the repository only before that, since the volumes are held meanwhile, and no hook may run in vain.
func (w *Worker) capture(ctx context.Context, t *task, take v1alpha1.BackupTake, r repository.Repository, requests []model.SnapshotRequest) ([]model.Volume, error) {
	if !take.Exists || !take.IndexExists || take.HoldSeconds > 0 {
		if err := r.Prepare(ctx, take.Exists, take.IndexExists); err != nil {
			return nil, err
		}
	}
	stage := func(stage v1alpha1.BackupStage) { w.report(t, func(r *v1alpha1.BackupReport) { r.Stage = stage }) }
	snapshots, err := w.volumes.SnapshotTogether(ctx, requests, func(ctx context.Context) error {
		if take.HoldSeconds == 0 {
			return nil
		}
		stage(v1alpha1.BackupStageHolding)
		ctx, cancel := context.WithTimeoutCause(ctx, time.Duration(take.HoldSeconds)*time.Second, errors.New("the commands before it have not been run"))
		defer cancel()
		defer failpoint.BackupHeld.Reach()
		return w.await(ctx, func() bool { return t.order.Take.HoldSeconds == 0 })
	}, func() { stage(v1alpha1.BackupStageStoring) })
	return snapshots, explainSnapshot(err)
}

func explainSnapshot(err error) error {
	if misfit, ok := errors.AsType[*placement.Misfit](err); ok {
		if misfit.Unknown {
			return fmt.Errorf("pool %q cannot keep its snapshot; set the BackupPolicy's snapshotPool to a file or lvm Pool of the node", misfit.Pool)
		}
		return fmt.Errorf("there is no room for its snapshot: %w", err)
	}
	return err
}

func (w *Worker) storeClaim(ctx context.Context, r repository.Repository, record repository.Record, c *v1alpha1.BackupClaim, snapshot string, progress jobs.Progress) error {
	s, err := w.volumes.OpenTemporary(ctx, snapshot)
	if err != nil {
		return err
	}
	defer s.Close()
	c.SizeBytes, c.FSType, c.Encrypted, c.Unused, c.Unformatted = s.SizeBytes, s.FSType, s.Encrypted, s.Due.Permit, s.Due.Format
	if !backup.AsFiles(*c) {
		c.SectorBytes = int32(s.SectorBytes)
		return r.StoreImage(ctx, record, c, s.Device, progress)
	}
	return r.StoreFiles(ctx, record, c, func(target string) error {
		if err := s.Mount(target); err != nil {
			return err
		}
		usage, _, err := filesystem.Usage(target)
		c.UsedBytes = usage.Used
		return err
	}, progress)
}
