// Package teardown removes what keeps a pod's mounts and containers from going:
// mounts that a container left inside a volume, a frozen filesystem, and a FUSE
// daemon that does not answer. It names the processes that it cannot get past.
// It never deletes a file, never ends a process, and, but for DetachDeadFUSE, asks nothing of a FUSE daemon.
package teardown

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"

	"berth.io/berth/internal/base/files"
)

// table is the mounts of one namespace at one moment.
type table []*mountinfo.Info

func ownTable() (table, error) { return mountinfo.GetMounts(nil) }

// tableOf is empty for a task that has gone.
func tableOf(taskDir string) table {
	f, err := os.Open(filepath.Join(taskDir, "mountinfo"))
	if err != nil {
		return nil
	}
	defer f.Close()
	t, _ := mountinfo.GetMountsFromReader(f, nil)
	return t
}

// superblock identifies a filesystem, wherever it is mounted.
type superblock struct{ major, minor int }

func superblockOf(m *mountinfo.Info) superblock { return superblock{m.Major, m.Minor} }

// place is the directory that a mount covers. The copies that propagation makes
// of a mount have other paths, and the same place.
type place struct {
	superblock
	path string
}

func (t table) parent(m *mountinfo.Info) *mountinfo.Info {
	if i := slices.IndexFunc(t, func(p *mountinfo.Info) bool { return p.ID == m.Parent && p != m }); i >= 0 {
		return t[i]
	}
	return nil
}

func (t table) place(m *mountinfo.Info) place {
	p := t.parent(m)
	if p == nil {
		return place{path: m.Mountpoint}
	}
	return place{superblockOf(p), filepath.Join(p.Root, strings.TrimPrefix(m.Mountpoint, p.Mountpoint))}
}

// places counts the places of some of the table's mounts.
func (t table) places(mounts table) int {
	seen := map[place]bool{}
	for _, m := range mounts {
		seen[t.place(m)] = true
	}
	return len(seen)
}

func (t table) where(match func(*mountinfo.Info) bool) (found table) {
	for _, m := range t {
		if match(m) {
			found = append(found, m)
		}
	}
	return found
}

func (t table) of(s superblock) table {
	return t.where(func(m *mountinfo.Info) bool { return superblockOf(m) == s })
}

func (t table) children(parent *mountinfo.Info) table {
	return t.where(func(m *mountinfo.Info) bool { return m.Parent == parent.ID && m != parent })
}

// from returns the mounts at path and below it.
func (t table) from(path string) table {
	return t.where(func(m *mountinfo.Info) bool { return files.Within(m.Mountpoint, path) })
}

// outermost returns a mount whose path leads through none of the others.
func (t table) outermost() *mountinfo.Info {
	return slices.MinFunc(t, func(a, b *mountinfo.Info) int { return cmp.Compare(len(a.Mountpoint), len(b.Mountpoint)) })
}

// covered says whether another mount is stacked on m.
func (t table) covered(m *mountinfo.Info) bool {
	return t.top(m) != m
}

// top returns the last of the mounts that are stacked on m, or m.
func (t table) top(m *mountinfo.Info) *mountinfo.Info {
	for _, child := range t.children(m) {
		if child.Mountpoint == m.Mountpoint {
			return t.top(child)
		}
	}
	return m
}

// base returns the mount that was made at path first, beneath any that are stacked on it.
func (t table) base(path string) *mountinfo.Info {
	here := t.where(func(m *mountinfo.Info) bool { return m.Mountpoint == path })
	for _, m := range slices.Backward(here) {
		if p := t.parent(m); (p == nil || p.Mountpoint != path) && !t.hidden(m) {
			return m
		}
	}
	return nil
}

// hidden says whether a mount on one of m's parent directories covers it.
func (t table) hidden(m *mountinfo.Info) bool {
	for p := t.parent(m); p != nil; m, p = p, t.parent(p) {
		if slices.ContainsFunc(t, func(other *mountinfo.Info) bool {
			return other.Parent == p.ID && other != p && other.Mountpoint != "/" && inside(m.Mountpoint, other.Mountpoint)
		}) {
			return true
		}
	}
	return false
}

// peerGroup is empty for a mount that propagates to no other.
func peerGroup(m *mountinfo.Info) string {
	for field := range strings.FieldsSeq(m.Optional) {
		if strings.HasPrefix(field, "shared:") {
			return field
		}
	}
	return ""
}

// inside says whether path lies strictly below dir.
func inside(path, dir string) bool { return path != dir && files.Within(path, dir) }
