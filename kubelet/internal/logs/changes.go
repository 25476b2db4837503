package logs

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"

	"berth.io/berth/internal/base/files"
)

const pollInterval = 250 * time.Millisecond

// changes waits for a log to change. It polls only when the kernel has no
// inotify instance or watch left to give: a user gets 128 instances by default.
type changes struct {
	notify *fsnotify.Watcher
}

func newChanges() *changes {
	notify, err := fsnotify.NewWatcher()
	if err != nil {
		return &changes{}
	}
	return &changes{notify: notify}
}

func (c *changes) close() {
	if c.notify != nil {
		_ = c.notify.Close() // Nothing depends on it any more.
		c.notify = nil
	}
}

// watch makes the next wait see any later change to the log at path.
func (c *changes) watch(path string) {
	if c.notify != nil && c.watchNearest(filepath.Dir(path)) != nil {
		c.close()
	}
}

// watchNearest watches dir, or the nearest of its ancestors that exists.
func (c *changes) watchNearest(dir string) error {
	err := c.notify.Add(dir)
	if !errors.Is(err, fs.ErrNotExist) || dir == filepath.Dir(dir) {
		return err
	}
	if err := c.watchNearest(filepath.Dir(dir)); err != nil {
		return err
	}
	// It may have appeared before its parent was watched.
	return files.IgnoreMissing(c.notify.Add(dir))
}

// wait returns true when the log may have changed, and false once ctx ends or done is closed.
func (c *changes) wait(ctx context.Context, done <-chan struct{}) bool {
	var events <-chan fsnotify.Event
	var overflows <-chan error
	var poll <-chan time.Time
	if c.notify != nil {
		events, overflows = c.notify.Events, c.notify.Errors
	} else {
		poll = time.After(pollInterval)
	}
	select {
	case <-ctx.Done():
		return false
	case <-done:
		return false
	case <-events:
	case <-overflows:
	case <-poll:
	}
	return true
}
