//go:build root

package agent_test

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// node is a running agent, and the kubelet's side of its CSI socket.
type node struct {
	*agent.Agent
	spec.NodeClient
	spec.ControllerClient
	t      *testing.T
	dir    string
	config agent.Config
	stop   func()
}

func newNode(t *testing.T) *node {
	t.Helper()
	dir := t.TempDir()
	n := &node{t: t, dir: dir, config: agent.Config{
		Root: filepath.Join(dir, "a root"), KubeletDir: filepath.Join(dir, "kubelet"), NodeID: "node-a", Log: slog.New(slog.DiscardHandler),
		Eviction: &model.Eviction{}, // The tests' own disk may be nearly full.
	}}
	n.start()
	t.Cleanup(func() {
		n.stop()
		if findings, err := agent.Check(context.Background(), n.config.Root); err != nil || len(findings) > 0 {
			t.Errorf("check: %v, %v", findings, err)
		}
		testbed.AssertNoLeaks(t, dir)
	})
	return n
}

func (n *node) start() {
	n.t.Helper()
	n.Agent = must(agent.Open(n.t.Context(), n.config))
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- n.Run(ctx) }()
	conn := must(socket.GRPC(csi.Socket(n.config.KubeletDir)))
	must(spec.NewIdentityClient(conn).Probe(ctx, &spec.ProbeRequest{}, grpc.WaitForReady(true)))
	n.NodeClient, n.ControllerClient = spec.NewNodeClient(conn), spec.NewControllerClient(conn)
	n.stop = func() {
		n.stop = func() {}
		check(n.t, conn.Close())
		cancel()
		check(n.t, <-done)
		check(n.t, n.Close())
	}
}

func (n *node) restart() {
	n.stop()
	n.start()
}

func (n *node) poolDir() string { return filepath.Join(n.dir, "pool") }

func (n *node) filePool(size string) {
	n.t.Helper()
	check(n.t, n.SetPools(n.t.Context(), []v1alpha1.Pool{filePool(n.poolDir(), size)}))
}

func filePool(dir, size string) v1alpha1.Pool {
	return v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: "p"}, Spec: v1alpha1.PoolSpec{
		File: &v1alpha1.FilePool{Directory: dir, Size: new(resource.MustParse(size))},
	}}
}

func (n *node) wholePool(disks ...*testbed.Disk) {
	n.t.Helper()
	selector := &v1alpha1.DiskSelector{}
	for _, d := range disks {
		selector.Paths = append(selector.Paths, d.Link())
	}
	check(n.t, n.SetPools(n.t.Context(), []v1alpha1.Pool{{
		ObjectMeta: metav1.ObjectMeta{Name: "p"}, Spec: v1alpha1.PoolSpec{Disks: selector, Whole: &v1alpha1.WholePool{}},
	}}))
}

func (n *node) create(name, fsType string, bytes int64) model.Volume {
	n.t.Helper()
	v, err := n.Volumes.Create(n.t.Context(), placement.Demand{Name: name, Pool: "p", FSType: fsType, Bytes: bytes, ClaimNamespace: "ns", ClaimName: "claim-" + name})
	check(n.t, err)
	return v
}

func capability(fsType string, options ...string) *spec.VolumeCapability {
	c := &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &spec.VolumeCapability_Block{Block: &spec.VolumeCapability_BlockVolume{}},
	}
	if fsType != "" {
		c.AccessType = &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{FsType: fsType, MountFlags: options}}
	}
	return c
}

func (n *node) staging(v model.Volume) string { return filepath.Join(n.dir, "staged-"+v.Name) }
func (n *node) target(v model.Volume) string  { return filepath.Join(n.dir, "published-"+v.Name) }

func (n *node) stage(v model.Volume, options ...string) error {
	_, err := n.NodeStageVolume(n.t.Context(), &spec.NodeStageVolumeRequest{
		VolumeId: v.Name, StagingTargetPath: n.staging(v), VolumeCapability: capability(v.FSType, options...),
	})
	return err
}

func (n *node) publish(v model.Volume, readOnly bool) error {
	_, err := n.NodePublishVolume(n.t.Context(), &spec.NodePublishVolumeRequest{
		VolumeId: v.Name, StagingTargetPath: n.staging(v), TargetPath: n.target(v), VolumeCapability: capability(v.FSType), Readonly: readOnly,
	})
	return err
}

func (n *node) unstage(v model.Volume) error {
	_, err := n.NodeUnstageVolume(n.t.Context(), &spec.NodeUnstageVolumeRequest{VolumeId: v.Name, StagingTargetPath: n.staging(v)})
	return err
}

// mount stages and publishes a volume, and returns where a pod would find it.
func (n *node) mount(v model.Volume) string {
	n.t.Helper()
	check(n.t, n.stage(v))
	check(n.t, n.publish(v, false))
	return n.target(v)
}

func (n *node) unmount(v model.Volume) {
	n.t.Helper()
	_, err := n.NodeUnpublishVolume(n.t.Context(), &spec.NodeUnpublishVolumeRequest{VolumeId: v.Name, TargetPath: n.target(v)})
	check(n.t, err)
	check(n.t, n.unstage(v))
}

// write and read use a volume as a pod would, from start to end.
func (n *node) write(v model.Volume, text string) {
	n.t.Helper()
	check(n.t, os.WriteFile(dataPath(v, n.mount(v)), []byte(text), 0o600))
	n.unmount(v)
}

func (n *node) wantData(v model.Volume, want string) {
	n.t.Helper()
	data := must(os.ReadFile(dataPath(v, n.mount(v))))
	n.unmount(v)
	if got := string(data[:min(len(data), len(want))]); got != want {
		n.t.Errorf("volume %s holds %q, want %q", v.Name, got, want)
	}
}

func dataPath(v model.Volume, target string) string {
	if v.FSType == "" {
		return target
	}
	return filepath.Join(target, "data")
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func wantCode(t *testing.T, err error, want codes.Code) {
	t.Helper()
	if status.Code(err) != want {
		t.Errorf("got %v, want %s", err, want)
	}
}
