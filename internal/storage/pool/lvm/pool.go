package lvm

import (
	"context"
	"os"
	"time"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Pool implements pool.ResizableBackend.
type Pool struct {
	Backend
	Groups *Groups
	Drains *Drains
}

// keeper is what Groups and Drains both work with.
type keeper struct {
	disks.Env
	// Volumes is set once, before Run.
	Volumes pool.Volumes
	backend Backend
}

func (k *keeper) look() reader { return k.backend.at(k.Disks.View()) }

// New returns the lvm pools of a node, and has them answer for their disks. Life bounds the calls that have no context.
func New(life context.Context, manager *disks.Manager, noDriver bool) *Pool {
	backend := Backend{Client{
		Life: life, Host: manager.Inventory.Host(), Reports: new(Reports), NoDriver: noDriver,
		State: manager.Ledger.State, Find: manager.Finder.Find, Changed: manager.Ledger.Announce,
		Failing: func(id model.DiskID) bool { return manager.Survey().Failing(id) != "" },
	}}
	manager.Groups = members{backend, manager.Env}
	k := &keeper{Env: manager.Env, backend: backend}
	return &Pool{backend, &Groups{keeper: k}, &Drains{k}}
}

// Recover implements pool.Backend. It reads the groups that the ledger names.
func (p *Pool) Recover(ctx context.Context) error {
	g := p.Groups
	g.situation = g.look().situation()
	g.repairGroups(ctx, g.Ledger.State().Groups())
	g.findGroups(ctx)
	return ctx.Err() // A group that was not read would seem to lack its volumes.
}

// Run implements pool.Backend. It follows volume groups and their disks.
func (p *Pool) Run(ctx context.Context) error {
	ticker := time.NewTicker(pool.TendPeriod)
	defer ticker.Stop()
	for last := time.Now(); ; {
		changed := p.Groups.Ledger.Changed()
		if due := time.Since(last) > syncPeriod; p.Groups.Sync(ctx, due) {
			last = time.Now()
		}
		for _, name := range p.State().Groups() {
			p.Groups.startZeroing(name)
			p.Drains.resume(name)
		}
		select {
		case <-changed:
		case <-ticker.C:
			p.Groups.watchFill()
		case <-ctx.Done():
			return nil
		}
	}
}

// Attach implements pool.Backend.
func (p *Pool) Attach(_ context.Context, v ledger.Volume) (string, func(), error) {
	return pool.Attached(p.open(v))
}

// Open implements pool.Backend.
func (p *Pool) Open(_ context.Context, v ledger.Volume, access blockdev.Access) (pool.Bytes, error) {
	device, err := p.open(v)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	bytes, err := pool.Direct(os.OpenFile(device.Name(), int(access), 0))
	if err != nil || !v.LVM.Thin {
		return bytes, err
	}
	number, _ := blockdev.NumberAt(device.Name())
	return thinBytes{bytes, p.Client, p.Groups.Log, v, number}, nil
}

// Retain implements pool.Backend. A logical volume stays active until it is erased.
func (*Pool) Retain(ledger.Volume) func() { return func() {} }

// Finished implements pool.Backend.
func (p *Pool) Finished(v ledger.Volume) (bool, error) {
	return p.finished(v), p.Group(v.LVM.Group).Err
}

// Disown implements pool.Backend. The volume stays until it is deleted, or its missing disk is drained.
func (p *Pool) Disown(_ context.Context, v ledger.Volume) error {
	return p.Groups.Ledger.EditVolume(v.Name, func(v *ledger.Volume) { v.LVM.Forgotten = true })
}

// Committed implements pool.Backend.
func (p *Pool) Committed(_ context.Context, before, after ledger.Volume) error {
	if after.Name == "" {
		p.Groups.startZeroing(before.LVM.Group)
	}
	return nil
}
