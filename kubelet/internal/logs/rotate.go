// Package logs rotates, reads and publishes the log files that a CRI runtime writes.
// It never writes a line of its own to one.
//
// The live file is at the path that the runtime was given. Rotated files add a
// number to it, and a higher number is newer.
package logs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// Rotate sets the file at path aside once it holds maxBytes, has the runtime
// reopen path, and removes all but the newest keep rotated files, or more if
// those have far outgrown maxBytes. If reopen fails, the file is put back.
func Rotate(ctx context.Context, path string, maxBytes int64, keep int, reopen func(context.Context) error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return files.IgnoreMissing(err)
	}
	defer dir.Close()
	// As one process hands over to another, both may be here.
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("lock %s: %w", dir.Name(), err)
	}
	live, err := os.Stat(path)
	missing := errors.Is(err, fs.ErrNotExist)
	if !missing && (err != nil || live.Size() < maxBytes) {
		return err
	}
	numbers, err := rotations(path)
	if err != nil || missing && len(numbers) == 0 {
		return err
	}
	newest := 0
	if len(numbers) > 0 {
		newest = numbers[len(numbers)-1]
	}
	// With no live file, a rotation was cut short, and the runtime still writes to the newest.
	if !missing {
		newest++
		numbers = append(numbers, newest)
		if err := os.Rename(path, rotated(path, newest)); err != nil {
			return err
		}
	}
	if err := reopen(ctx); err != nil {
		// A reopen that timed out may have made a new file all the same.
		undo := unix.Renameat2(unix.AT_FDCWD, rotated(path, newest), unix.AT_FDCWD, path, unix.RENAME_NOREPLACE)
		if errors.Is(undo, unix.EEXIST) {
			undo = nil
		}
		return fmt.Errorf("reopen %s: %w", path, errors.Join(err, undo))
	}
	return files.Remove(rotatedPaths(path, surplus(path, numbers, maxBytes, keep))...)
}

// overshoot is how far a rotated file may be over its size, on average, before fewer are kept.
const overshoot = 1 << 20

// surplus returns the numbers of the rotated files that are to go. The newest stays, whatever its size, unless keep is 0.
func surplus(path string, numbers []int, maxBytes int64, keep int) []int {
	capacity := int64(keep) * (maxBytes + overshoot)
	for i, n := range slices.Backward(numbers) {
		if info, err := os.Stat(rotated(path, n)); err == nil {
			capacity -= info.Size()
		}
		if kept := len(numbers) - 1 - i; kept >= keep || kept > 0 && capacity < 0 {
			return numbers[:i+1]
		}
	}
	return nil
}

// Remove deletes the log at path, with its rotated files, if there is one.
func Remove(path string) error {
	numbers, err := rotations(path)
	if err != nil {
		return err
	}
	return files.Remove(append(rotatedPaths(path, numbers), path)...)
}

// rotatedPaths keeps the order of the numbers. Readers rely on the oldest being removed first.
func rotatedPaths(path string, numbers []int) (paths []string) {
	for _, n := range numbers {
		paths = append(paths, rotated(path, n))
	}
	return paths
}

func rotated(path string, n int) string { return path + "." + strconv.Itoa(n) }

// rotations returns the numbers of path's rotated files, oldest first.
func rotations(path string) (numbers []int, err error) {
	entries, err := os.ReadDir(filepath.Dir(path))
	for _, entry := range entries {
		suffix, ours := strings.CutPrefix(entry.Name(), filepath.Base(path)+".")
		if n, err := strconv.Atoi(suffix); ours && err == nil && strconv.Itoa(n) == suffix {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers, files.IgnoreMissing(err)
}
