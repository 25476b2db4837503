package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet"
)

func TestAServiceOutlastsWhatNeedsItInOrderToStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		var stopped []string
		part := func(name string, takes time.Duration) func(context.Context) error {
			return func(ctx context.Context) error {
				<-ctx.Done()
				time.Sleep(takes)
				stopped = append(stopped, name)
				return nil
			}
		}
		testbed.Check(t, beneath(ctx, part("agent", 0), part("kubelet", time.Hour)))
		testbed.WantEqual(t, "the order", stopped, []string{"kubelet", "agent"})
	})
}

func TestAServiceThatFailsStopsWhatIsAboveItAndBothErrorsAreKept(t *testing.T) {
	err := beneath(t.Context(),
		func(context.Context) error { return errors.New("the agent failed") },
		func(ctx context.Context) error { <-ctx.Done(); return errors.New("a volume is still mounted") })
	testbed.WantError(t, err, "a volume is still mounted\nthe agent failed")
}

func TestAStartGoesOnAfterASignalOnlyIfPodsMayBeRunning(t *testing.T) {
	for runtime, want := range map[string]time.Duration{"": 0, "given.sock": time.Minute} {
		root := t.TempDir()
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			starting, started := Runtime{Socket: runtime}.Starting(ctx, root)
			defer started()
			time.Sleep(time.Hour)
			signalled := time.Now()
			testbed.Check(t, starting.Err())
			cancel()
			<-starting.Done()
			testbed.WantEqual(t, "its patience", time.Since(signalled), want)
		})
	}
}

func TestANodeDoesNotStartOverALiveKubelet(t *testing.T) {
	dir := t.TempDir()
	listener, err := socket.Listen(kubeletdir.Dir(dir).DevicePluginSocket())
	testbed.Check(t, err)
	defer listener.Close()
	testbed.WantError(t, Stack{Root: t.TempDir(), Kubelet: kubelet.Options{KubeletDir: dir}}.Run(t.Context(), nil), "another kubelet serves")
}

func TestPinningIsRefusedWithoutCgroups(t *testing.T) {
	s := Stack{Root: t.TempDir(), Runtime: Runtime{Resources: kubelet.Resources{LeaveCgroups: true, NUMAPolicy: kubelet.NUMASingleNode}}}
	testbed.WantError(t, s.chooseCgroups(t.Context()), "needs cgroups: --no-cgroups is set")
}

func TestAFullDiskIsKnownInAnotherProgramsWords(t *testing.T) {
	for err, want := range map[error]bool{
		nil: false, syscall.EIO: false, fmt.Errorf("write: %w", syscall.EDQUOT): true,
		errors.New("rpc error: mkdir /x: no space left on device: unknown"): true,
	} {
		testbed.WantEqual(t, fmt.Sprint(err), IsFull(err), want)
	}
}

func TestTheReserveIsRefilledAndKeptWhileThereIsSpace(t *testing.T) {
	root := t.TempDir()
	testbed.Check(t, RefillReserve(root), os.Remove(piece(root, 0)), os.Truncate(piece(root, 1), 0), RefillReserve(root))
	FreeSpace(root, StartPieces)
	paths, err := filepath.Glob(filepath.Join(root, reserveDir, "*"))
	var held int64
	for _, path := range paths {
		var stat syscall.Stat_t
		err = errors.Join(err, syscall.Stat(path, &stat))
		held += stat.Blocks * 512
	}
	if err != nil || held < reservePieces*PieceBytes {
		t.Errorf("the reserve holds %d bytes (%v)", held, err)
	}
}
