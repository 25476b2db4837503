package mounts

import (
	"context"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// maxDepth bounds the descriptors that one walk holds.
	maxDepth = 2048
	// namesAtOnce bounds its memory.
	namesAtOnce = 256
)

// Usage returns the bytes and inodes that a tree takes up. It leaves out mounts,
// even one at path, and what cannot be read or vanishes meanwhile.
func Usage(ctx context.Context, path string) (bytes, inodes int64) {
	parent, err := openDir(filepath.Dir(path))
	if err != nil {
		return 0, 0
	}
	defer unix.Close(parent)
	t := tally{linked: map[uint64]bool{}}
	t.add(ctx, parent, filepath.Base(path), 0)
	return t.bytes, t.inodes
}

type tally struct {
	bytes, inodes int64
	// linked holds the files seen so far that have other names.
	linked map[uint64]bool
}

func (t *tally) add(ctx context.Context, parent int, name string, depth int) {
	entry, err := openEntry(parent, name, unix.O_PATH)
	if err != nil {
		return
	}
	var stat unix.Stat_t
	err = unix.Fstat(entry, &stat)
	_ = unix.Close(entry)
	if err != nil || t.linked[stat.Ino] {
		return
	}
	t.bytes, t.inodes = t.bytes+stat.Blocks*512, t.inodes+1
	switch isDir := stat.Mode&unix.S_IFMT == unix.S_IFDIR; {
	case isDir && depth < maxDepth:
		t.addEntries(ctx, parent, name, depth+1)
	case !isDir && stat.Nlink > 1:
		t.linked[stat.Ino] = true
	}
}

func (t *tally) addEntries(ctx context.Context, parent int, name string, depth int) {
	fd, err := openEntry(parent, name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	for err == nil && ctx.Err() == nil {
		var entries []string
		entries, err = dir.Readdirnames(namesAtOnce)
		for _, entry := range entries {
			t.add(ctx, fd, entry, depth)
		}
	}
}
