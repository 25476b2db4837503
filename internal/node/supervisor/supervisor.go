// Package supervisor runs a node's container runtime, agent and kubelet in one
// process, and takes them down in the order that lets each finish. It never
// knows where pods come from.
package supervisor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/host/imagearchive"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/kubeletdir/takeover"
	"berth.io/berth/internal/host/namespace"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/internal/storage"
	"berth.io/berth/kubelet"
)

// ErrDetach is the cause with which to end Run's context to leave pods and containerd
// running for the next berth to adopt.
var ErrDetach = errors.New("leaving the pods running")

// Detached reports whether ErrDetach has ended ctx.
func Detached(ctx context.Context) bool { return errors.Is(context.Cause(ctx), ErrDetach) }

// Runtime says which container runtime a node uses, and how much of the machine its pods get.
type Runtime struct {
	Resources kubelet.Resources
	// Socket is that of a CRI runtime which is running already. If it is empty,
	// berth runs containerd, and the fields below apply.
	Socket string
	containerd.Config
	ImageArchives []string
	// LogKeeper is kubelet.Options's, for any runtime.
	LogKeeper []string
	// Hurry, once it is closed, makes the node's stop kill the pods, and wait for nothing that uses their volumes.
	Hurry <-chan struct{}
}

// Stack is the parts of one node.
type Stack struct {
	Root    string
	Runtime Runtime
	// Agent serves the kubelet until its context ends.
	Agent func(context.Context) error
	// Kubelet's RuntimeEndpoint, Resources and StopPodsOnExit are set by Run.
	Kubelet kubelet.Options
	// KubeletStopped, if set, is called once the kubelet has returned.
	KubeletStopped func()
	Log            *slog.Logger
}

// RuntimeDir returns the directory of the containerd that berth runs for a root.
func RuntimeDir(root string) string { return filepath.Join(root, "containerd") }

// Run runs the node while body does. It then stops the pods gracefully, unmounts
// their volumes and stops containerd. The context of body ends with ctx, or when
// a part of the node fails. A node that found pods running leaves them so if it
// fails, and its error then wraps ErrDetach.
func (s Stack) Run(ctx context.Context, body func(context.Context) error) (err error) {
	dir := s.Kubelet.KubeletDir
	if socket.Live(ctx, kubeletdir.Dir(dir).DevicePluginSocket()) {
		return fmt.Errorf("another kubelet serves %s; use another --kubelet-dir", dir)
	}
	if err := takeover.Check(ctx, kubeletdir.Dir(dir)); err != nil {
		return err
	}
	if err := s.chooseCgroups(ctx); err != nil {
		return err
	}
	adopted := s.Runtime.Socket == "" && containerd.InUse(ctx, RuntimeDir(s.Root))
	var stopAsked atomic.Bool
	leave := func() bool { return Detached(ctx) || adopted && !stopAsked.Load() }
	s.Kubelet.StopPodsOnExit = func() bool { return !leave() }
	unlessDetached := func(undo func() error) {
		if !leave() {
			err = errors.Join(err, undo())
		}
	}
	defer func() {
		if err != nil && leave() {
			err = fmt.Errorf("%w; %w", err, ErrDetach)
		}
	}()
	runBody := func(parts context.Context) error {
		defer func() { stopAsked.Store(ctx.Err() != nil || parts.Err() == nil) }()
		return body(parts)
	}
	defer unlessDetached(func() error { return storage.RemoveGuards(s.Root, dir) })
	starting, started := s.Runtime.Starting(ctx, s.Root)
	defer started()
	if err := namespace.Share(dir); err != nil {
		return err
	}
	defer unlessDetached(func() error { return namespace.Unshare(dir) })
	defer unlessDetached(func() error { return dra.UnmountAll(dir) })
	if s.Kubelet.RuntimeEndpoint = s.Runtime.Socket; s.Runtime.Socket != "" {
		return s.runParts(ctx, runBody)
	}

	s.Log.Info("starting containerd")
	s.Runtime.Dir, s.Runtime.Log = RuntimeDir(s.Root), s.Log
	daemon, err := containerd.Start(starting, s.Runtime.Config)
	if err != nil {
		return err
	}
	defer unlessDetached(daemon.Stop)
	if err := daemon.RemoveFormerSandboxes(starting, dir); err != nil {
		s.Log.Warn("a pod may be unable to start", "error", err)
	}
	for _, archive := range s.Runtime.ImageArchives {
		s.Log.Info("loading images", "archive", archive)
		if err := daemon.Import(starting, archive); err != nil {
			return err
		}
		// An archive that only containerd can read loses nothing, unless its image was also pulled.
		names, _ := imagearchive.Names(archive)
		s.Kubelet.Pressure.KeepImages = append(s.Kubelet.Pressure.KeepImages, names...)
	}
	s.Kubelet.Pressure.ImageDir = s.Runtime.Dir
	s.Kubelet.RuntimeEndpoint, s.Kubelet.NetworkClosed = daemon.Socket(), daemon.NetworkClosed
	supervise := func(ctx context.Context) error { s.Runtime.supervise(ctx, daemon); return nil }
	return beneath(ctx, supervise, func(ctx context.Context) error { return s.runParts(ctx, runBody) })
}

