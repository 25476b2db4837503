// Package dra is the light kubelet's side of Dynamic Resource Allocation: it has
// registered drivers prepare pods' ResourceClaims, and remembers what they must
// undo across restarts. It never allocates, and knows no driver in particular.
package dra

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/base/spare"
)

// Claims reads a ResourceClaim as it is now.
type Claims interface {
	ResourceClaim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error)
}

// Config is what a Manager needs.
type Config struct {
	// Dir holds a file for each pod that has claims.
	Dir    string
	Claims Claims
	// OnChange is called when a driver arrives, or reports other health. It must not block.
	OnChange func()
}

// Manager prepares claims, and is the registry.Handler for plugins of type
// DRAPlugin. Calls for different pods may overlap.
type Manager struct {
	config Config
	// claims makes the calls of pods that share one take turns.
	claims keylock.Locks[types.UID]

	mu sync.Mutex
	// drivers is oldest first. A name appears twice while a driver is upgraded.
	drivers []*driver
	// pods mirrors the files. Its slices never change.
	pods map[types.UID][]use
}

// use is one pod's use of one claim.
type use struct {
	// Alias is the claim's name in the pod.
	Alias     string    `json:"alias"`
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	UID       types.UID `json:"uid"`
	// Drivers are those that may have been asked to prepare it.
	Drivers []string `json:"drivers"`
	// Devices are their answers. They are not stored, since each kubelet asks again.
	Devices []device `json:"-"`
	// Mappings say which container gets which request of the claim for extended resources. They are not stored either.
	Mappings []corev1.ContainerExtendedResourceRequest `json:"-"`
}

type device struct {
	driver, pool, name string
	requests, cdi      []string
	// share is set for a device that several claims have at once.
	share *string
}

// New loads what the last kubelet recorded. It fails if that is unreadable,
// because a claim might then never be unprepared.
func New(config Config) (*Manager, error) {
	m := &Manager{config: config, pods: map[types.UID][]use{}}
	entries, err := files.Names(config.Dir)
	if files.IgnoreMissing(err) != nil {
		return nil, err
	}
	for _, entry := range entries {
		name, isRecord := strings.CutSuffix(entry, ".json")
		if !isRecord {
			continue
		}
		uses, err := files.ReadJSON[[]use](m.file(types.UID(name)))
		if err != nil {
			return nil, fmt.Errorf("cannot tell which ResourceClaims a pod has: %w; restore the file, or remove it", err)
		}
		m.pods[types.UID(name)] = uses
	}
	return m, nil
}

func (m *Manager) file(pod types.UID) string { return filepath.Join(m.config.Dir, string(pod)+".json") }

// Pods returns the pods that have claims.
func (m *Manager) Pods() []types.UID {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Sorted(maps.Keys(m.pods))
}

func (m *Manager) usesOf(pod types.UID) []use {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.pods[pod]
}

// record makes these the pod's uses, durably.
func (m *Manager) record(pod types.UID, uses []use) error {
	err := m.write(pod, uses)
	m.mu.Lock()
	defer m.mu.Unlock()
	if err == nil && len(uses) == 0 {
		delete(m.pods, pod)
	} else if err == nil {
		m.pods[pod] = uses
	}
	return err
}

func (m *Manager) write(pod types.UID, uses []use) error {
	if len(uses) == 0 {
		return spare.Remove(m.file(pod))
	}
	text, err := json.Marshal(uses)
	if old, _ := os.ReadFile(m.file(pod)); err != nil || string(old) == string(text) {
		return err
	}
	if err := os.MkdirAll(m.config.Dir, 0o700); err != nil {
		return err
	}
	return spare.Write(m.file(pod), text)
}
