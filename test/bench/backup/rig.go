package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/restic"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/backups"
	"berth.io/berth/internal/storage/repository"
	"berth.io/berth/internal/storage/volumes"
)

// rig is one node, with a volume called data.
type rig struct {
	*storage.Engine
	dir    string
	bytes  int64
	worker *backups.Worker
	news   chan struct{}
	orders int
	access backup.Access
	// last is berth's last backup.
	last v1alpha1.BackupReport
}

func (r *rig) notify() { async.Wake(r.news) }

func (r *rig) demand(name string) placement.Demand {
	return placement.Demand{Name: name, ClaimNamespace: "bench", ClaimName: name, Pool: "files", FSType: placement.Ext4, Bytes: r.bytes * 5 / 4}
}

// with makes a volume, and has it mounted while use runs.
func (r *rig) with(ctx context.Context, name string, use func(dir string) error) error {
	if _, err := r.Volumes.Create(ctx, r.demand(name)); err != nil {
		return err
	}
	l, err := r.Volumes.Lock(ctx, name)
	if err != nil {
		return err
	}
	dir := filepath.Join(r.dir, name)
	err = l.Stage(ctx, volumes.Staging{Path: dir})
	if l.Unlock(); err != nil {
		return err
	}
	return errors.Join(use(dir), filesystem.Unmount(dir))
}

func (r *rig) newRepository(ctx context.Context, round int) error {
	address := filepath.Join(r.dir, "repository"+strconv.Itoa(round))
	vault, err := backup.Open(address, map[string][]byte{backup.PasswordKey: []byte("password")})
	program, _, missing := restic.Find(ctx)
	if err := errors.Join(err, missing, os.Mkdir(address, 0o700)); err != nil {
		return err
	}
	r.access = vault.For("bench")
	return repository.New(restic.Program{Path: program}, r.access).Prepare(ctx, false, false)
}

func (r *rig) order(order v1alpha1.BackupOrder) (err error) {
	r.orders++
	order.ID, order.Namespace, order.AgentKey = backup.ID(strconv.Itoa(r.orders)), "bench", r.worker.Key()
	order.Access, err = r.access.Seal(order.AgentKey, order.ID)
	r.worker.Steer([]v1alpha1.BackupOrder{order})
	return err
}

func (r *rig) backUp(context.Context) error {
	err := r.order(v1alpha1.BackupOrder{Take: &v1alpha1.BackupTake{Name: "b", Policy: "p", Exists: true, IndexExists: true, Claims: []v1alpha1.BackupClaim{{Name: "data", Volume: "data"}}}})
	for ; err == nil; <-r.news {
		if r.last = r.worker.Reports()[0]; r.last.Stage == v1alpha1.BackupStageFailed {
			return errors.New(r.last.Reason)
		} else if r.last.Stage == v1alpha1.BackupStageDone {
			break
		}
	}
	return err
}

func (r *rig) restore(ctx context.Context) error {
	demand, err := r.demand("restored").From(backup.OriginOf(backup.Source{Policy: "p", ID: r.last.ID, Claim: "data"}, r.last.Claims[0]))
	if err = cmp.Or(err, r.order(v1alpha1.BackupOrder{Restore: "restored", Claim: &r.last.Claims[0]})); err == nil {
		_, err = r.worker.Create(ctx, demand)
	}
	return err
}

func (r *rig) restic(ctx context.Context, args ...string) error {
	env := []string{"RESTIC_REPOSITORY=" + r.access.Location(), "RESTIC_PASSWORD=" + r.access.Password, "RESTIC_CACHE_DIR=" + filepath.Join(r.dir, "cache")}
	// As under berth, it gets no other variable. GOGC alone changes its speed.
	_, err := command.Call{Env: env, OnlyEnv: true}.Run(ctx, "restic", args...)
	return err
}

func (r *rig) backUpByHand(ctx context.Context) error {
	if _, err := r.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "snapshot", Source: "data", Temporary: true}); err != nil {
		return err
	}
	snapshot, err := r.Volumes.OpenTemporary(ctx, "snapshot")
	if err != nil {
		return err
	}
	dir := filepath.Join(r.dir, "snapshot")
	if err = cmp.Or(os.MkdirAll(dir, 0o700), snapshot.Mount(dir)); err == nil {
		err = errors.Join(r.restic(ctx, "backup", dir), filesystem.Unmount(dir))
	}
	snapshot.Close()
	return errors.Join(err, r.Volumes.DropTemporary(ctx, "snapshot"))
}

func (r *rig) restoreByHand(ctx context.Context) error {
	return r.with(ctx, "restored", func(dir string) error {
		return r.restic(ctx, "restore", "--sparse", "--verify", "--target="+dir, "latest:"+filepath.Join(r.dir, "snapshot"))
	})
}
