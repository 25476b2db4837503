package storage

import (
	"context"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/pool/lvm"
	"berth.io/berth/internal/storage/pool/whole"
)

// backends has one of each kind of pool.
type backends struct {
	whole whole.Backend
	lvm   lvm.Backend
	file  file.Owned
}

func newBackends(life context.Context, config Config, disks whole.Backend, state func() ledger.State, reports *lvm.Reports) backends {
	return backends{disks, lvm.Backend{
		Life: life, Host: config.Inventory.Host(), Reports: reports, NoDriver: config.NoDeviceMapper, State: state, Find: disks.Find,
		Failing: func(id model.DiskID) bool { d, _ := disks.Snapshot().Find(id); return d.Failing != "" },
	}, file.Owned{CheckDirectory: func(directory string) error { return config.checkDirectory(directory, state().Volumes) }}}
}

func (b backends) of(v ledger.Volume) pool.Backend {
	switch v.Kind {
	case placement.Whole:
		return b.whole
	case placement.LVM:
		return b.lvm
	}
	return b.file
}

func (v *View) backends(ctx context.Context) backends {
	return newBackends(ctx, v.config, v.whole(), func() ledger.State { return v.state }, v.reports)
}

// backend is for the calls that only look.
func (v *View) backend(record ledger.Volume) pool.Backend {
	return v.backends(context.Background()).of(record)
}
