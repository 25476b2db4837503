//go:build root

package deviceplugin_test

import (
	"errors"
	"io/fs"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/stubkubelet"
)

const fuse = "berth.io/fuse"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newFuse(t *testing.T, number int, dir string) *deviceplugin.FuseDevicePlugin {
	plugin := deviceplugin.NewFuseDevicePlugin(number, deviceplugin.WithPluginDirectory(dir), deviceplugin.WithLogger(slog.New(slog.DiscardHandler)))
	t.Cleanup(func() { check(t, plugin.Stop()) })
	return plugin.(*deviceplugin.FuseDevicePlugin)
}

func fuseSocket(dir string) string {
	return filepath.Join(dir, filepath.Base(deviceplugin.FuseServerSock))
}

func TestFuseGivesAContainerTheDeviceOnce(t *testing.T) {
	dir := filepath.Join(t.TempDir(), strings.Repeat("a long name ", 12))
	kubelet := stubkubelet.Start(t, dir)
	check(t, newFuse(t, 5000, dir).Serve())
	if n := kubelet.Registrations(); n != 1 {
		t.Fatalf("Serve returned after %d registrations", n)
	}
	ids := kubelet.Await(fuse, 5000, 0)
	got, err := kubelet.Allocate(fuse, ids[:3]...)
	check(t, err)
	if len(got.Devices) != 1 || got.Devices[0].HostPath != "/dev/fuse" || got.Devices[0].ContainerPath != "/dev/fuse" {
		t.Errorf("got %v", got)
	}
	if _, err := kubelet.Allocate(fuse, "fuse-5000"); status.Code(err) != codes.NotFound {
		t.Errorf("an unknown ID gave %v", err)
	}
}

func TestFuseRegistersOnceWithEachKubelet(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "not", "yet")
	check(t, newFuse(t, 2, dir).Serve())
	for round := range 30 {
		kubelet := stubkubelet.Start(t, dir)
		kubelet.Await(fuse, 2, 0)
		kubelet.Stop()
		if n := kubelet.Registrations(); n != 1 {
			t.Fatalf("round %d: registered %d times", round, n)
		}
		switch round % 3 {
		case 1:
			check(t, os.Remove(fuseSocket(dir)))
		case 2:
			check(t, os.Rename(dir, t.TempDir()+"/old"))
		}
	}
}

func TestFuseReturnsWhenOnlyItsSocketIsDeleted(t *testing.T) {
	dir := t.TempDir()
	kubelet := stubkubelet.Start(t, dir)
	check(t, newFuse(t, 2, dir).Serve())
	check(t, os.Remove(fuseSocket(dir)))
	testbed.Eventually(t, func() error {
		if kubelet.Registrations() < 2 {
			return errors.New("not registered again")
		}
		return nil
	})
	kubelet.Await(fuse, 2, 0)
}

func TestTheSurvivorOfTwoFusePluginsServes(t *testing.T) {
	dir := t.TempDir()
	kubelet := stubkubelet.Start(t, dir)
	old := newFuse(t, 1, dir)
	check(t, old.Serve())
	check(t, newFuse(t, 2, dir).Serve())
	check(t, old.Stop())
	kubelet.Await(fuse, 2, 0)
}

func TestFuseStopsTwiceAndServesAgain(t *testing.T) {
	dir := t.TempDir()
	kubelet := stubkubelet.Start(t, dir)
	plugin := newFuse(t, 1, dir)
	for range 2 {
		check(t, plugin.Serve())
		kubelet.Await(fuse, 1, 0)
		check(t, errors.Join(plugin.Stop(), plugin.Stop()))
		kubelet.AwaitGone(fuse)
		if _, err := os.Lstat(fuseSocket(dir)); !errors.Is(err, fs.ErrNotExist) {
			t.Fatalf("the socket is still there: %v", err)
		}
	}
}

func TestFuseCanBeStartedAndRegisteredByHand(t *testing.T) {
	dir := t.TempDir()
	kubelet := stubkubelet.Start(t, dir)
	plugin := newFuse(t, 3, dir)
	check(t, plugin.Start())
	check(t, plugin.Register(filepath.Join(dir, "kubelet.sock"), "example.com/fuse"))
	ids := kubelet.Await("example.com/fuse", 3, 0)
	got, err := plugin.GetPreferredAllocation(t.Context(), &pluginapi.PreferredAllocationRequest{
		ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{{AvailableDeviceIDs: ids, MustIncludeDeviceIDs: ids[2:], AllocationSize: 2}},
	})
	check(t, err)
	if preferred := got.ContainerResponses[0].DeviceIDs; !slices.Equal(preferred, []string{ids[2], ids[0]}) {
		t.Errorf("preferred %v", preferred)
	}
}

func TestServeReportsAKubeletThatRefuses(t *testing.T) {
	dir := t.TempDir()
	listener, err := socket.Listen(filepath.Join(dir, "kubelet.sock"))
	check(t, err)
	rpc, served := grpc.NewServer(), make(chan error)
	go func() { served <- rpc.Serve(listener) }()
	defer func() { rpc.Stop(); <-served }()
	if err := newFuse(t, 1, dir).Serve(); status.Code(err) != codes.Unimplemented {
		t.Errorf("got %v", err)
	}
	if socket.Live(t.Context(), fuseSocket(dir)) {
		t.Error("the plugin is still listening")
	}
}

func TestFuseRefusesCountsThatAKubeletCannotList(t *testing.T) {
	for _, number := range []int{-1, 0, 165_593, math.MaxInt} {
		if err := newFuse(t, number, t.TempDir()).Serve(); err == nil || !strings.Contains(err.Error(), "from 1 to 165592") {
			t.Errorf("%d: got %v", number, err)
		}
	}
}

func TestFuseIsUnhealthyWhileTheHostLacksIt(t *testing.T) {
	check(t, unix.Mount("tmpfs", "/dev", "tmpfs", 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount("/dev", unix.MNT_DETACH)) })
	const most = 165_592
	dir := t.TempDir()
	kubelet := stubkubelet.Start(t, dir)
	check(t, newFuse(t, most, dir).Serve())
	kubelet.Await(fuse, 0, most)
	if _, err := kubelet.Allocate(fuse, "fuse-0"); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("allocating a missing device gave %v", err)
	}
	check(t, unix.Mknod("/dev/fuse", unix.S_IFCHR|0o600, int(unix.Mkdev(10, 229))))
	kubelet.Await(fuse, most, 0)
}
