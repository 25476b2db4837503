package verifiedcopy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// maxAttributeBytes is Linux's limit on an extended attribute, and on a file's list of them.
const maxAttributeBytes = 64 << 10

// Compare returns a *Difference unless two trees have the same names, types, owners, modes, times
// of modification, extended attributes and ACLs, hard links, link targets, device numbers and contents.
func Compare(ctx context.Context, from, to string, progress Progress) (Totals, error) {
	w := walk{newComparison(progress), newTree(from), newTree(to)}
	err := w.compare(ctx, ".")
	return w.Totals, err
}

type walk struct {
	*comparison
	source, target *tree
}

func (w walk) compare(ctx context.Context, path string) error {
	want, err1 := w.source.describe(path)
	got, err2 := w.target.describe(path)
	if err := cmp.Or(ctx.Err(), err1, err2); err != nil {
		return err
	}
	if what := want.differs(got); what != "" {
		return &Difference{path, what}
	}
	if want.kind != unix.S_IFDIR {
		w.Files++
	}
	if want.kind == unix.S_IFREG && want.firstName == path {
		return w.compareFile(ctx, path, want.size)
	}
	for _, name := range want.entries {
		if err := w.compare(ctx, filepath.Join(path, name)); err != nil {
			return err
		}
	}
	return nil
}

func (w walk) compareFile(ctx context.Context, path string, size int64) error {
	const flags = os.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK
	source, err := os.OpenFile(filepath.Join(w.source.top, path), flags, 0)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(filepath.Join(w.target.top, path), flags|unix.O_NOATIME, 0)
	if err != nil {
		return err
	}
	defer target.Close()
	return w.contents(ctx, path, source, target, size)
}

// entry is all that a copy must keep of a file, except its contents.
type entry struct {
	kind, mode, user, group uint32
	modified                unix.Timespec
	size                    int64
	device                  uint64
	link                    string
	// firstName is the first path at which the walk met this inode.
	firstName  string
	entries    []string
	attributes map[string]string
}

// differs names the first difference, if there is one.
func (e entry) differs(other entry) string {
	switch {
	case e.kind != other.kind:
		return "type"
	case !slices.Equal(e.entries, other.entries):
		return fmt.Sprintf("entries: only one side has %q", unshared(e.entries, other.entries))
	case e.size != other.size:
		return "size"
	case e.link != other.link:
		return "link target"
	case e.device != other.device:
		return "device number"
	case e.firstName != other.firstName:
		return "hard links"
	case e.user != other.user || e.group != other.group:
		return "owner"
	case e.mode != other.mode:
		return "mode"
	case !maps.Equal(e.attributes, other.attributes):
		return fmt.Sprintf("extended attributes: the original has %q, and the copy %q", slices.Sorted(maps.Keys(e.attributes)), slices.Sorted(maps.Keys(other.attributes)))
	case e.modified != other.modified:
		return "time of modification"
	}
	return ""
}

// unshared returns the first name that is in only one of two sorted lists, which differ.
func unshared(a, b []string) string {
	for len(a) > 0 && len(b) > 0 {
		if a[0] != b[0] {
			return min(a[0], b[0])
		}
		a, b = a[1:], b[1:]
	}
	return slices.Concat(a, b)[0]
}

type inode struct{ device, number uint64 }

// tree is one side of a comparison.
type tree struct {
	top     string
	linked  map[inode]string
	scratch []byte
}

func newTree(top string) *tree {
	return &tree{top: top, linked: map[inode]string{}, scratch: make([]byte, maxAttributeBytes)}
}

func (t *tree) describe(path string) (e entry, err error) {
	full := filepath.Join(t.top, path)
	var stat unix.Stat_t
	if err := unix.Lstat(full, &stat); err != nil {
		return e, &fs.PathError{Op: "stat", Path: full, Err: err}
	}
	e = entry{kind: stat.Mode & unix.S_IFMT, mode: stat.Mode &^ unix.S_IFMT, user: stat.Uid, group: stat.Gid, modified: stat.Mtim, firstName: path}
	if id := (inode{stat.Dev, stat.Ino}); stat.Nlink > 1 && e.kind != unix.S_IFDIR {
		t.linked[id] = cmp.Or(t.linked[id], path)
		e.firstName = t.linked[id]
	}
	switch e.kind {
	case unix.S_IFREG:
		e.size = stat.Size
	case unix.S_IFDIR:
		e.entries, err = names(full)
	case unix.S_IFLNK:
		e.mode = 0 // Linux can neither set nor use it.
		e.link, err = os.Readlink(full)
	case unix.S_IFBLK, unix.S_IFCHR:
		e.device = stat.Rdev
	}
	if err == nil {
		e.attributes, err = t.attributes(full)
	}
	return e, err
}

func (t *tree) attributes(path string) (map[string]string, error) {
	n, err := unix.Llistxattr(path, t.scratch)
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	}
	if err != nil {
		return nil, &fs.PathError{Op: "list the attributes of", Path: path, Err: err}
	}
	values := map[string]string{}
	for name := range strings.SplitSeq(string(t.scratch[:n]), "\x00") {
		if !portable(name) {
			continue
		}
		n, err := unix.Lgetxattr(path, name, t.scratch)
		if err != nil {
			return nil, &fs.PathError{Op: "read " + name + " of", Path: path, Err: err}
		}
		values[name] = string(t.scratch[:n])
	}
	return values, nil
}

// portable leaves out the attributes that belong to a node's security policy, or to one type of filesystem.
func portable(attribute string) bool {
	has := func(prefix string) bool { return strings.HasPrefix(attribute, prefix) }
	return slices.ContainsFunc([]string{"user.", "trusted.", "security.", "system.posix_acl_"}, has) &&
		!slices.ContainsFunc([]string{"security.selinux", "security.SMACK64", "security.ima", "security.evm", "trusted.SGI_"}, has)
}
