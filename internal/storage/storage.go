// Package storage opens one node's ledger, disks, pools, volumes and jobs, and wires them together.
// Every driver reaches a disk or a volume through its Engine. It knows no API server, and erases
// data only for a deletion, a move, a drain, a wipe and a Pool's afterUse.
//
// Every change is recorded before it is carried out, and is finished or undone after a crash.
//
// Each lock belongs to one type. They are taken in this order. A job waits for its turn with no lock, and holds one
// of the first four only to commit its result, but that a transfer holds its turn for its first pass, and a copy
// the capture of its live source while it reads that:
//
//  1. Engine.configuring, lvm.Groups.mu, or a turn at a first pass, in volumes.Transfers
//  2. a volume's capture, in volumes.Manager, volumes.Receiver.mu, or a standby's mu
//  3. a volume's lock, in volumes.Manager, or a claim's, in grants.Claims
//  4. a disk's lock, in disks.Manager, or volumes.Transfers.noting; before those, a trail's mu, in volumes
//  5. a volume group's turn, in lvm.Reports; file.Directories.marking; health.Monitor.diagnosing
//  6. disks.Links.mu, and then guards.Keeper.mu
//  7. a disk's examination, the survey, or the saving of readings or drains, in disks.Manager
//  8. the ledger's commit, or its mirror
//  9. the mutexes that only guard fields, under which nothing else is taken, but others of them under volumes.Transfers.mu
package storage

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/grants"
	"berth.io/berth/internal/storage/guards/sweep"
	"berth.io/berth/internal/storage/health"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/pool/lvm"
	"berth.io/berth/internal/storage/pool/whole"
	"berth.io/berth/internal/storage/report"
	"berth.io/berth/internal/storage/rootdir"
	"berth.io/berth/internal/storage/volumes"
)

// undoPatience is how long Close lets an interrupted job finish a program, which a hung disk may keep for ever.
const undoPatience = 10 * time.Second

// Engine owns a node's storage. It is safe for concurrent use.
type Engine struct {
	Volumes *volumes.Manager
	Disks   *disks.Manager
	// Pods and Claims give whole disks to pods and to ResourceClaims, and Paths guards devices that are given by path.
	Pods   *grants.Pods
	Claims *grants.Claims
	Paths  *grants.Paths
	Drains Drains
	Jobs   *jobs.Runner

	config  Config
	lock    *os.File
	ledger  *ledger.Ledger
	pools   pool.Set
	file    *file.Pool
	lvm     *lvm.Pool
	whole   *whole.Pool
	sweeper *sweep.Sweeper
	monitor *health.Monitor
	// stop ends the life of the programs that no caller's context bounds.
	stop context.CancelFunc
	// configuring is held while the Pools in force change, or are stored.
	configuring sync.Mutex
	// repairs is what was put right before Open set started.
	repairs []model.Repair
	started bool
}

// Open takes charge of the storage under a root, with the Pools that were last
// in force. It rebuilds a missing ledger, and finishes what a crash interrupted.
// A corrupt or newer ledger is an error, and then nothing is written. It fails
// with durable.ErrLocked if another Engine has the root.
func Open(ctx context.Context, config Config) (*Engine, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	e := &Engine{config: config}
	if e.lock, err = rootdir.At(config.Root).Lock(); err != nil {
		return nil, err
	}
	thaw(config)
	if err := e.open(ctx); err != nil {
		return nil, errors.Join(err, e.lock.Close())
	}
	if err := e.recover(ctx); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	e.started = true
	return e, nil
}

// wire makes the parts over an open ledger.
func (e *Engine) wire(host disks.Host, survey disks.Survey, directories *file.Directories, failing health.Diagnoses) {
	life, stop := context.WithCancel(context.Background())
	e.stop, e.Jobs = stop, jobs.New(host.NodeID)
	e.Disks = disks.New(life, disks.Env{Host: host, Ledger: e.ledger, Jobs: e.Jobs}, survey)
	e.file, e.lvm, e.whole = file.New(e.Disks, directories), lvm.New(life, e.Disks, e.config.NoDeviceMapper), whole.New(e.Disks)
	e.pools = pool.Set{placement.File: e.file, placement.LVM: e.lvm, placement.Whole: e.whole}
	e.Volumes = volumes.New(life, e.Disks, e.pools)
	e.file.Volumes, e.lvm.Groups.Volumes, e.Drains = e.Volumes, e.Volumes, Drains{e.Disks, e.lvm.Drains}
	e.Pods, e.Claims, e.Paths = grants.NewPods(e.Disks, e.config.ReservationGrace), grants.NewClaims(life, e.Disks), &grants.Paths{Env: e.Disks.Env}
	e.sweeper = &sweep.Sweeper{Env: e.Disks.Env, Pools: e.pools, Volumes: e.Volumes}
	e.monitor = health.New(e.Disks, failing, func() []inventory.Disk { return report.Watched(e.pools.Now(e.Disks)) })
}

