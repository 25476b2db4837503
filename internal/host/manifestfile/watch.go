package manifestfile

import (
	"context"
	"path/filepath"
	"time"

	"berth.io/berth/internal/base/fswatch"
)

const (
	// settle is how long a directory must be quiet before it is read.
	settle = 200 * time.Millisecond
	// Absence is how long an object must be missing before it is deleted. An editor
	// that saves by renaming takes far less.
	Absence = 5 * time.Second
)

// Watch calls look at once, after each change of the file or directory at an absolute
// path, and at every resync, until ctx ends. While look reports that it has something
// to wait for, that is every second.
func Watch(ctx context.Context, path string, resync time.Duration, look func() (settled bool)) error {
	watcher, err := fswatch.New()
	if err != nil {
		return err
	}
	defer watcher.Close()
	var done <-chan struct{} // The first look comes even if ctx has ended.
	for due := time.After(0); ; {
		select {
		case <-done:
			return nil
		case <-watcher.Changed():
			due = time.After(settle)
		case <-due:
			pause := resync
			if watched := watcher.Follow(fswatch.Literal(path), filepath.Join(fswatch.Literal(path), "*")) == nil; !look() || !watched {
				pause = time.Second
			}
			due, done = time.After(pause), ctx.Done()
		}
	}
}
