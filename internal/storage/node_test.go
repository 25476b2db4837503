//go:build root

package storage_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest/wire"
)

const (
	diskBytes = 16 * units.Mi
	plugin    = v1alpha1.DoorDevicePlugin
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(victimVariable); dir != "" {
		victim(dir, os.Args[1:])
	}
	testbed.Main(m)
}

// node is an open Engine, which runs only if the test says so.
type node struct {
	*storage.Engine
	t      *testing.T
	dir    string
	config storage.Config
	halt   func()
}

func configIn(dir string) storage.Config {
	return storage.Config{
		Root: filepath.Join(dir, "root"), KubeletDir: filepath.Join(dir, "kubelet"), Log: slog.New(slog.DiscardHandler), NoDeviceMapper: !wire.InGuest(),
	}
}

func newNode(t *testing.T, pools ...v1alpha1.Pool) *node {
	t.Helper()
	n := &node{t: t, dir: t.TempDir()}
	n.config = configIn(n.dir)
	check(t, os.MkdirAll(filepath.Join(n.config.KubeletDir, "device-plugins"), 0o700))
	n.open()
	t.Cleanup(func() {
		n.close()
		n.wantSound()
	})
	n.setPools(pools...)
	return n
}

func (n *node) open() {
	n.t.Helper()
	core, err := storage.Open(n.t.Context(), n.config)
	check(n.t, err)
	n.Engine, n.halt = core, func() {}
}

func (n *node) run() {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- n.Run(ctx) }()
	n.halt = func() {
		cancel()
		check(n.t, <-done)
	}
}

func (n *node) close() {
	if n.Engine != nil {
		n.halt()
		check(n.t, n.Close())
		n.Engine = nil
	}
}

func (n *node) findings() []model.Finding {
	return must(must(storage.Look(context.Background(), n.config)).Check(context.Background()))
}

func (n *node) wantSound() {
	n.t.Helper()
	if findings := n.findings(); len(findings) > 0 {
		n.t.Errorf("check finds %v", findings)
	}
}

func (n *node) setPools(pools ...v1alpha1.Pool) {
	n.t.Helper()
	check(n.t, n.SetPools(n.t.Context(), pools))
}

func (n *node) ledgerPath() string { return filepath.Join(n.config.Root, "storage", "ledger.db") }

func filePool(name, dir, size string) v1alpha1.Pool {
	p := v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: dir}}}
	if size != "" {
		p.Spec.File.Size = new(resource.MustParse(size))
	}
	return p
}

// filesIn returns those in a pool's directory, but for its marker.
func filesIn(dir string) []string { return must(filepath.Glob(filepath.Join(dir, "[^.]*.*"))) }

func wholePool(name string, afterUse v1alpha1.AfterUse, disks ...*testbed.Disk) v1alpha1.Pool {
	p := v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.PoolSpec{
		Disks: &v1alpha1.DiskSelector{},
		Whole: &v1alpha1.WholePool{Via: []v1alpha1.Door{v1alpha1.DoorCSI, plugin}, AfterUse: afterUse},
	}}
	for _, d := range disks {
		p.Spec.Disks.Paths = append(p.Spec.Disks.Paths, d.Link())
	}
	return p
}

func demand(name string) placement.Demand {
	return placement.Demand{Name: name, Pool: "p", Bytes: diskBytes, FSType: placement.Ext4}
}

func ids(disks ...*testbed.Disk) (ids []model.DiskID) {
	for _, d := range disks {
		ids = append(ids, model.DiskID("loop:"+d.File))
	}
	return ids
}

func (n *node) disk(d *testbed.Disk) model.Disk {
	return must(n.View().Disks(n.t.Context(), string(ids(d)[0])))[0]
}

func (n *node) await(d *testbed.Disk, want model.DiskState) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if got := n.disk(d); got.State != want {
			return fmt.Errorf("the disk is %s (%s), want %s", got.State, got.Reason, want)
		}
		return nil
	})
}

func (n *node) podDir(pod types.UID) string {
	return filepath.Join(n.config.KubeletDir, "pods", string(pod))
}

// start does what a kubelet and the device plugin do to start a pod on the disks.
func (n *node) start(pod types.UID, disks ...*testbed.Disk) {
	n.t.Helper()
	check(n.t, n.Pods.Reserve(n.t.Context(), plugin, "p", ids(disks...)))
	check(n.t, os.MkdirAll(n.podDir(pod), 0o700))
	check(n.t, n.Pods.Bind(n.t.Context(), pod, "p", ids(disks...)))
}

func (n *node) end(pod types.UID) { check(n.t, os.Remove(n.podDir(pod))) }

// wantRefused expects a pod's start to fail for that cause, however long it waits.
func (n *node) wantRefused(pod types.UID, d *testbed.Disk, cause error) {
	n.t.Helper()
	check(n.t, os.MkdirAll(n.podDir(pod), 0o700))
	for patience := 300 * time.Millisecond; ; patience *= 2 {
		ctx, cancel := context.WithTimeout(n.t.Context(), patience)
		err := n.Pods.Bind(ctx, pod, "p", ids(d))
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			wantError(n.t, err, cause)
			return
		}
	}
}

// scribble writes in the middle of a disk, where no probe looks.
func scribble(t *testing.T, path string) { writeAt(t, path, diskBytes/2) }

func writeAt(t *testing.T, path string, offset int64) {
	t.Helper()
	f := must(os.OpenFile(path, os.O_WRONLY, 0))
	must(f.WriteAt([]byte("precious"), offset))
	check(t, errors.Join(f.Sync(), f.Close()))
}

func wantData(t *testing.T, path string) {
	t.Helper()
	if !bytes.Contains(must(os.ReadFile(path)), []byte("precious")) {
		t.Errorf("the data on %s is gone", path)
	}
}

func wantZeros(t *testing.T, path string) {
	t.Helper()
	if data := must(os.ReadFile(path)); len(data) == 0 || bytes.Count(data, []byte{0}) != len(data) {
		t.Errorf("%s is not all zeros", path)
	}
}
