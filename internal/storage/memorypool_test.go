package storage_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/report"
	"berth.io/berth/internal/storage/rootdir"
	"berth.io/berth/internal/storage/volumes"
)

// memoryPool is the least that a pool can be: each volume is a file in memory, and
// its label an entry in a map. Its tests need no root, and can stop a copy halfway.
type memoryPool struct {
	ledger *ledger.Ledger
	// midway, if set, is called when half of a volume has been copied, with its source held.
	midway func(ctx context.Context, name string) error

	mu       sync.Mutex
	files    map[string]*os.File
	labels   map[string]ledger.Volume
	attached map[string]bool
}

const memoryBytes = 256 * units.Mi

func (p *memoryPool) Locate(v ledger.Volume) (string, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.files[v.Name] == nil {
		return "", model.ErrMissing
	}
	return p.files[v.Name].Name(), nil
}

func (p *memoryPool) Device(v ledger.Volume) (blockdev.Node, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.attached[v.Name] {
		return blockdev.Node{}, model.ErrDetached
	}
	return blockdev.Node{Path: p.files[v.Name].Name()}, nil
}

func (p *memoryPool) edit(change func()) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	return nil
}

func (p *memoryPool) Recover(context.Context) error {
	return p.ledger.Commit(func(state ledger.State) error {
		for name, v := range p.labels {
			if _, known := state.Volumes.Lookup(name); !known {
				v.Phase, v.Rebinding, v.Rebuilt = ledger.Ready, false, true
				state.Volumes.Put(v)
			}
		}
		return nil
	})
}

func (p *memoryPool) make(v ledger.Volume, fill func(*os.File) error) error {
	if done, _ := p.Finished(v); done {
		return nil
	}
	fd := must(unix.MemfdCreate(v.Name, unix.MFD_CLOEXEC))
	f := os.NewFile(uintptr(fd), fmt.Sprint("/proc/self/fd/", fd))
	if err := errors.Join(f.Truncate(v.SizeBytes), fill(f)); err != nil {
		return errors.Join(err, f.Close())
	}
	return p.edit(func() { p.files[v.Name], p.labels[v.Name] = f, v })
}

func (p *memoryPool) Create(_ context.Context, v ledger.Volume) error {
	return p.make(v, func(*os.File) error { return nil })
}

func (p *memoryPool) Copy(ctx context.Context, v ledger.Volume, source pool.Source) error {
	return p.make(v, func(f *os.File) error {
		_, err := source.Hold(true, func() error {
			data := must(os.ReadFile(must(p.Locate(source.Volume))))
			if source.Progress(source.SizeBytes/2, source.SizeBytes); p.midway != nil {
				if err := p.midway(ctx, v.Name); err != nil {
					return err
				}
			}
			_, err := f.WriteAt(data, 0)
			return err
		})
		return err
	})
}

func (p *memoryPool) Finished(v ledger.Volume) (bool, error) {
	_, missing := p.Locate(v)
	return missing == nil, nil
}

func (p *memoryPool) Grow(ctx context.Context, v ledger.Volume) error {
	v.SizeBytes, v.GrowBytes = v.GrowBytes, 0
	return errors.Join(os.Truncate(must(p.Locate(v)), v.SizeBytes), p.WriteLabel(ctx, v, v))
}

func (p *memoryPool) Attach(_ context.Context, v ledger.Volume) (string, func(), error) {
	return must(p.Locate(v)), func() {}, p.edit(func() { p.attached[v.Name] = true })
}

func (p *memoryPool) Detach(v ledger.Volume) error {
	return p.edit(func() { delete(p.attached, v.Name) })
}

func (p *memoryPool) Idle(_ context.Context, v ledger.Volume) error {
	if _, err := p.Device(v); err == nil {
		return model.ErrInUse
	}
	return nil
}

func (p *memoryPool) Erase(v ledger.Volume) error {
	return p.edit(func() { delete(p.files, v.Name); delete(p.labels, v.Name) })
}

func (p *memoryPool) WriteLabel(_ context.Context, _, next ledger.Volume) error {
	return p.edit(func() { p.labels[next.Name] = next })
}

