package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/guards/sweep"
	"berth.io/berth/internal/storage/health"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/rootdir"
)

// Repair rebuilds a root's lost or corrupt ledger from its mirror and from the
// volumes' labels, and returns what it did, also when it fails. A file that it
// replaces is kept under another name, and one of a newer berth stops it. The
// Pools are put in force only if the root has lost its own. It fails with
// durable.ErrLocked while an Engine has the root.
func Repair(ctx context.Context, config Config, pools []v1alpha1.Pool) (repairs []model.Repair, err error) {
	if config, err = config.withDefaults(); err != nil {
		return nil, err
	}
	before, repairs, err := clearWay(ctx, config, pools)
	if err != nil {
		return repairs, err
	}
	held, _ := config.host().Guards.List() // Check reports a failure.
	e, err := Open(ctx, config)
	if err != nil {
		return repairs, err
	}
	now, _ := e.Disks.Guards.List()
	repairs = slices.Concat(repairs, e.repairs, sweep.Repairs(held, now), e.Volumes.RepairFilesystems(ctx))
	return append(repairs, recovered(before, e.ledger.State())...), e.Close()
}

// clearWay leaves a root that Open accepts, and returns its ledger's state, or nil if it has none.
func clearWay(ctx context.Context, config Config, pools []v1alpha1.Pool) (before *ledger.State, repairs []model.Repair, err error) {
	lock, err := rootdir.At(config.Root).Lock()
	if err != nil {
		return nil, nil, err
	}
	defer lock.Close()
	// What is about to be set aside may be all that says where a copy came from.
	root, err := rootdir.Identify(config.Root, file.FormerPath)
	if err == nil && root.Stale > 0 {
		err = root.Save()
	}
	if err != nil {
		return nil, nil, fmt.Errorf("nothing was changed: %w", err)
	}
	state, ledgerErr := ledger.Read(root.LedgerPath())
	if ledgerErr == nil {
		before = &state
	}
	_, mirrorErr := DefaultMirror(config.Root).Load(ctx)
	_, poolsErr := pool.Load(root)
	files := []struct {
		subject, path string
		err           error
	}{
		{"mirror", string(root.Mirror()), mirrorErr}, {"pools", root.PoolsPath(), poolsErr}, {"ledger", root.LedgerPath(), ledgerErr},
	}
	// A file that cannot be read, or is a newer berth's, may be perfectly sound.
	for _, f := range files {
		if f.err != nil && !errors.Is(f.err, fs.ErrNotExist) && !errors.Is(f.err, ledger.ErrCorrupt) {
			return nil, nil, fmt.Errorf("nothing was changed: %w", f.err)
		}
	}
	for _, f := range files {
		if errors.Is(f.err, ledger.ErrCorrupt) {
			kept, err := rootdir.SetAside(f.path)
			if err != nil {
				return nil, repairs, err
			}
			repairs = append(repairs, model.Repair{Subject: f.subject, Done: "it was corrupt, and is kept as " + kept})
		}
	}
	// Before the ledger is rebuilt, since only they say which disks may hold data.
	if _, err := os.Stat(root.PoolsPath()); errors.Is(err, fs.ErrNotExist) && len(pools) > 0 {
		if pools, err = pool.Merge(ledger.State{}, nil, pools); err == nil {
			err = pool.Save(root, pools)
		}
		if err != nil {
			return nil, repairs, err
		}
		repairs = append(repairs, model.Repair{Subject: "pools", Done: "put the stored Pools in force again"})
	}
	return before, repairs, nil
}

