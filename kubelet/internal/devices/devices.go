// Package devices is the light kubelet's side of the device plugin API: it
// accepts plugins, grants their devices to containers, and remembers the grants
// across restarts. It never gives one device to two pods, and knows no plugin
// in particular.
package devices

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
)

// Config is what a Manager needs.
type Config struct {
	// Dir is the device plugin directory: <kubelet directory>/device-plugins.
	Dir string
	// OnChange is called when a plugin arrives or leaves, or its devices
	// change. It may call the Manager, and must not block.
	OnChange func()
	// SkipUnserved has a cluster's pods go without the extended resources that no plugin has ever
	// registered here, which only a scheduler counts. Otherwise they wait for a plugin.
	SkipUnserved bool
	Log          *slog.Logger
}

// Manager grants devices to pods. Its methods may be called concurrently, and
// before Run.
type Manager struct {
	config Config
	began  time.Time
	// turns orders the calls that change one pod's grants.
	turns keylock.Locks[types.UID]

	// writing orders changes to grants with the writes that record them.
	writing sync.Mutex

	// mu is never held across a call to a plugin or a write.
	mu      sync.Mutex
	plugins map[string]*plugin
	// registered has the plugins that came through the plugin registry, by their socket there.
	registered map[string]*plugin
	// served has every resource that a plugin has registered, under earlier kubelets too.
	served sets.Set[string]
	// grants mirrors the checkpoint. Its slices never change.
	grants map[types.UID][]checkpoint.Grant
	// reserved holds the grants that are not yet recorded.
	reserved map[types.UID][]checkpoint.Grant
}

// New loads the grants that the last kubelet recorded. It fails if they are
// unreadable, because any device might then be in use.
func New(config Config) (*Manager, error) {
	if err := os.MkdirAll(config.Dir, 0o750); err != nil {
		return nil, err
	}
	grants, served, err := checkpoint.ReadAll(config.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("cannot tell which pods hold devices: %w; restore the file, or remove it once no container that holds a device is running", err)
	}
	m := &Manager{
		config:     config,
		began:      time.Now(),
		registered: map[string]*plugin{},
		served:     sets.New(served...),
		plugins:    map[string]*plugin{},
		grants:     map[types.UID][]checkpoint.Grant{},
		reserved:   map[types.UID][]checkpoint.Grant{},
	}
	for _, g := range grants {
		m.grants[g.Pod] = append(m.grants[g.Pod], g)
	}
	return m, nil
}

// Pods returns the pods that hold devices, sorted.
func (m *Manager) Pods() []types.UID {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Sorted(maps.Keys(m.grants))
}

// These failures may pass once OnChange is called, or another pod is released.
var (
	ErrNoPlugin = errors.New("no device plugin has registered")
	ErrShortage = errors.New("not enough healthy devices")
)
