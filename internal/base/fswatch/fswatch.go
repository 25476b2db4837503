// Package fswatch tells when the set of files that match some globs may have
// changed, even in directories that do not exist yet. It never polls, and never
// opens a matching file.
package fswatch

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
)

// maxLinks ends a chain of links that loops.
const maxLinks = 8

// Watcher follows a set of absolute globs, and the targets of links that match.
type Watcher struct {
	notify  *fsnotify.Watcher
	changed chan struct{}
	done    sync.WaitGroup

	mu sync.Mutex
	// names holds, for each watched directory, the patterns of the entries that matter.
	names map[string][]string
}

// New returns a Watcher that follows nothing yet.
func New() (*Watcher, error) {
	notify, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("start inotify: %w", err)
	}
	w := &Watcher{notify: notify, changed: make(chan struct{}, 1), names: map[string][]string{}}
	w.done.Go(w.forward)
	return w, nil
}

// Changed receives a value after one or more changes. The receiver then calls
// Follow again, to take in new directories, and only after that looks at the files.
func (w *Watcher) Changed() <-chan struct{} { return w.changed }

// Follow replaces the globs. It goes on past directories that it cannot watch,
// and reports them. Calls must not overlap.
func (w *Watcher) Follow(globs ...string) error {
	next := map[string][]string{}
	var errs []error
	for _, glob := range globs {
		errs = append(errs, w.descend(next, "/", components(glob), maxLinks))
	}
	w.mu.Lock()
	last := w.names
	w.names = next
	w.mu.Unlock()
	for dir := range last {
		if next[dir] == nil {
			_ = w.notify.Remove(dir) // A deleted directory has lost its watch already.
		}
	}
	return errors.Join(errs...)
}

func components(glob string) []string { return strings.Split(filepath.Clean(glob), "/")[1:] }

// descend watches dir before it reads it, so that no entry can slip in between.
// Where a match is a link, it watches the way to the target too, links times at most.
func (w *Watcher) descend(next map[string][]string, dir string, patterns []string, links int) error {
	// inotify knows a directory by one name, however many links lead to it.
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return unlessGone(err)
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return unlessGone(err)
	}
	fresh := next[dir] == nil
	next[dir] = appendNew(next[dir], patterns[0])
	w.mu.Lock()
	w.names[dir] = appendNew(w.names[dir], patterns[0])
	w.mu.Unlock()
	if fresh {
		if err := unlessGone(w.notify.Add(dir)); err != nil {
			return fmt.Errorf("watch %s: %w", dir, err)
		}
	}
	matches, err := filepath.Glob(filepath.Join(Literal(dir), patterns[0]))
	for _, match := range matches {
		if len(patterns) > 1 {
			err = errors.Join(err, w.descend(next, match, patterns[1:], links))
		} else if target, notLink := os.Readlink(match); notLink == nil && links > 0 {
			if !filepath.IsAbs(target) {
				target = filepath.Join(dir, target)
			}
			err = errors.Join(err, w.descend(next, "/", components(Literal(target)), links-1))
		}
	}
	return err
}

func appendNew(patterns []string, pattern string) []string {
	if slices.Contains(patterns, pattern) {
		return patterns
	}
	return append(patterns, pattern)
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return err
}

// Literal returns the glob that matches only path.
func Literal(path string) string {
	return strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`).Replace(path)
}

func (w *Watcher) forward() {
	for {
		select {
		case event, open := <-w.notify.Events:
			if !open {
				return
			}
			if !w.matters(event) {
				continue
			}
		case <-w.notify.Errors: // Events were lost.
		}
		async.Wake(w.changed)
	}
}

func (w *Watcher) matters(event fsnotify.Event) bool {
	path := filepath.Clean(event.Name)
	w.mu.Lock()
	patterns := w.names[filepath.Dir(path)]
	w.mu.Unlock()
	if !slices.ContainsFunc(patterns, func(pattern string) bool {
		matched, _ := filepath.Match(pattern, filepath.Base(path))
		return matched
	}) {
		return false
	}
	if event.Op == fsnotify.Write {
		// Traffic through a device is no change to it.
		info, err := os.Stat(path)
		return err == nil && info.Mode().IsRegular()
	}
	return true
}

// Close ends the watch, and waits for its goroutine.
func (w *Watcher) Close() error {
	err := w.notify.Close()
	w.done.Wait()
	return err
}