// recovered describes what a ledger has gained. Before is nil if there was none.
func recovered(before *ledger.State, after ledger.State) (repairs []model.Repair) {
	if before == nil {
		before, repairs = &ledger.State{}, []model.Repair{{Subject: "ledger", Done: "rebuilt"}}
	}
	for _, v := range after.SortedVolumes() {
		if _, known := before.Volumes.Lookup(v.Name); !known {
			done := fmt.Sprintf("found again in pool %q", v.Pool)
			if v.ClaimName != "" {
				done += fmt.Sprintf(", for %s/%s", v.ClaimNamespace, v.ClaimName)
			}
			repairs = append(repairs, model.Repair{Subject: "volume " + v.Name, Done: done})
		}
	}
	for _, d := range after.SortedDisks() {
		switch was, known := before.Disks[d.ID]; {
		case known && was.Owner == d.Owner && was.SetAside == d.SetAside:
		case d.SetAside != "":
			repairs = append(repairs, model.Repair{Subject: "disk " + string(d.ID), Done: "set aside, untouched: " + d.SetAside})
		default:
			repairs = append(repairs, model.Repair{Subject: "disk " + string(d.ID), Done: "kept for " + d.Owner.String()})
		}
	}
	return repairs
}

// RemoveGuards is for a node whose pods have been stopped, and keep their disks.
// It removes nothing while one of them still runs.
func RemoveGuards(root, kubeletDir string) error {
	config, err := Config{Root: root, KubeletDir: kubeletDir}.withDefaults()
	if err != nil {
		return err
	}
	host := config.host()
	held, err := host.Guards.List()
	if err != nil || len(held) == 0 || len(host.Kubelet.Running()) > 0 {
		return err
	}
	for _, g := range held {
		err = errors.Join(err, host.Guards.RemoveOne(g))
	}
	return err
}

// stateFile is a file under the root that an Engine can write again from what it knows.
type stateFile struct {
	subject, path string
	// read fails with ledger.ErrCorrupt if the file is damaged.
	read func() error
	// write needs the configuring lock. It is called for as long as the file is missing, so it reports no failure.
	write func(*Engine)
}

type stateFileList []stateFile

func stateFiles(host disks.Host) stateFileList {
	root := host.Root
	return stateFileList{
		{"root", root.IdentityPath(), func() error { _, err := root.Load(); return err }, func(*Engine) { _ = root.Settled().Save() }},
		{"pools", root.PoolsPath(), func() error { _, err := pool.Load(root); return err }, func(e *Engine) {
			if len(e.Pools()) > 0 {
				_ = pool.Save(root, e.Pools())
			}
		}},
		{"directories", file.DirectoriesPath(root), func() error { return file.CheckDirectories(root) }, func(e *Engine) {
			e.file.Directories.Release(e.Pools(), e.ledger.State())
		}},
		{"new disks", host.ReadingsPath(), func() error { _, err := host.LoadReadings(); return err }, func(e *Engine) { e.Disks.SaveReadings() }},
		{"drains", host.ClosedPath(), func() error { _, err := host.LoadClosed(); return err }, func(e *Engine) { e.Disks.SaveClosed() }},
		{"failing disks", health.Path(root), func() error { _, err := health.Load(root); return err }, func(e *Engine) { e.monitor.Save() }},
	}
}

func (files stateFileList) check() (found model.Findings) {
	for _, f := range files {
		if err := f.read(); errors.Is(err, ledger.ErrCorrupt) {
			found.Add(f.subject, fmt.Errorf("%w; a running node, its next start or berth check --repair replaces it", err))
		}
	}
	return found
}

// setAsideCorrupt moves the corrupt state files out of the way. The Pools stay
// while there is no ledger, since only they then say which disks may hold data.
func (e *Engine) setAsideCorrupt(host disks.Host) error {
	for _, f := range stateFiles(host) {
		damage := f.read()
		if !errors.Is(damage, ledger.ErrCorrupt) {
			continue
		}
		if _, err := os.Stat(host.Root.LedgerPath()); err != nil && f.path == host.Root.PoolsPath() {
			return fmt.Errorf("%w; berth check --repair sets it aside", damage)
		}
		if kept, err := rootdir.SetAside(f.path); err != nil {
			host.Log.Error("cannot set a corrupt file aside", "damage", damage, "error", err)
		} else {
			e.repaired(f.subject, "it was corrupt, and is kept as "+kept)
		}
	}
	return nil
}
