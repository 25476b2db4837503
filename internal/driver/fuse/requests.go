package fuse

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/fuse/caller"
	"berth.io/berth/internal/driver/fuse/mounter"
	"berth.io/berth/internal/driver/fuse/wire"
	"berth.io/berth/internal/host/fusectl"
)

const (
	// A container may make requestBurst requests at once, and requestRate a second after that.
	requestBurst = 100
	requestRate  = 10
	// requestPatience is how long a request may wait for its pod's turn, and then how long it may take.
	requestPatience = 10 * time.Second
)

func (s *Service) serveContainers(ctx context.Context) error {
	path := filepath.Join(s.socketDir(), wire.SocketName)
	listener, err := socket.Listen(path)
	if err != nil {
		return err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	refuseDescriptors(listener)
	if err := os.Chmod(path, 0o666); err != nil {
		return err
	}
	// This keeps connections' serials from changing. Where it fails, so will each mount, and say why.
	if control, err := fusectl.Open(); err == nil {
		defer control.Close()
	}
	var requests sync.WaitGroup
	defer requests.Wait()
	limits := rateLimits{}
	for {
		accepted, err := listener.Accept()
		if err != nil {
			return err
		}
		conn := accepted.(*net.UnixConn)
		// What is done in turn costs little, so that a flood from one container does not delay another.
		process, err := limits.admit(conn)
		requests.Go(func() {
			defer conn.Close()
			if err == nil {
				defer process.Close()
				err = s.delegate(ctx, conn, process)
			}
			// Left unanswered, the stand-in asks the next agent.
			if err != nil && ctx.Err() == nil {
				_ = withDescriptor(conn, func(fd int) error { return wire.Reply(fd, err) }) // The caller may have gone.
			}
		})
	}
}

// refuseDescriptors keeps callers from sending files, the closing of which could wait for their daemons. It needs Linux 6.16.
func refuseDescriptors(listener net.Listener) {
	if conn, ok := listener.(syscall.Conn); ok {
		_ = withDescriptor(conn, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PASSRIGHTS, 0) })
	}
}

func withDescriptor(conn syscall.Conn, use func(fd int) error) (failure error) {
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { failure = use(int(fd)) })
	}
	return errors.Join(err, failure)
}

// rateLimits has one for each mount namespace that has called lately.
type rateLimits map[string]*rate.Limiter

// admit returns the caller, unless it cannot be served or asks too often.
func (l rateLimits) admit(conn *net.UnixConn) (process, error) {
	p, err := peerOf(conn)
	if err != nil {
		return process{}, err
	}
	// A user namespace would also let it make mount namespaces, each with a limit of its own.
	namespace, err := caller.Namespace(p.dir())
	if err = errors.Join(err, caller.CheckUserNamespace(p.dir())); err == nil && !l.allow(namespace, time.Now()) {
		err = fmt.Errorf("the container has passed the limit of %d requests a second", requestRate)
	}
	if err != nil {
		return process{}, errors.Join(err, p.Close())
	}
	return p, nil
}

func (l rateLimits) allow(namespace string, now time.Time) bool {
	if l[namespace] == nil {
		for other, limiter := range l {
			if limiter.TokensAt(now) >= requestBurst {
				delete(l, other)
			}
		}
		l[namespace] = rate.NewLimiter(requestRate, requestBurst)
	}
	return l[namespace].AllowN(now, 1)
}

// delegate hands the connection to a mounter, which reads the request and replies.
func (s *Service) delegate(ctx context.Context, conn *net.UnixConn, p process) (err error) {
	if !s.config.Enabled {
		return errTurnedOff
	}
	job := mounter.Job{Records: s.records, PodsDir: s.podsDir()}
	if job.Container, err = caller.ContainerOf(p.dir(), job.PodsDir); err != nil {
		return err
	}
	if job.User, err = caller.UserOf(p.dir()); err != nil {
		return err
	}
	// In a user namespace that it had entered since, its capabilities would not be ours to honour. It cannot leave one.
	if err := caller.CheckUserNamespace(p.dir()); err != nil {
		return err
	}
	if job.User.UID != p.uid || job.User.GID != p.gid {
		return errors.New("the caller has changed its user since it connected")
	}
	waiting, cancel := context.WithTimeout(ctx, requestPatience)
	defer cancel()
	release, err := s.pods.Lock(waiting, job.Container.Pod)
	if err != nil {
		return errors.New("an earlier request of this pod has not finished")
	}
	ended := func() {
		release()
		async.Wake(s.recorded)
	}
	handed, err := conn.File()
	if err != nil {
		ended()
		return err
	}
	defer handed.Close()
	child, err := startMounter(job, p, ended, handed)
	if err != nil {
		return err
	}
	// The mounter is to be the last to close the connection.
	_, _ = conn.Close(), handed.Close()
	if _, finished := child.await(ctx, requestPatience); !finished {
		s.config.Log.Warn("a FUSE request did not finish", "pod", job.Container.Pod, "container", job.Container.Name)
	}
	return nil
}