func (p *memoryPool) Open(_ context.Context, v ledger.Volume, access blockdev.Access) (pool.Bytes, error) {
	return pool.Direct(os.OpenFile(must(p.Locate(v)), int(access), 0))
}

func (*memoryPool) RepairTarget(ledger.Volume) (path, prefix string)      { return "", "" }
func (*memoryPool) Run(context.Context) error                             { return nil }
func (*memoryPool) Retain(ledger.Volume) func()                           { return func() {} }
func (*memoryPool) Disown(context.Context, ledger.Volume) error           { return nil }
func (*memoryPool) Committed(_ context.Context, _, _ ledger.Volume) error { return nil }

func (p *memoryPool) Look(view *disks.View) pool.Reader {
	return memoryReader{pool.Base{View: view, Locator: p}}
}

type memoryReader struct{ pool.Base }

func (r memoryReader) Capacity(p v1alpha1.Pool) placement.Pool {
	free := memoryBytes
	for v := range r.State.Volumes.All() {
		free -= v.PromisedBytes()
	}
	return placement.Pool{Name: p.Name, Kind: placement.File, Filesystem: "memory", FilesystemBytes: 2 * memoryBytes, QuotaBytes: free, CapacityBytes: memoryBytes}
}

func (memoryReader) Place(v *ledger.Volume, _ placement.Volume) ([]model.DiskID, error) {
	v.Directory = "/memory"
	return nil, nil
}

func (r memoryReader) Grow(v ledger.Volume, d placement.Demand) (ledger.Volume, error) {
	_, err := r.FitGrowth(placement.Node{Pools: []placement.Pool{r.Capacity(*r.Pool(v.Pool))}}, v, d)
	v.GrowBytes = d.Size()
	return v, err
}

// memoryNode is a node's volumes and jobs over a memoryPool, which stands in for a file pool named p.
type memoryNode struct {
	rig
	pool *memoryPool
	jobs *jobs.Runner
}

func newMemoryNode(t *testing.T) *memoryNode {
	root, machine := rootdir.At(t.TempDir()), blockdev.Host{Sys: t.TempDir(), Dev: t.TempDir(), Proc: t.TempDir()}
	check(t, errors.Join(os.MkdirAll(root.File(""), 0o700), os.MkdirAll(filepath.Join(machine.Sys, "class/block"), 0o700)))
	host := disks.Host{Root: root, Inventory: inventory.New(inventory.Options{Sys: machine.Sys}), Guards: guards.New(machine, root.Path), Log: slog.New(slog.DiscardHandler)}
	host.Kubelet.LikelyDir = root.Path
	p := v1alpha1.Pool{Spec: v1alpha1.PoolSpec{File: &v1alpha1.FilePool{}}}
	p.Name = "p"

	n := &memoryNode{pool: &memoryPool{files: map[string]*os.File{}, labels: map[string]ledger.Volume{}, attached: map[string]bool{}}}
	stop := func() {}
	n.rig = rig{t: t, resizable: true, restart: func(loseLedger bool) {
		if stop(); loseLedger {
			check(t, ledger.Create(root.LedgerPath(), ledger.NewState()))
		}
		n.pool.ledger, n.jobs = must(ledger.Open(root.LedgerPath(), root.Mirror())), jobs.New("node")
		manager := disks.New(context.Background(), disks.Env{Host: host, Ledger: n.pool.ledger, Jobs: n.jobs}, disks.Survey{Pools: []v1alpha1.Pool{p}, Snapshot: &inventory.Snapshot{}})
		pools := pool.Set{placement.File: n.pool}
		n.volumes, n.view = volumes.New(context.Background(), manager, pools), func() *report.View { return &report.View{View: pools.Now(manager)} }
		check(t, n.pool.Recover(t.Context()))
		n.volumes.Recover(t.Context())
		stop = func() { n.jobs.Close(); manager.Close(); check(t, n.pool.ledger.Close()) }
	}}
	n.restart(true)
	t.Cleanup(func() { stop(); must(ledger.Read(root.LedgerPath())) })
	return n
}

func TestMemoryPoolKeepsTheContract(t *testing.T) {
	keepsContract(t, true, func(t *testing.T) *rig { return &newMemoryNode(t).rig })
}
