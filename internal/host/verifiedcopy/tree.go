package verifiedcopy

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/filesystem"
)

const lostAndFound = "lost+found"

// The reasons for which a copy is refused.
var (
	// ErrEmpty is far more often a disk that is not mounted, or the wrong node, than a volume worth copying.
	ErrEmpty    = errors.New("the old volume is empty: if it should not be, check that its disk is mounted, and on this node")
	ErrOccupied = errors.New("the new volume is not empty")
	ErrChanged  = errors.New("something changed the old volume while it was copied")
)

// Tree copies a directory into an empty one with GNU cp, and verifies the result.
// Attributes named trusted.* are neither copied nor missed without CAP_SYS_ADMIN, which alone can see them.
func Tree(ctx context.Context, from, to string, progress Progress) (Totals, error) {
	if err := prepare(from, to); err != nil {
		return Totals{}, err
	}
	before, err := fingerprint(ctx, from)
	if err != nil {
		return Totals{}, err
	}
	if err := copyTree(ctx, from, to, progress); err != nil {
		return Totals{}, err
	}
	totals, err := Compare(ctx, from, to, progress)
	// The comparison alone would miss a write to a file that it has passed.
	after, failure := fingerprint(ctx, from)
	if failure == nil && after != before {
		return Totals{}, ErrChanged
	}
	return totals, errors.Join(err, failure)
}

// prepare leaves the target with no entry at all, since some databases refuse a lost+found that they did not have.
func prepare(from, to string) error {
	source, err1 := names(from)
	target, err2 := names(to)
	blank := func(names []string) bool { return len(names) == 0 || slices.Equal(names, []string{lostAndFound}) }
	switch {
	case err1 != nil || err2 != nil:
		return errors.Join(err1, err2)
	case blank(source):
		return ErrEmpty
	case !blank(target), len(target) > 0 && unix.Rmdir(filepath.Join(to, lostAndFound)) != nil:
		return ErrOccupied
	}
	return nil
}

func copyTree(ctx context.Context, from, to string, progress Progress) error {
	// syncfs reports only the write errors that came after its descriptor was opened.
	top, err := os.Open(to)
	if err != nil {
		return err
	}
	defer top.Close()
	empty, _, err := filesystem.Usage(to)
	if err != nil {
		return err
	}
	defer async.Start(ctx, func(ctx context.Context) {
		async.Every(ctx, time.Second, func() {
			if now, _, err := filesystem.Usage(to); err == nil {
				progress(Copying, max(0, now.Used-empty.Used))
			}
		})
	})()
	if _, err := command.Run(ctx, "cp", "--archive", "--sparse=auto", "--no-target-directory", "--", from, to); err != nil {
		return err
	}
	if err := unix.Syncfs(int(top.Fd())); err != nil {
		return &fs.PathError{Op: "sync", Path: to, Err: err}
	}
	return nil
}

// fingerprint changes whenever anything in a tree does.
func fingerprint(ctx context.Context, top string) (string, error) {
	sum := sha256.New()
	err := filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		fmt.Fprintf(sum, "%q %d %v %v\n", path, stat.Size, stat.Mtim, stat.Ctim)
		return ctx.Err()
	})
	return string(sum.Sum(nil)), err
}

// names returns a directory's entries, sorted.
func names(path string) ([]string, error) {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	list, err := dir.Readdirnames(0)
	slices.Sort(list)
	return list, err
}
