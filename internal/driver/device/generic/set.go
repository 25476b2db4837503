package generic

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/fswatch"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/host/blockdev"
)

// retryPause follows a failure to watch or to register. Nothing else is timed.
const retryPause = 5 * time.Second

// Options configure a Set.
type Options struct {
	Source Source
	// PluginDirectory is --plugin-directory. The default is a stock kubelet's.
	PluginDirectory string
	// Owned, if set, says whether a Pool owns a block device. Such a device is
	// never offered, nor its partitions, nor what contains it or is built on it.
	// Calls are concurrent. Call Set.Refresh when the answers change.
	Owned func(blockdev.Number) bool
	// Hold, if set, is called before each start of a container that gets block devices.
	// It calls check, and then keeps the numbers from meaning anything else while the pod has them.
	Hold func(ctx context.Context, pod types.UID, numbers []blockdev.Number, check func() error) error
	// OnClaimable, if set, is given the devices that are offered through DRA,
	// whenever they may have changed. It must not block.
	OnClaimable func([]Claimable)
	// Sys and Dev default to /sys and /dev.
	Sys, Dev string
	Log      *slog.Logger
}

// Set runs one device plugin for each device of a Source.
type Set struct {
	options Options
	guard   guard
	refresh chan struct{}

	config config
	// rejections are the faults of the file.
	rejections logonce.Filter
	// crowded says that there were over maxClaimables at the last look.
	crowded bool
	plugins map[string]*plugin
}

// New reads the source. Any error is a fault of the source, as from Source.Check.
func New(o Options) (*Set, error) {
	c, err := o.Source.load()
	if err != nil {
		return nil, err
	}
	if o.Source.File != "" {
		if o.Source.File, err = filepath.Abs(o.Source.File); err != nil {
			return nil, err
		}
	}
	o.PluginDirectory, o.Log = cmp.Or(o.PluginDirectory, pluginapi.DevicePluginPath), cmp.Or(o.Log, slog.Default())
	return &Set{
		options: o,
		guard:   guard{host{blockdev.Host{Sys: cmp.Or(o.Sys, "/sys"), Dev: cmp.Or(o.Dev, "/dev")}}, o.Owned, o.Hold},
		refresh: make(chan struct{}, 1),
		config:  c,
		plugins: map[string]*plugin{},
	}, nil
}

// Refresh makes Run look at the devices again. It never blocks.
func (s *Set) Refresh() { async.Wake(s.refresh) }

// Run offers the devices until ctx ends, following them and the file as they
// change. A bad edit is logged, and leaves the last good configuration in force.
func (s *Set) Run(ctx context.Context) error {
	watcher, err := fswatch.New()
	if err != nil {
		return err
	}
	if len(s.config.ignored) > 0 {
		s.options.Log.Warn("These settings are read only from flags", "file", s.options.Source.File, "keys", s.config.ignored)
	}
	var failures logonce.Filter
	for ctx.Err() == nil {
		var retry <-chan time.Time
		err := s.reconcile(watcher)
		if err != nil {
			retry = time.After(retryPause)
		}
		if failures.Fresh(err) {
			s.options.Log.Error("Cannot offer every device; retrying", "error", err)
		}
		select {
		case <-ctx.Done():
		case <-watcher.Changed():
		case <-s.refresh:
		case <-retry:
		}
	}
	return errors.Join(s.keepOnly(nil), watcher.Close())
}

func (s *Set) globs() []string {
	var globs []string
	if s.options.Source.File != "" {
		globs = append(globs, fswatch.Literal(s.options.Source.File))
	}
	for _, d := range s.config.devices {
		globs = append(globs, s.guard.globs(d)...)
	}
	return globs
}

// reconcile watches each thing before it looks at it.
func (s *Set) reconcile(watcher *fswatch.Watcher) error {
	followed := s.globs()
	err := watcher.Follow(followed...)
	if s.reload(); !slices.Equal(followed, s.globs()) {
		err = watcher.Follow(s.globs()...)
	}
	if s.options.OnClaimable != nil {
		s.options.OnClaimable(s.claimables())
	}
	wanted := map[string]bool{}
	for _, d := range s.config.devices {
		if d.claimed {
			continue
		}
		resource := s.config.resource(d)
		if wanted[resource] = true; s.plugins[resource] == nil {
			s.plugins[resource] = newPlugin(resource, s.options.PluginDirectory, s.guard, s.options.Log)
		}
		p := s.plugins[resource]
		err = errors.Join(err, p.refresh(d), p.server.Serve())
	}
	return errors.Join(err, s.keepOnly(wanted))
}

func (s *Set) reload() {
	c, err := s.options.Source.load()
	if err == nil {
		s.config = c
	}
	if s.rejections.Fresh(err) {
		s.options.Log.Error("Keeping the last good device configuration", "error", err)
	}
}

func (s *Set) keepOnly(wanted map[string]bool) (err error) {
	for resource, p := range s.plugins {
		if !wanted[resource] {
			err = errors.Join(err, p.server.Stop())
			delete(s.plugins, resource)
		}
	}
	return err
}

// maxClaimables bounds the devices that a node publishes in ResourceSlices.
const maxClaimables = 4096

// Claimable is one share of a device that is offered through DRA.
type Claimable struct {
	// Name is a DNS label that lasts as long as the device's paths do.
	Name string
	// Resource is the name that the configuration gives the device.
	Resource string
	Files    []File
	// Check says why a container cannot be given it now.
	Check func() error
}

func (s *Set) claimables() (all []Claimable) {
	wanted := 0
	for _, d := range s.config.devices {
		if !d.claimed {
			continue
		}
		named := map[string]bool{}
		for _, b := range s.guard.discover(d) {
			if s.guard.check(b) != nil {
				continue
			}
			share := Claimable{Resource: d.name, Files: b.files, Check: func() error { return cmp.Or(s.guard.check(b), b.fault()) }}
			wanted += b.count
			for replica := range min(b.count, maxClaimables-len(all)) {
				share.Name = strings.TrimRight(d.name[:min(len(d.name), 40)], "-") + "-" + b.id(replica)[:20]
				if !named[share.Name] {
					all, named[share.Name] = append(all, share), true
				}
			}
		}
	}
	crowded := wanted > maxClaimables
	if crowded && !s.crowded {
		s.options.Log.Warn("Leaving out the devices for DRA that pass the limit of a node", "devices", wanted, "limit", maxClaimables)
	}
	s.crowded = crowded
	return all
}
