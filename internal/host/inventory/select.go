package inventory

import (
	"path"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
)

// Select returns the disks that the selector matches, whatever their state. It
// follows paths in the filesystem, so links and nodes outside /dev work too.
//
// A pattern that matches a disk does not match its partitions: wwn-0x5000* is
// no permission to take a blank partition of a disk that is someone else's.
func (s *Snapshot) Select(selector v1alpha1.DiskSelector) []Disk {
	named := map[int]bool{}
	for _, pattern := range selector.Paths {
		found, ids := s.glob(s.rooted(pattern)), map[model.DiskID]bool{}
		for _, i := range found {
			ids[s.Disks[i].ID] = true
		}
		for _, i := range found {
			if d := s.Disks[i]; d.Kind != Partition || !slices.ContainsFunc(d.Beneath, func(id model.DiskID) bool { return ids[id] }) {
				named[i] = true
			}
		}
	}
	var disks []Disk
	for i, d := range s.Disks {
		if named[i] && fits(selector, d) || matchesWithoutPaths(selector, d) {
			disks = append(disks, d)
		}
	}
	return disks
}

// glob returns the indexes of the disks that the pattern names, some repeated.
func (s *Snapshot) glob(pattern string) (found []int) {
	paths := []string{pattern}
	if strings.ContainsAny(pattern, `*?[\`) {
		paths, _ = filepath.Glob(pattern) // a malformed pattern matches nothing
		for known := range s.byPath {
			if matched, _ := path.Match(pattern, known); matched {
				paths = append(paths, known)
			}
		}
		slices.Sort(paths)
	}
	for _, name := range slices.Compact(paths) {
		if i, ok := s.resolve(name); ok {
			found = append(found, i)
		}
	}
	return found
}

// matchesWithoutPaths applies a selector that has no paths. An empty one matches nothing. Another
// matches only a Drive that is not on a fabric, and a Network one only by its serial.
func matchesWithoutPaths(selector v1alpha1.DiskSelector, d Disk) bool {
	empty := selector.Type == "" && selector.MinSize == nil && selector.MaxSize == nil && selector.Model == "" && selector.Serial == ""
	return len(selector.Paths) == 0 && !empty && d.Kind == Drive && !d.Fabric && (!d.Network || selector.Serial != "") && fits(selector, d)
}

// PassesOver says whether the selector would match the disk, were it not a Network one.
func PassesOver(selector v1alpha1.DiskSelector, d Disk) bool {
	local := d
	local.Network = false
	return d.Network && !matchesWithoutPaths(selector, d) && matchesWithoutPaths(selector, local)
}

func fits(selector v1alpha1.DiskSelector, d Disk) bool {
	return (selector.Type == "" || selector.Type == d.Type) &&
		(selector.MinSize == nil || selector.MinSize.CmpInt64(d.SizeBytes) <= 0) &&
		(selector.MaxSize == nil || selector.MaxSize.CmpInt64(d.SizeBytes) >= 0) &&
		textMatches(selector.Model, d.Model) && textMatches(selector.Serial, d.Serial)
}

// textMatches is a glob in which a slash is a character like any other.
func textMatches(pattern, text string) bool {
	if pattern == "" {
		return true
	}
	matched, _ := path.Match(strings.ReplaceAll(pattern, "/", "\x00"), strings.ReplaceAll(text, "/", "\x00"))
	return matched && text != ""
}
