package logs

import (
	"context"
	"encoding/binary"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
)

// pollInterval applies only when the kernel has no inotify instance or watch left to give: a user gets 128 instances by default.
const pollInterval = 250 * time.Millisecond

// settle is the least time between two looks, however fast files are written.
const settle = 50 * time.Millisecond

// Rule names files to look at, by a pattern of filepath.Match below some root.
type Rule struct {
	Pattern string
	// Look gets a path below the root.
	Look func(path string)
}

// Watch gives each file that matches a rule to that rule, at first and whenever its
// directory has been written to, until ctx ends. It costs nothing while none is. It uses
// inotify directly, since fsnotify would wake for each write, and polls if the kernel refuses it a watch.
func Watch(ctx context.Context, root string, rules ...Rule) {
	w := &watcher{root: root, rules: rules, dirs: map[int32]string{}, watched: map[string]bool{}}
	if fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err == nil {
		w.fd, w.events = fd, os.NewFile(uintptr(fd), "inotify")
		defer w.events.Close()
		defer context.AfterFunc(ctx, func() { _ = w.events.SetReadDeadline(time.Now()) })()
	}
	for changed := []string{"."}; ; changed = w.next(ctx) {
		for _, dir := range changed {
			w.visit(dir)
		}
		pause := settle
		if w.incomplete {
			pause = pollInterval
		}
		if async.Sleep(ctx, pause) != nil {
			return
		}
	}
}

type watcher struct {
	root   string
	rules  []Rule
	fd     int
	events *os.File
	// dirs has the directory of each watch, and watched the same directories. A watch ends with its first event.
	dirs    map[int32]string
	watched map[string]bool
	// incomplete says that some directory has no watch.
	incomplete bool
}

// visit watches dir, looks at its files, and visits the directories below that have no watch.
func (w *watcher) visit(dir string) {
	const mask = unix.IN_MODIFY | unix.IN_CREATE | unix.IN_ONESHOT | unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK
	if w.events == nil {
		w.incomplete = true
	} else if id, err := unix.InotifyAddWatch(w.fd, filepath.Join(w.root, dir), mask); err == nil {
		w.dirs[int32(id)], w.watched[dir] = dir, true
	} else if ignoreAbsent(err) != nil {
		w.incomplete = true
	}
	entries, _ := os.ReadDir(filepath.Join(w.root, dir)) // It may have gone with its pod.
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		for _, rule := range w.rules {
			if matches, _ := filepath.Match(rule.Pattern, path); matches && entry.Type().IsRegular() {
				rule.Look(path)
			}
		}
		// A container's directory may be a link, which inotify follows too.
		if (entry.IsDir() || entry.Type() == fs.ModeSymlink) && !w.watched[path] && slices.ContainsFunc(w.rules, func(r Rule) bool { return leadsTo(path, r.Pattern) }) {
			w.visit(path)
		}
	}
}

func leadsTo(dir, pattern string) bool {
	parts, depth := strings.Split(pattern, "/"), strings.Count(dir, "/")+1
	if depth >= len(parts) {
		return false
	}
	matches, _ := filepath.Match(strings.Join(parts[:depth], "/"), dir)
	return matches
}

// next waits for directories to change.
func (w *watcher) next(ctx context.Context) (changed []string) {
	everything := func() []string {
		clear(w.dirs)
		clear(w.watched)
		w.incomplete = false
		return []string{"."}
	}
	if w.incomplete {
		return everything()
	}
	buffer := make([]byte, 16<<10)
	n, err := w.events.Read(buffer)
	if err != nil && ctx.Err() == nil {
		return everything()
	}
	for event := buffer[:n]; len(event) >= unix.SizeofInotifyEvent; event = event[unix.SizeofInotifyEvent+binary.NativeEndian.Uint32(event[12:]):] {
		id := int32(binary.NativeEndian.Uint32(event))
		if binary.NativeEndian.Uint32(event[4:])&unix.IN_Q_OVERFLOW != 0 {
			return everything()
		}
		if dir, known := w.dirs[id]; known {
			changed = append(changed, dir)
			delete(w.dirs, id)
			delete(w.watched, dir)
		}
	}
	return changed
}
