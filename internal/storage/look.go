package storage

import (
	"context"
	"errors"
	"io/fs"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/health"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/pool/lvm"
	"berth.io/berth/internal/storage/pool/whole"
	"berth.io/berth/internal/storage/report"
)

// lookers returns pools that can only Look.
func lookers(config Config, directories *file.Directories) pool.Set {
	return pool.Set{
		placement.File:  &file.Pool{Directories: directories},
		placement.LVM:   &lvm.Pool{Backend: lvm.Backend{Client: lvm.Client{Host: config.Inventory.Host(), Reports: new(lvm.Reports), NoDriver: config.NoDeviceMapper}}},
		placement.Whole: &whole.Pool{},
	}
}

// Look returns the View that Open would start from, and changes nothing. It
// needs no daemon, works beside one, and takes a missing root for an empty one.
// It probes no disk, so Capacity and Offers need a Preview.
func Look(ctx context.Context, config Config) (*report.View, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	view := &disks.View{}
	if view.Host, err = config.identify(); err != nil {
		return nil, err
	}
	v, err := newView(config, view)
	if err != nil {
		return nil, err
	}
	health.Recall(view.Host)
	view.RecallReadings()
	view.Closed, _ = view.LoadClosed() // Check reports a file that is damaged.
	if view.Survey, err = firstSurvey(view.Host); err != nil {
		return nil, err
	}
	// A running agent may write the mirror between the two reads of recall.
	for range 2 {
		if view.State, v.Rebuilt, err = recall(ctx, view.Host, config.Mirror, view.Survey); err != nil {
			return nil, err
		} else if !v.Rebuilt {
			break
		}
	}
	view.ExamineRecorded(ctx)
	for _, reader := range v.All() {
		reader.Discover(ctx)
	}
	return v, nil
}

// newView returns a View that is usable even with an error, which is that of reading the root's directories.
func newView(config Config, view *disks.View) (*report.View, error) {
	directories, err := file.RecallDirectories(view.Host, file.Options{Eviction: config.Eviction, HostRoot: config.HostRoot})
	return &report.View{View: lookers(config, directories).Look(view), LoadMirror: config.Mirror.Load, CheckFiles: stateFiles(view.Host).check}, err
}

// LookOrEmpty is Look, but takes a root that the caller may not read for an empty one.
func LookOrEmpty(ctx context.Context, config Config) (*report.View, error) {
	v, err := Look(ctx, config)
	if !errors.Is(err, fs.ErrPermission) {
		return v, err
	}
	if config, err = config.withDefaults(); err != nil {
		return nil, err
	}
	view := &disks.View{Host: config.host(), State: ledger.NewState()}
	v, _ = newView(config, view)
	view.Survey, err = disks.TakeSurvey(config.Inventory, nil)
	return v, err
}
