package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// Repair rebuilds a root's lost or corrupt ledger from its mirror and from the
// volumes' labels, and returns what it did, also when it fails. A file that it
// replaces is kept under another name, and one of a newer berth stops it. The
// Pools are put in force only if the root has lost its own. It fails with
// durable.ErrLocked while a Core has the root.
func Repair(ctx context.Context, config Config, pools []v1alpha1.Pool) (repairs []model.Repair, err error) {
	if config, err = config.withDefaults(); err != nil {
		return nil, err
	}
	before, repairs, err := clearWay(ctx, config, pools)
	if err != nil {
		return repairs, err
	}
	guards, _ := config.guards() // Check reports a failure.
	core, err := Open(ctx, config)
	if err != nil {
		return repairs, err
	}
	repairs = slices.Concat(repairs, core.repairs, config.guardRepairs(guards), core.repairFilesystems(ctx))
	return append(repairs, recovered(before, core.ledger.State())...), core.Close()
}

// clearWay leaves a root that Open accepts, and returns its ledger's state, or nil if it has none.
func clearWay(ctx context.Context, config Config, pools []v1alpha1.Pool) (before *ledger.State, repairs []model.Repair, err error) {
	lock, err := lockRoot(config)
	if err != nil {
		return nil, nil, err
	}
	defer lock.Close()
	// What is about to be set aside may be all that says where a copy came from.
	if config.root, err = identify(config); err == nil && config.root.Stale > 0 {
		err = saveRoot(config, config.root)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("nothing was changed: %w", err)
	}
	state, ledgerErr := ledger.Read(config.ledgerPath())
	if ledgerErr == nil {
		before = &state
	}
	_, mirrorErr := DefaultMirror(config.Root).Load(ctx)
	_, poolsErr := loadPools(config)
	files := []struct {
		subject, path string
		err           error
	}{
		{"mirror", config.mirrorPath(), mirrorErr}, {"pools", config.poolsPath(), poolsErr}, {"ledger", config.ledgerPath(), ledgerErr},
	}
	// A file that cannot be read, or is a newer berth's, may be perfectly sound.
	for _, f := range files {
		if f.err != nil && !errors.Is(f.err, fs.ErrNotExist) && !errors.Is(f.err, ledger.ErrCorrupt) {
			return nil, nil, fmt.Errorf("nothing was changed: %w", f.err)
		}
	}
	for _, f := range files {
		if errors.Is(f.err, ledger.ErrCorrupt) {
			kept, err := setAside(f.path)
			if err != nil {
				return nil, repairs, err
			}
			repairs = append(repairs, model.Repair{f.subject, "it was corrupt, and is kept as " + kept})
		}
	}
	// Before the ledger is rebuilt, since only they say which disks may hold data.
	if _, err := os.Stat(config.poolsPath()); errors.Is(err, fs.ErrNotExist) && len(pools) > 0 {
		if pools, err = mergePools(ledger.State{}, nil, pools); err == nil {
			err = savePools(config, pools)
		}
		if err != nil {
			return nil, repairs, err
		}
		repairs = append(repairs, model.Repair{"pools", "put the stored Pools in force again"})
	}
	return before, repairs, nil
}

func setAside(path string) (kept string, _ error) {
	kept = path + ".corrupt-" + time.Now().UTC().Format("20060102T150405.000000000Z")
	if err := os.Rename(path, kept); err != nil {
		return "", err
	}
	return kept, durable.SyncDir(filepath.Dir(path))
}

// recovered describes what a ledger has gained. Before is nil if there was none.
func recovered(before *ledger.State, after ledger.State) (repairs []model.Repair) {
	if before == nil {
		before, repairs = &ledger.State{}, []model.Repair{{"ledger", "rebuilt"}}
	}
	for _, v := range after.SortedVolumes() {
		if _, known := before.Volumes[v.Name]; !known {
			done := fmt.Sprintf("found again in pool %q", v.Pool)
			if v.ClaimName != "" {
				done += fmt.Sprintf(", for %s/%s", v.ClaimNamespace, v.ClaimName)
			}
			repairs = append(repairs, model.Repair{"volume " + v.Name, done})
		}
	}
	for _, d := range after.SortedDisks() {
		switch was, known := before.Disks[d.ID]; {
		case known && was.Owner == d.Owner && was.SetAside == d.SetAside:
		case d.SetAside != "":
			repairs = append(repairs, model.Repair{"disk " + string(d.ID), "set aside, untouched: " + d.SetAside})
		default:
			repairs = append(repairs, model.Repair{"disk " + string(d.ID), "kept for " + d.Owner.String()})
		}
	}
	return repairs
}
