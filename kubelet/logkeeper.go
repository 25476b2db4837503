package kubelet

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/worker"
)

// KeepLogs rotates the logs of the containers that a kubelet has left running. It
// returns once none runs, or another kubelet or KeepLogs has the directory.
func KeepLogs(ctx context.Context, kubeletDir, runtimeEndpoint string, log *slog.Logger) error {
	lock, err := durable.Lock(filepath.Join(kubeletDir, logKeeperLock))
	if errors.Is(err, durable.ErrLocked) {
		return nil
	} else if err != nil {
		return err
	}
	defer lock.Close()
	runtime, err := cri.Dial(runtimeEndpoint, kubeletDir)
	if err != nil {
		return err
	}
	defer runtime.Close()
	defer async.Start(ctx, func(ctx context.Context) { worker.BoundOutput(ctx, kubeletDir, runtime, log) })()

	var pids []int
	for ctx.Err() == nil {
		// The runtime is asked only once the processes that it last named have ended, so it may be down meanwhile.
		if !slices.ContainsFunc(pids, func(pid int) bool { return pid > 0 && unix.Kill(pid, 0) == nil }) {
			if pids, err = runtime.RunningPIDs(ctx); len(pids) == 0 {
				return err
			}
		}
		time.Sleep(500 * time.Millisecond)
		if socket.Live(ctx, kubeletdir.Dir(kubeletDir).APISocket()) {
			break
		}
	}
	return nil
}

const logKeeperLock = "log-keeper.lock"

// standByLogKeeper starts a shell that waits for this kubelet to end, in whatever way, and
// then becomes Options.LogKeeper. It holds this program open, which an upgrade may replace.
func (k *Kubelet) standByLogKeeper() (release func(needed bool), err error) {
	// The lock is made now, since the disk may be full by then.
	if err := os.WriteFile(filepath.Join(k.options.KubeletDir, logKeeperLock), nil, 0o600); err != nil {
		return nil, err
	}
	program, err := os.Open("/proc/self/exe")
	if err != nil {
		return nil, err
	}
	defer program.Close()
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	ended, alive, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer ended.Close()
	argv := slices.Concat([]string{"sh", "-c", `read -r _; exec /proc/self/fd/3 "$@"`, "berth"}, k.options.LogKeeper, []string{k.options.KubeletDir, k.options.RuntimeEndpoint})
	shell, err := os.StartProcess("/bin/sh", argv, &os.ProcAttr{
		Dir: "/", Env: []string{}, Files: []*os.File{ended, null, null, program}, Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return nil, errors.Join(err, alive.Close())
	}
	go func() { _, _ = shell.Wait() }() // Reaps it.
	return func(needed bool) {
		if !needed {
			_ = shell.Kill() // It may have been killed already.
		}
		_ = alive.Close() // Nothing was written.
	}, nil
}
