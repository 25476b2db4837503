// Package registry finds the plugins that put a socket in the kubelet's
// registration directory, and introduces each to the handler of its type.
// It never calls a plugin's own service, and never removes a socket.
package registry

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/fsnotify/fsnotify"
)

// Plugin is what a plugin says of itself.
type Plugin struct {
	Name string
	// Socket is where it registered. No two registered plugins share one.
	Socket string
	// Endpoint is the socket of its own service.
	Endpoint string
	Versions []string
}

// Handler takes the plugins of one type. Calls for different sockets overlap.
type Handler interface {
	// Register accepts the plugin, or returns the reason that it is to be told.
	Register(ctx context.Context, plugin Plugin) error
	// Deregister follows each successful Register, once the socket is gone or the watch ends.
	Deregister(plugin Plugin)
}

// Watch registers the plugins under dir with handlers, which are keyed by
// plugin type, until ctx ends. It then deregisters them and returns nil.
func Watch(ctx context.Context, dir string, handlers map[string]Handler, log *slog.Logger) error {
	notify, err := fsnotify.NewWatcher()
	if err != nil {
		return fmt.Errorf("watch %s: %w", dir, err)
	}
	defer notify.Close()
	w := &watch{dir: filepath.Clean(dir), notify: notify, handlers: handlers, log: log, sessions: map[string]*session{}}
	defer w.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for {
		if err := w.scan(ctx); err != nil {
			return fmt.Errorf("watch %s: %w", dir, err)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-notify.Events:
		case err := <-notify.Errors:
			log.Warn("plugin directory events were lost; rescanning", "dir", dir, "error", err)
		}
	}
}

type watch struct {
	dir      string
	notify   *fsnotify.Watcher
	handlers map[string]Handler
	log      *slog.Logger
	sessions map[string]*session
	running  sync.WaitGroup
}

// session is the life of one socket file.
type session struct {
	// file is nil once the socket has gone.
	file  fs.FileInfo
	stop  context.CancelFunc
	ended chan struct{}
}

// scan makes the sessions match the sockets that exist now.
func (w *watch) scan(ctx context.Context) error {
	sockets, err := w.sockets()
	if err != nil {
		return err
	}
	for path, s := range w.sessions {
		if !same(s.file, sockets[path]) {
			s.file = nil
			s.stop()
		}
		select {
		case <-s.ended:
			delete(w.sessions, path)
		default:
		}
	}
	for path, file := range sockets {
		previous := w.sessions[path]
		if previous != nil && previous.file != nil {
			continue
		}
		ctx, stop := context.WithCancel(ctx)
		s := &session{file: file, stop: stop, ended: make(chan struct{})}
		w.sessions[path] = s
		w.running.Go(func() {
			defer close(s.ended)
			if previous != nil {
				<-previous.ended
			}
			w.serve(ctx, path)
		})
	}
	return nil
}

// same compares times too, since a new socket often gets the last one's inode.
func same(a, b fs.FileInfo) bool {
	return a != nil && b != nil && os.SameFile(a, b) && a.ModTime().Equal(b.ModTime())
}

// sockets watches each directory before it lists it, so that no socket is missed.
func (w *watch) sockets() (map[string]fs.FileInfo, error) {
	if err := os.MkdirAll(w.dir, 0o750); err != nil {
		return nil, err
	}
	found := map[string]fs.FileInfo{}
	root := w.dir + "/" // The slash follows a directory that is itself a link.
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case path != root && strings.HasPrefix(entry.Name(), "."):
			if entry.IsDir() {
				return fs.SkipDir
			}
		case entry.IsDir():
			err = w.notify.Add(path)
		default:
			if file, err := os.Stat(path); err == nil && file.Mode().Type() == fs.ModeSocket {
				found[path] = file
			}
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	})
	return found, err
}