func (s Stack) runParts(ctx context.Context, body func(context.Context) error) error {
	runKubelet := func(ctx context.Context) error {
		if s.KubeletStopped != nil {
			defer s.KubeletStopped()
		}
		starting, started := patient(ctx)
		defer started()
		s.Kubelet.LogKeeper = s.Runtime.LogKeeper
		k, err := kubelet.New(starting, s.Kubelet)
		if err != nil {
			return err
		}
		defer s.Runtime.whenHurried(k.Hurry)()
		return k.Run(ctx)
	}
	return beneath(ctx, s.Agent, func(ctx context.Context) error { return beneath(ctx, runKubelet, body) })
}

// beneath runs service until above has returned, even if ctx ends before that,
// since above needs it in order to stop. If service ends first, so does above's context.
func beneath(ctx context.Context, service, above func(context.Context) error) error {
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	ctx, fail := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() {
		defer fail()
		ended <- service(serving)
	}()
	err := above(ctx)
	stop()
	return errors.Join(err, <-ended)
}

// withoutCgroups says why the node's pods get no cgroups from berth. A containerd
// that has pods running stays as it was started.
func (r Runtime) withoutCgroups(ctx context.Context, root string) error {
	switch dir := RuntimeDir(root); {
	case r.Socket == "" && containerd.HasPods(ctx, dir) && containerd.HasCgroups(dir):
		return nil
	case r.Resources.LeaveCgroups:
		return errors.New("--no-cgroups is set")
	case cgroup.Usable() == nil && r.Socket == "" && containerd.HasPods(ctx, dir):
		return errors.New("containerd was started without them; stop the node and start it again")
	}
	return cgroup.Usable()
}

// Unfenced reports whether containers will run with no device cgroup.
func (r Runtime) Unfenced(ctx context.Context, root string) bool {
	return r.Socket == "" && r.withoutCgroups(ctx, root) != nil
}

// chooseCgroups makes the kubelet and containerd agree on whether pods have cgroups.
func (s *Stack) chooseCgroups(ctx context.Context) error {
	why := s.Runtime.withoutCgroups(ctx, s.Root)
	s.Kubelet.Resources = s.Runtime.Resources
	s.Runtime.Cgroups, s.Kubelet.Resources.LeaveCgroups = why == nil, why != nil
	switch policy := s.Runtime.Resources.NUMAPolicy; {
	case why != nil && policy != "" && policy != kubelet.NUMANone:
		return fmt.Errorf("--numa-policy %s needs cgroups: %w", policy, why)
	case why != nil:
		s.Log.Info("leaving cgroups alone, so no CPU or memory limit is enforced", "because", why)
	case s.Runtime.Resources.LeaveCgroups:
		s.Log.Warn("--no-cgroups is not in effect, because running pods are in cgroups; stop the node and start it again")
		fallthrough
	default:
		// containerd inherits this, and gives no container a lower score than its own.
		if err := os.WriteFile("/proc/self/oom_score_adj", []byte("-999"), 0); err != nil {
			s.Log.Warn("berth and Guaranteed pods are not spared when the machine runs out of memory", "error", err)
		}
	}
	return nil
}

// Abandon is for a process that is about to exit while its Run has not returned. It kills
// the containers of berth's own containerd, and leaves nothing mounted. The containers
// of another runtime are not berth's to kill, so their volumes stay while any runs.
func (r Runtime) Abandon(root, kubeletDir string) (err error) {
	if r.Socket == "" {
		err = containerd.Kill(RuntimeDir(root))
	} else if paths, err := teardown.Abandoned(kubeletDir); len(paths) == 0 {
		return err
	}
	return errors.Join(err, DetachAll(kubeletDir))
}

// supervise restarts containerd no longer once the stop is hurried, or it would undo Abandon.
func (r Runtime) supervise(ctx context.Context, daemon *containerd.Daemon) {
	supervising, stop := context.WithCancel(ctx)
	defer stop()
	defer r.whenHurried(stop)()
	daemon.Supervise(supervising)
	<-ctx.Done()
}

// whenHurried calls do once Hurry is closed, unless stop is called first.
func (r Runtime) whenHurried(do func()) (stop func()) {
	return async.Start(context.Background(), func(ctx context.Context) {
		select {
		case <-r.Hurry:
			do()
		case <-ctx.Done():
		}
	})
}

// DetachAll takes away the mounts of all the pods and plugins of a kubelet's directory.
func DetachAll(kubeletDir string) error {
	return errors.Join(
		teardown.DetachBelow(filepath.Join(kubeletDir, "pods")),
		teardown.DetachBelow(filepath.Join(kubeletDir, "plugins")),
		namespace.Unshare(kubeletDir),
	)
}

// startPatience is how long a start goes on after it is told to stop.
const startPatience = time.Minute

// Starting returns the context for the steps before the kubelet runs. Only that can
// stop the pods of an earlier berth, so if there may be any, it outlasts ctx.
func (r Runtime) Starting(ctx context.Context, root string) (context.Context, context.CancelFunc) {
	if r.Socket == "" && !containerd.InUse(ctx, RuntimeDir(root)) {
		return context.WithCancel(ctx)
	}
	return patient(ctx)
}

// patient returns a context that ends startPatience after ctx.
func patient(ctx context.Context) (context.Context, context.CancelFunc) {
	return async.Outlast(ctx, func(longer context.Context) { _ = async.Sleep(longer, startPatience) })
}
