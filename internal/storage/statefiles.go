package storage

import (
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/health"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/rootdir"
)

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
