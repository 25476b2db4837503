// Package containerd runs the machine's containerd binary as a private CRI
// runtime: its own configuration, socket, images and mount namespace, all under
// one directory. It never touches another containerd, nor cgroups unless it is told to.
package containerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/iptables"
	"berth.io/berth/internal/host/namespace"
	"berth.io/berth/internal/host/pidfd"
)

const (
	startTimeout = 2 * time.Minute
	stopTimeout  = 15 * time.Second
)

// Config says where and how to run containerd.
type Config struct {
	// Dir holds everything. It is absolute and free of symbolic links.
	Dir     string
	Network Network
	// Subnet is the bridge's. The default is a /24 of 10.213.0.0/16, chosen by Dir.
	Subnet netip.Prefix
	// CNIConfig is the directory for the Machine network.
	CNIConfig string
	// Cgroups puts containers in cgroups, which needs cgroup v2. It must not change while any run.
	Cgroups bool
	// Handlers has the OCI runtime for each RuntimeClass handler, by its absolute path.
	// The handlers runc and crun are crun unless they are named here.
	Handlers map[string]string
	Log      *slog.Logger
}

// Daemon is a running containerd. It outlives a crash of this process, and so
// do its containers.
type Daemon struct {
	Config
	process *pidfd.Process
	// leavingBridge says that the Machine network was asked for, and waits for the pods that are on the bridge.
	leavingBridge atomic.Bool
}

// Start adopts the containerd that serves cfg.Dir if it runs as cfg says, or else
// starts one, and returns once it can run pods. Running containers go on either way.
func Start(ctx context.Context, cfg Config) (*Daemon, error) {
	d := &Daemon{Config: cfg}
	if err := namespace.Share(d.Dir); err != nil {
		return nil, err
	}
	if err := d.forgetEarlierBoot(); err != nil {
		return nil, errors.Join(err, namespace.Unshare(d.Dir))
	}
	d.releaseStaleLeases(ctx)
	d.chooseNetwork()
	err := d.configure(ctx)
	if err == nil {
		err = d.readdressBridge()
	}
	if err == nil {
		err = d.allowForwarding(ctx)
	}
	if err == nil {
		err = d.ensureRunning(ctx)
	}
	if err == nil {
		err = d.ensureSandboxImage(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, d.Stop())
	}
	return d, nil
}

// InUse reports whether containers, or a containerd, are running from dir.
func InUse(ctx context.Context, dir string) bool {
	return socket.Live(ctx, (&Daemon{Config: Config{Dir: dir}}).ownSocket()) || HasPods(ctx, dir)
}

// HasPods reports whether sandboxes or containers are running from dir.
func HasPods(ctx context.Context, dir string) bool {
	shims, _ := os.ReadDir(filepath.Join(dir, "s")) // It is missing until the first pod.
	return slices.ContainsFunc(shims, func(shim os.DirEntry) bool { return socket.Live(ctx, filepath.Join(dir, "s", shim.Name())) })
}

func (d *Daemon) logPath() string { return filepath.Join(d.Dir, "containerd.log") }

// Supervise restarts containerd whenever it dies, until ctx ends.
func (d *Daemon) Supervise(ctx context.Context) {
	for d.watch(ctx) == nil {
		d.Log.Warn("containerd died; restarting it", "log", d.logPath())
		var failures logonce.Filter
		for pause := 100 * time.Millisecond; ; pause = min(2*pause, 10*time.Second) {
			if async.Sleep(ctx, pause) != nil {
				return
			}
			err := d.ensureRunning(ctx)
			if err == nil {
				break
			}
			if ctx.Err() == nil && failures.Fresh(err) {
				d.Log.Error("cannot restart containerd", "error", err)
			}
		}
	}
}

// Stop ends containerd, after Supervise has returned, and removes its mount and
// bridge. Containers that are still running go on, with their network, and Stop then fails.
func (d *Daemon) Stop() error {
	if d.process != nil {
		defer d.process.Close()
		d.terminate()
	}
	if err := d.endOrphans(); err != nil {
		return err
	}
	d.releaseStaleLeases(context.Background())
	if err := namespace.Unshare(d.Dir); err != nil {
		return err
	}
	return errors.Join(d.removeBridge(), iptables.Remove(context.Background(), d.forwardRules()...))
}

