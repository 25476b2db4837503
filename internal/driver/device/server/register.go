package server

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/socket"
)

const (
	kubeletSocket   = "kubelet.sock"
	registerTimeout = 10 * time.Second
	// A kubelet's socket exists a moment before it accepts, and no event marks
	// the difference, so the first retry is quick.
	firstRetry = 2 * time.Millisecond
	lastRetry  = 30 * time.Second
	// startRetry bounds the pauses with which Serve rides out a kubelet that is
	// clearing its directory, or has yet to notice that our predecessor is gone.
	startRetry = time.Second
)

// Register tells the kubelet listening at kubeletEndpoint, once, that this
// server's socket offers resourceName.
func (s *Server) Register(ctx context.Context, kubeletEndpoint, resourceName string) error {
	return s.register(ctx, strings.TrimPrefix(kubeletEndpoint, "unix://"), kubeletEndpoint, resourceName)
}

// register dials path, which errors call kubeletEndpoint.
func (s *Server) register(ctx context.Context, path, kubeletEndpoint, resourceName string) error {
	conn, err := socket.GRPC(path)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	_, err = pluginapi.NewRegistrationClient(conn).Register(ctx, &pluginapi.RegisterRequest{
		Version:      pluginapi.Version,
		Endpoint:     s.socketName(),
		ResourceName: resourceName,
		Options:      s.options(),
	})
	if err != nil {
		return fmt.Errorf("register with the kubelet at %s: %w", kubeletEndpoint, err)
	}
	return nil
}

// keeper keeps a server listening and registered while kubelets come and go.
type keeper struct {
	server  *Server
	watcher *fsnotify.Watcher
	// kubelet is the socket that we are registered with, or nil. Holding it open
	// keeps its inode number from passing to the next kubelet's socket.
	kubelet *os.File
	// halt ends the goroutine that runs the keeper, and waits for it.
	halt func()
}

func startKeeper(s *Server) (*keeper, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("watch %s: %w", s.config.Dir, err)
	}
	ctx, k := context.Background(), &keeper{server: s, watcher: watcher, halt: func() {}}
	for pause := firstRetry; ; pause *= 2 {
		if err = k.reconcile(ctx); err == nil || unanswered(err) {
			break
		}
		if pause > startRetry {
			return nil, errors.Join(err, k.stop())
		}
		time.Sleep(pause)
	}
	if k.kubelet == nil {
		s.log.Debug("Waiting for a kubelet", "directory", s.config.Dir)
	}
	k.halt = async.Start(ctx, func(ctx context.Context) { k.run(ctx, err) })
	return k, nil
}

// unanswered tells a kubelet that is down from one that refuses.
func unanswered(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.DeadlineExceeded
}

func (k *keeper) stop() error {
	k.halt()
	k.forgetKubelet()
	return k.watcher.Close()
}

// run reconciles at each event, and on a timer only while the last try failed.
func (k *keeper) run(ctx context.Context, failure error) {
	pause, reported := firstRetry, false
	for {
		var retry <-chan time.Time
		if failure != nil {
			retry = time.After(pause)
		}
		select {
		case <-ctx.Done():
			return
		case event := <-k.watcher.Events:
			name := filepath.Base(event.Name)
			if name == kubeletSocket {
				pause = firstRetry
			} else if name != k.server.socketName() && event.Name != filepath.Clean(k.server.config.Dir) {
				continue
			}
		case <-k.watcher.Errors: // Events were lost, and reconcile needs none.
		case <-retry:
			pause = min(2*pause, lastRetry)
		}
		switch failure = k.reconcile(ctx); {
		case failure == nil:
			pause, reported = firstRetry, false
		case pause > startRetry && !reported && ctx.Err() == nil:
			k.server.log.Warn("Cannot offer the resource yet; retrying", "error", failure)
			reported = true
		}
	}
}

// reconcile listens and registers, unless the directory shows that it need not.
func (k *keeper) reconcile(ctx context.Context) error {
	s := k.server
	if err := os.MkdirAll(s.config.Dir, 0o750); err != nil {
		return err
	}
	// The watch comes before the look, and is renewed in case the directory is new.
	if err := k.watcher.Add(s.config.Dir); err != nil {
		return fmt.Errorf("watch %s: %w", s.config.Dir, err)
	}
	// A kubelet removes the plugins' sockets before it makes its own, so that one is looked at first.
	kubelet, err := os.OpenFile(filepath.Join(s.config.Dir, kubeletSocket), unix.O_PATH, 0)
	if errors.Is(err, fs.ErrNotExist) {
		k.forgetKubelet()
		return k.keepListening(ctx)
	}
	if err != nil {
		return err
	}
	if err := k.keepListening(ctx); err != nil {
		return errors.Join(err, kubelet.Close())
	}
	return k.register(ctx, kubelet)
}

func (k *keeper) keepListening(ctx context.Context) error {
	s := k.server
	file, err := os.Lstat(s.socketPath())
	if err == nil && s.endpoint != nil && os.SameFile(file, s.endpoint.file) {
		return nil
	}
	k.forgetKubelet()
	if err == nil && s.endpoint != nil && socket.Live(ctx, s.socketPath()) {
		// Taking the socket back from a successor would start a fight without end.
		return fmt.Errorf("another process has taken over %s", s.socketPath())
	}
	return s.listen()
}

// register keeps or closes the kubelet's socket file.
func (k *keeper) register(ctx context.Context, kubelet *os.File) error {
	s := k.server
	if k.kubelet != nil && sameFile(k.kubelet, kubelet) {
		return kubelet.Close()
	}
	k.forgetKubelet()
	// The path may lead to a newer kubelet by now. Registering with that one unawares would
	// be followed by a second registration, after which upstream never notices that we have gone.
	opened := fmt.Sprint("/proc/self/fd/", kubelet.Fd())
	if err := s.register(ctx, opened, kubelet.Name(), s.config.Resource); err != nil {
		_ = kubelet.Close()
		// Once upstream's kubelet has said this of a socket, it says so until it restarts.
		// It takes only a registration that timed out here, and was repeated.
		if strings.Contains(err.Error(), "already connected") {
			s.stopListening()
			s.spare.Store(new(SocketName(s.config.Resource + "-" + rand.Text())))
		}
		return err
	}
	k.kubelet = kubelet
	s.log.Debug("Registered with the kubelet")
	return nil
}

func (k *keeper) forgetKubelet() {
	if k.kubelet != nil {
		_ = k.kubelet.Close()
		k.kubelet = nil
	}
}

func sameFile(a, b *os.File) bool {
	infoA, errA := a.Stat()
	infoB, errB := b.Stat()
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
