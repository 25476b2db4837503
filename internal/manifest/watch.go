package manifest

import (
	"context"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// settle is how long a directory must be quiet before it is read.
	settle = 200 * time.Millisecond
	// Absence is how long an object must be missing before it is deleted. An editor
	// that saves by renaming takes far less.
	Absence = 5 * time.Second
)

// Watch calls look at once, after each change of dir, and at every resync, until
// ctx ends. While look reports that it has something to wait for, that is every second.
func Watch(ctx context.Context, dir string, resync time.Duration, look func() (settled bool)) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return err
	}
	defer watcher.Close()
	for due := time.After(0); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-watcher.Events:
			due = time.After(settle)
		case <-watcher.Errors: // Events were lost, and the next look needs none.
			due = time.After(settle)
		case <-due:
			// Adding it each time follows a directory that was replaced.
			pause := resync
			if watched := watcher.Add(dir) == nil; !look() || !watched {
				pause = time.Second
			}
			due = time.After(pause)
		}
	}
}