// Close interrupts the jobs, of which all but copies resume later, and lets go of the
// root. Call it once Run has returned. Staged volumes stay as they are.
func (e *Engine) Close() error {
	impatient := time.AfterFunc(undoPatience, e.stop)
	e.Jobs.Close()
	e.Volumes.Standbys.Close()
	e.Volumes.Transfers.Close()
	impatient.Stop()
	e.stop()
	e.Disks.Close()
	e.file.ResetLoops()
	return errors.Join(e.ledger.Close(), e.lock.Close())
}

// View returns the present state.
func (e *Engine) View() *report.View {
	return &report.View{View: e.pools.Now(e.Disks), Monitor: e.monitor, LoadMirror: e.ledger.LoadMirror, CheckFiles: stateFiles(e.Disks.Host).check}
}

// Changed returns a channel that is closed at the next change of a volume, a
// disk, a Pool or the capacity. Call it before reading what it is to watch.
func (e *Engine) Changed() <-chan struct{} { return e.ledger.Changed() }

// Capacity returns what each Pool can still give. Reservations count as taken.
func (e *Engine) Capacity() placement.Node { return e.View().Capacity() }

// NodeID is this node's value for the topology key.
func (e *Engine) NodeID() string { return e.config.NodeID }

// ConfirmDisk is disks.Manager's Confirm, and then lets a volume group have the disk back.
func (e *Engine) ConfirmDisk(ctx context.Context, name string) error {
	if err := e.Disks.Confirm(ctx, name); err != nil {
		return err
	}
	e.lvm.Groups.Sync(ctx, true)
	return e.ledger.SaveMirror(ctx)
}

// repaired logs something that has been put right unasked, and keeps it for Repair to report.
func (e *Engine) repaired(subject, done string) {
	if e.config.Log.Warn(done, "subject", subject); !e.started {
		e.repairs = append(e.repairs, model.Repair{Subject: subject, Done: done})
	}
}

// SetPools puts these Pools in force, in place of all others, and returns once
// their disks are probed, and have joined their volume groups.
// The caller has applied their node selectors. If any is
// invalid it fails with model.ErrInvalid, and nothing changes. Volumes and held disks
// stay as they are, whatever becomes of their Pool.
func (e *Engine) SetPools(ctx context.Context, pools []v1alpha1.Pool) error {
	if err := e.configure(pools); err != nil {
		return err
	}
	if err := e.Disks.Probe(nil).Wait(ctx); err != nil {
		return err
	}
	e.lvm.Groups.Sync(ctx, false)
	for _, finding := range e.View().PoolFindings() {
		e.config.Log.Warn(finding.Problem, "subject", finding.Subject)
	}
	return e.ledger.SaveMirror(ctx)
}

// Pools returns the Pools in force. They are shared, so nobody changes them.
func (e *Engine) Pools() []v1alpha1.Pool { return e.Disks.Survey().Pools }

func (e *Engine) configure(wanted []v1alpha1.Pool) error {
	e.configuring.Lock()
	defer e.configuring.Unlock()
	old := e.Pools()
	pools, err := pool.Merge(e.ledger.State(), old, wanted)
	if err != nil {
		return err
	}
	if err := errors.Join(e.file.Adopt(pools), e.noteAfterUse(pools)); err != nil {
		return err
	}
	if !equality.Semantic.DeepEqual(old, pools) {
		if err := pool.Save(e.Disks.Root, pools); err != nil {
			return err
		}
	}
	e.file.Directories.Release(pools, e.ledger.State())
	return e.Disks.SetPools(pools)
}

// noteAfterUse gives the disks that pods and claims hold their Pool's present choice, which then outlasts the Pool.
func (e *Engine) noteAfterUse(pools []v1alpha1.Pool) error {
	return e.ledger.EditDisks(func(record *ledger.Disk) {
		if record.Owner.UID != "" {
			record.AfterUse = disks.Survey{Pools: pools}.AfterUse(*record)
		}
	})
}