// end terminates the containerd with that id, which need not have been adopted.
func (d *Daemon) end(pid int) error {
	process, err := pidfd.Open(pid)
	if errors.Is(err, unix.ESRCH) {
		return nil
	} else if err != nil {
		return fmt.Errorf("stop containerd: %w", err)
	}
	d.follow(process)
	d.terminate()
	if _, running := d.runningPID(); running {
		return errors.New("containerd does not stop")
	}
	return nil
}

func (d *Daemon) follow(process *pidfd.Process) {
	if d.process != nil {
		_ = d.process.Close()
	}
	d.process = process
}

// terminate ends containerd, and none of its containers.
func (d *Daemon) terminate() {
	for _, sig := range []unix.Signal{unix.SIGTERM, unix.SIGKILL} {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		err := errors.Join(d.process.Signal(sig), d.process.Wait(ctx))
		cancel()
		if err == nil {
			break
		}
		d.Log.Warn("containerd does not stop", "signal", sig, "error", err)
	}
}

func (d *Daemon) ensureRunning(ctx context.Context) error {
	pid, adopted := d.runningPID()
	if !adopted {
		err := errors.Join(files.Remove(d.Socket()), d.checkDatabases())
		if err == nil {
			err = d.restoreStatuses()
		}
		if err == nil {
			pid, err = d.launch()
		}
		if err != nil {
			return fmt.Errorf("start containerd: %w", err)
		}
	}
	process, err := pidfd.Open(pid)
	if err != nil {
		return fmt.Errorf("containerd ended at once: %s", d.lastLogLine())
	}
	d.follow(process)
	if err = d.awaitReady(ctx); err != nil && adopted {
		return cmp.Or(d.checkDatabases(), err)
	}
	return err
}

// awaitReady returns once the CRI service reports both runtime and network ready.
func (d *Daemon) awaitReady(ctx context.Context) error {
	conn, err := socket.GRPC(d.ownSocket())
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for {
		client := runtimeapi.NewRuntimeServiceClient(conn)
		err := d.ready(ctx, client)
		if err == nil {
			return d.offerIfComplete(ctx, client)
		}
		pause, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		died := d.process.Wait(pause) == nil
		cancel()
		switch {
		case died:
			return fmt.Errorf("containerd ended while starting: %s", d.lastLogLine())
		case ctx.Err() != nil:
			return fmt.Errorf("containerd is not ready (see %s): %w", d.logPath(), errors.Join(ctx.Err(), err))
		}
	}
}

func (d *Daemon) ready(ctx context.Context, client runtimeapi.RuntimeServiceClient) error {
	reply, err := client.Status(ctx, &runtimeapi.StatusRequest{})
	if err != nil {
		return err
	}
	for _, c := range reply.GetStatus().GetConditions() {
		if (c.Type == runtimeapi.RuntimeReady || c.Type == runtimeapi.NetworkReady && d.Network != Machine) && !c.Status {
			return errors.New(c.Message)
		}
	}
	return nil
}

// forgetEarlierBoot drops what containerd expects a reboot to clear.
func (d *Daemon) forgetEarlierBoot() error {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	marker := filepath.Join(d.Dir, "boot_id")
	if last, _ := os.ReadFile(marker); string(last) == string(boot) {
		return nil
	}
	for _, name := range []string{"state", "s", "crun", "addresses"} {
		path := filepath.Join(d.Dir, name)
		if mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(path)); err != nil || len(mounts) > 0 {
			// Only the marker was lost: containers of this boot are running.
			return errors.Join(err, os.WriteFile(marker, boot, 0o600))
		}
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	if err := d.removeTornRecords(cniState); err != nil {
		d.Log.Warn("a pod that ran before the boot may not start again", "error", err)
	}
	return os.WriteFile(marker, boot, 0o600)
}
