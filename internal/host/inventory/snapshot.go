package inventory

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
)

var (
	// ErrNotFound means that no such disk is attached.
	ErrNotFound = errors.New("no such disk")
	// ErrAmbiguous means that disks cannot be told apart.
	ErrAmbiguous = errors.New("cannot be told from another disk")
)

// Snapshot is the disks at one moment. It is shared, so nobody changes it.
type Snapshot struct {
	// Disks is sorted by device number. Only Ambiguous disks share an ID.
	Disks []Disk

	dev      string
	byID     map[model.DiskID]int
	byPath   map[string]int
	byNumber map[blockdev.Number]int
}

func newSnapshot(dev string, disks []Disk) *Snapshot {
	s := &Snapshot{Disks: disks, dev: dev, byID: map[model.DiskID]int{}, byPath: map[string]int{}, byNumber: map[blockdev.Number]int{}}
	for i, d := range disks {
		s.byID[d.ID] = i
		for _, node := range d.nodes() {
			s.byPath[node.Path], s.byNumber[node.Number] = i, i
		}
		for _, link := range d.Links {
			s.byPath[link] = i
		}
	}
	return s
}

// Find returns the one disk with that ID, or ErrNotFound or ErrAmbiguous.
func (s *Snapshot) Find(id model.DiskID) (Disk, error) {
	i, ok := s.byID[id]
	if !ok {
		return Disk{}, fmt.Errorf("%s: %w", id, ErrNotFound)
	}
	if d := s.Disks[i]; d.Ambiguous {
		return Disk{}, fmt.Errorf("%s %w: %s", id, ErrAmbiguous, d.Fault)
	}
	return s.Disks[i], nil
}

// Lookup returns the disk that an operator means: by any node or link that
// leads to it, its ID, or its short ID. By path, it may be an Ambiguous one.
func (s *Snapshot) Lookup(name string) (Disk, error) {
	if _, ok := s.byID[model.DiskID(name)]; ok {
		return s.Find(model.DiskID(name))
	}
	if i, ok := s.resolve(s.rooted(name)); ok {
		return s.Disks[i], nil
	}
	for _, d := range s.Disks {
		if d.ID.Short() == name {
			return s.Find(d.ID)
		}
	}
	return Disk{}, fmt.Errorf("%s: %w", name, ErrNotFound)
}

// rooted moves a path under /dev to where this Inventory finds /dev.
func (s *Snapshot) rooted(path string) string {
	if rest, ok := strings.CutPrefix(path, "/dev/"); ok && !strings.HasPrefix(path, s.dev+"/") {
		return filepath.Join(s.dev, rest)
	}
	return path
}

func (s *Snapshot) resolve(path string) (int, bool) {
	if number, ok := blockdev.NumberAt(path); ok {
		i, ok := s.byNumber[number]
		return i, ok
	}
	// A container's /dev may lack the node of a disk that sysfs shows.
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	i, ok := s.byPath[path]
	return i, ok
}
