package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	mathrand "math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/transfer"
	"berth.io/berth/internal/storage/volumes"
)

const pageBytes = 4 * units.Ki

// rig is two nodes' engines in one process, which talk over loopback as agents do.
type rig struct {
	dir      string
	from, to *storage.Engine
	server   transfer.Server
	volumes  []*volume
	wishes   []volumes.Protection
}

// volume is a mounted file volume that one file fills to four fifths.
type volume struct {
	mount, image, standby string
	size, dataBytes       int64
	data                  *os.File
	random                *mathrand.Rand
}

func newRig(ctx context.Context, dir string) (_ *rig, err error) {
	r := &rig{dir: dir, server: transfer.Server{Log: slog.Default()}}
	for name, engine := range map[string]**storage.Engine{"from": &r.from, "to": &r.to} {
		if *engine, err = storage.Open(ctx, storage.Config{Root: filepath.Join(dir, name), Log: slog.Default()}); err != nil {
			return nil, err
		}
		pool := v1alpha1.Pool{Spec: v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: filepath.Join(dir, name+"-pool")}}}
		pool.Name = "p"
		if err := (*engine).SetPools(ctx, []v1alpha1.Pool{pool}); err != nil {
			return nil, err
		}
	}
	return r, nil
}

func (r *rig) close() (err error) {
	for i, v := range r.volumes {
		r.server.Close(r.wishes[i].ID)
		err = errors.Join(err, v.data.Close(), filesystem.Unmount(v.mount))
	}
	return errors.Join(err, r.from.Close(), r.to.Close())
}

// add makes a volume, fills it, and gives it a standby that is refreshed only on request.
func (r *rig) add(ctx context.Context, size int64) error {
	name := fmt.Sprint("v", len(r.volumes))
	v := &volume{
		mount: filepath.Join(r.dir, name), image: filepath.Join(r.dir, "from-pool", name+".img"), standby: filepath.Join(r.dir, "to-pool", name+".img"),
		size: size, dataBytes: size / 5 * 4 / units.Mi * units.Mi, random: mathrand.New(mathrand.NewPCG(1, 2)),
	}
	if _, err := r.from.Volumes.Create(ctx, placement.Demand{Name: name, Pool: "p", Bytes: size, FSType: placement.Ext4}); err != nil {
		return err
	}
	locked, err := r.from.Volumes.Lock(ctx, name)
	if err != nil {
		return err
	}
	err = locked.Stage(ctx, volumes.Staging{Path: v.mount})
	if locked.Unlock(); err != nil {
		return err
	}
	wish, err := r.connect(ctx, name, size)
	r.volumes, r.wishes = append(r.volumes, v), append(r.wishes, wish)
	return errors.Join(err, v.fill(), r.from.Volumes.Standbys.Protect(ctx, r.wishes))
}

func (r *rig) connect(ctx context.Context, name string, size int64) (volumes.Protection, error) {
	wish := volumes.Protection{ID: model.TransferID("standby", name), Volume: name, Set: name}
	target, err1 := r.to.Volumes.Standbys.Keep(ctx, model.StandbyDemand(wish.ID, v1alpha1.TransferTarget{Volume: name, SourceBytes: size, Pool: "p", FSType: placement.Ext4}), "p", time.Hour)
	near, err2 := transfer.NewKey()
	far, err3 := transfer.NewKey()
	if err := errors.Join(err1, err2, err3); err != nil {
		return wish, err
	}
	address, err := r.server.Open(ctx, "127.0.0.1:0", wish.ID, transfer.Inlet{Own: far, Peer: near.Public, Target: target})
	wish.Target = transfer.NewClient(wish.ID, address, near, far.Public)
	return wish, err
}

func (r *rig) refresh(ctx context.Context, i int) error {
	return r.from.Volumes.Standbys.Refresh(ctx, r.wishes[i].Set, false)
}

func (r *rig) status(i int) volumes.SourceStatus { return r.from.Volumes.Standbys.Sources()[i] }

func (v *volume) fill() (err error) {
	if v.data, err = os.Create(filepath.Join(v.mount, "data")); err != nil {
		return err
	}
	piece := make([]byte, units.Mi)
	_, _ = rand.Read(piece) // It never fails.
	for at := int64(0); at < v.dataBytes && err == nil; at += units.Mi {
		_, err = v.data.Write(piece)
	}
	return errors.Join(err, v.data.Sync())
}

// scatter overwrites that many pages all over the file, each in a chunk of its own, and returns the MiB of those chunks. The filesystem's own changes are not counted.
func (v *volume) scatter(writes int) (mebibytes float64, _ error) {
	chunk, page := copier.ChunkBytes(v.size), make([]byte, pageBytes)
	for _, i := range v.random.Perm(int(v.dataBytes / chunk / 2))[:writes] {
		_, _ = rand.Read(page) // It never fails.
		if _, err := v.data.WriteAt(page, int64(i)*2*chunk); err != nil {
			return 0, err
		}
	}
	return float64(int64(writes)*chunk) / float64(units.Mi), v.data.Sync()
}

// compare fails unless the standby has the volume's bytes, but for the first MiB, whose superblock each thaw changes.
func (v *volume) compare() error {
	var files [2]*os.File
	var pieces [2][]byte
	for i, path := range []string{v.image, v.standby} {
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		files[i], pieces[i] = f, make([]byte, units.Mi)
	}
	for at := units.Mi; at < v.size; at += units.Mi {
		for i, f := range files {
			if _, err := f.ReadAt(pieces[i], at); err != nil {
				return err
			}
		}
		if !bytes.Equal(pieces[0], pieces[1]) {
			return fmt.Errorf("%s differs from its volume after byte %d", v.standby, at)
		}
	}
	return nil
}
