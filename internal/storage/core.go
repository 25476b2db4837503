// Package storage is one node's inventory, ledger and pools, with no door. Every
// door reaches a disk or a volume through its Core. It knows no API server, and
// erases data only for Delete, Drain, WipeDisk and a Pool's afterUse.
//
// Every change is recorded before it is carried out, and is finished or undone
// after a crash.
package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/lvm"
	"berth.io/berth/internal/storage/pool/whole"
)

// DefaultRoot is the root of a node that names none.
const DefaultRoot = "/var/lib/berth"

// Config configures a Core. Only Root is required.
type Config struct {
	// Root holds the ledger, the Pools in force and the links to disks.
	Root string
	// NodeID is this node's value for the topology key.
	NodeID string
	// KubeletDir holds the kubelet's pods directory. Without it no disk is granted to a pod.
	KubeletDir string
	// PluginDir holds the kubelet's device checkpoint. The default is device-plugins in KubeletDir.
	PluginDir string
	// Eviction is what file pools leave free. The default is what it last was on this root.
	Eviction *Eviction
	// HostRoot is the machine's /, if berth is in a container. Run then fails, to be
	// restarted, when a pool's filesystem is mounted where the container cannot see it.
	HostRoot string
	// Mirror keeps the owners of whole disks. The default is owners.json in Root.
	Mirror ledger.Mirror
	// ReservationGrace is how long a reserved disk waits for a pod that the
	// kubelet has not recorded. The default is a minute.
	ReservationGrace time.Duration
	// Inventory defaults to this machine's.
	Inventory *inventory.Inventory
	// Clustered says that other nodes may reach the same disks, so Pools take only those that Arbitrate has cleared.
	Clustered bool
	// NoDeviceMapper has lvm change metadata alone, so that logical volumes have no devices. It is for tests.
	NoDeviceMapper bool
	// Log defaults to slog's default.
	Log *slog.Logger

	// These are set by Open and Look, before they read anything else.
	root        Root
	directories *directoryRecords
	boot        string
}

func (c Config) withDefaults() (_ Config, err error) {
	if c.Root == "" {
		return c, errors.New("no root directory was given")
	}
	if c.KubeletDir != "" {
		c.PluginDir = cmp.Or(c.PluginDir, filepath.Join(c.KubeletDir, "device-plugins"))
	}
	for _, path := range []*string{&c.Root, &c.KubeletDir, &c.PluginDir} {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path)
		}
	}
	c.Log = cmp.Or(c.Log, slog.Default())
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, every boot counts as this one.
	c.boot, c.directories = strings.TrimSpace(string(boot)), &directoryRecords{probed: map[string]bool{}}
	c.ReservationGrace = cmp.Or(c.ReservationGrace, time.Minute)
	if c.Mirror == nil {
		c.Mirror = DefaultMirror(c.Root)
	}
	if c.Inventory == nil {
		c.Inventory = inventory.New(inventory.Options{Log: c.Log})
	}
	return c, err
}

func (c Config) stateDir() string   { return filepath.Join(c.Root, "storage") }
func (c Config) ledgerPath() string { return filepath.Join(c.stateDir(), "ledger.db") }
func (c Config) poolsPath() string  { return filepath.Join(c.stateDir(), "pools.json") }
func (c Config) mirrorPath() string { return filepath.Join(c.Root, "owners.json") }
func (c Config) linkDir() string    { return filepath.Join(c.Root, "disks") }

// Core owns a node's storage. It is safe for concurrent use.
type Core struct {
	// Jobs runs the long work.
	Jobs *jobs.Runner

	config Config
	lock   *os.File
	ledger *ledger.Ledger
	whole  whole.Backend

	backends backends

	// life ends at Close, which waits for tasks.
	life  context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	// A volume's lock comes before a disk's. Nothing probes, grants or releases
	// a disk without its lock.
	volumeLocks keylock.Locks[string]
	diskLocks   keylock.Locks[model.DiskID]
	// examining comes after both, and is held while a disk is compared with its record.
	examining   keylock.Locks[model.DiskID]
	configuring sync.Mutex
	surveying   sync.Mutex
	linking     sync.Mutex
	// guarding comes after linking.
	guarding      sync.Mutex
	guardFailures logonce.Filter

	chores   keylock.Locks[string]
	grouping sync.Mutex
	// situation is the View's when the groups were last tended.
	situation string

	diskHealth diskHealth

	savingReadings sync.Mutex

	mirroring sync.Mutex
	mirrored  ledger.Owners

	mu       sync.Mutex
	survey   survey
	verdicts map[model.DiskID]inventory.Verdict
	// obstacles says why a disk's release or wipe is waiting.
	obstacles map[model.DiskID]error
	sharing   sharing
	wiping    map[model.DiskID]bool
	changed   chan struct{}
	// allocated is replaced, never changed.
	allocated sets.Set[string]
	// copies can each end a copy that is under way.
	copies map[string]context.CancelFunc
	// repairs is what was put right before Open set started.
	repairs []model.Repair
	started bool
}

// Open takes charge of the storage under a root, with the Pools that were last
// in force. It rebuilds a missing ledger, and finishes what a crash interrupted.
// A corrupt or newer ledger is an error, and then nothing is written. It fails
// with durable.ErrLocked if another Core has the root.
func Open(ctx context.Context, config Config) (*Core, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	c := &Core{
		Jobs:      jobs.New(config.NodeID),
		config:    config,
		verdicts:  map[model.DiskID]inventory.Verdict{},
		obstacles: map[model.DiskID]error{},
		wiping:    map[model.DiskID]bool{},
		changed:   make(chan struct{}),
		copies:    map[string]context.CancelFunc{},
	}
	c.whole = whole.Backend{
		Inventory: config.Inventory,
		Record:    func(id model.DiskID) ledger.Disk { return c.ledger.State().Disks[id] },
		Snapshot:  func() *inventory.Snapshot { return c.surveyed().snapshot },
		Examine: func(d inventory.Disk, occasion whole.Occasion) (ledger.Disk, error) {
			return c.examine(c.life, d, occasion)
		},
	}
	if c.lock, err = lockRoot(config); err != nil {
		return nil, err
	}
	c.life, c.stop = context.WithCancel(context.WithoutCancel(ctx))
	c.backends = newBackends(c.life, config, c.whole, func() ledger.State { return c.ledger.State() }, new(lvm.Reports))
	c.backends.lvm.Changed = c.announce
	if err := c.start(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.started = true
	return c, nil
}

func lockRoot(config Config) (*os.File, error) {
	if err := os.MkdirAll(config.Root, 0o755); err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll(config.stateDir(), 0o700), durable.SyncDir(config.Root)); err != nil {
		return nil, err
	}
	// A child that the last holder was forking keeps the lock until it execs or dies.
	for pause := time.Millisecond; ; pause *= 2 {
		lock, err := durable.Lock(config.lockPath())
		if !errors.Is(err, durable.ErrLocked) {
			return lock, err
		}
		if pause > time.Second/2 {
			return nil, fmt.Errorf("the storage under %s is %w", config.Root, durable.ErrLocked)
		}
		time.Sleep(pause)
	}
}

// Close stops the wipes, which resume later, and lets go of the root. Call it
// once Run has returned. Staged volumes stay as they are.
func (c *Core) Close() (err error) {
	c.mu.Lock()
	c.stop()
	c.mu.Unlock()
	c.Jobs.Close()
	c.tasks.Wait()
	c.resetLoops()
	if c.ledger != nil {
		c.takeLastLook()
		c.saveReadings()
		err = c.ledger.Close()
	}
	return errors.Join(err, c.lock.Close())
}

// spawn starts a task that Close waits for, unless Close has begun.
func (c *Core) spawn(task func()) (started bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return false
	}
	c.tasks.Go(task)
	return true
}

// Changed returns a channel that is closed at the next change of a volume, a
// disk, a Pool or the space. Call it before reading what it is to watch.
func (c *Core) Changed() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.changed
}

func (c *Core) announce() {
	c.mu.Lock()
	defer c.mu.Unlock()
	close(c.changed)
	c.changed = make(chan struct{})
}

func (c *Core) commit(change func(ledger.State) error) error {
	changed, err := c.ledger.Update(change)
	if changed {
		c.announce()
	}
	return err
}

// mirror brings the mirror up to date. It comes before any use or wipe of a whole disk.
func (c *Core) mirror(ctx context.Context) error {
	c.mirroring.Lock()
	defer c.mirroring.Unlock()
	owners := c.ledger.State().Owners()
	if c.mirrored.Version != 0 && owners.Same(c.mirrored) {
		return nil
	}
	c.mirrored = ledger.Owners{} // A save that fails may still take effect.
	if err := c.config.Mirror.Save(ctx, owners); err != nil {
		return fmt.Errorf("mirror the owners of whole disks: %w", err)
	}
	c.mirrored = owners
	return nil
}

// NodeID is this node's value for the topology key.
func (c *Core) NodeID() string { return c.config.NodeID }

// Pools returns the Pools in force. They are shared, so nobody changes them.
func (c *Core) Pools() []v1alpha1.Pool { return c.surveyed().pools }
