//go:build root

package deviceplugin_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/stubkubelet"
)

const (
	raw      = "disk.berth.io/raw"
	diskSize = 4 << 20
)

// machine has loop disks, and plays the kubelet's part towards the plugin of the Pool "raw".
type machine struct {
	*stubkubelet.Kubelet
	t      *testing.T
	dir    string
	config agent.Config
	disks  []*testbed.Disk
	// agent and stop are set by startAgent.
	agent *agent.Agent
	stop  func()

	mu     sync.Mutex
	grants []checkpoint.Grant
}

func agentConfig(dir string) agent.Config {
	return agent.Config{
		Root: dir + "/a root", KubeletDir: dir + "/kubelet", PluginDir: dir + "/kubelet/device-plugins",
		DRA: dra.Options{Objects: claimFiles(dir)}, NodeID: "node-a", Log: slog.New(slog.DiscardHandler),
	}
}

func newMachine(t *testing.T, disks int) *machine {
	m := &machine{t: t, dir: t.TempDir()}
	m.config = agentConfig(m.dir)
	m.Kubelet = stubkubelet.Start(t, m.config.PluginDir)
	for range disks {
		m.disks = append(m.disks, testbed.NewDisk(t, diskSize))
	}
	t.Cleanup(func() {
		if findings, err := agent.Check(context.Background(), m.config.Root); err != nil || len(findings) > 0 {
			t.Errorf("check: %v, %v", findings, err)
		}
	})
	return m
}

// newAgent is a machine whose agent offers all its disks through every door.
func newAgent(t *testing.T, disks int, afterUse v1alpha1.AfterUse) *machine {
	m := newMachine(t, disks)
	m.startAgent()
	m.setPools(m.pool("raw", afterUse, m.disks...))
	m.Await(raw, disks, 0)
	return m
}

func (m *machine) pool(name string, afterUse v1alpha1.AfterUse, disks ...*testbed.Disk) v1alpha1.Pool {
	selector := new(v1alpha1.DiskSelector)
	for _, d := range disks {
		selector.Paths = append(selector.Paths, d.Link())
	}
	return v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.PoolSpec{
		Disks: selector,
		Whole: &v1alpha1.WholePool{Via: []v1alpha1.Door{v1alpha1.DoorCSI, v1alpha1.DoorDevicePlugin, v1alpha1.DoorDRA}, AfterUse: afterUse},
	}}
}

func (m *machine) setPools(pools ...v1alpha1.Pool) {
	m.t.Helper()
	check(m.t, m.agent.SetPools(m.t.Context(), pools))
}

func (m *machine) startAgent() {
	a, err := agent.Open(m.t.Context(), m.config)
	check(m.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	ran := make(chan error)
	go func() { ran <- a.Run(ctx) }()
	m.agent, m.stop = a, sync.OnceFunc(func() {
		cancel()
		check(m.t, <-ran)
		check(m.t, a.Close())
		m.AwaitGone(raw)
	})
	m.t.Cleanup(m.stop)
}

// admit gives a new pod the first devices that no other has, in the order that shuffle leaves.
func (m *machine) admit(pod types.UID, count int, shuffle func([]string)) (checkpoint.Grant, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	free := slices.DeleteFunc(m.Healthy(raw), func(id string) bool {
		return slices.ContainsFunc(m.grants, func(g checkpoint.Grant) bool { return slices.Contains(g.Devices.IDs(), id) })
	})
	if shuffle(free); len(free) < count {
		return checkpoint.Grant{}, fmt.Errorf("%d disks are free, and pod %s wants %d", len(free), pod, count)
	}
	response, err := m.Allocate(raw, free[:count]...)
	if err != nil {
		return checkpoint.Grant{}, err
	}
	g := checkpoint.Grant{Pod: pod, Container: "app", Resource: raw, Devices: checkpoint.DevicesPerNUMA{0: free[:count]}, Response: response}
	m.grants = append(m.grants, g)
	if err := checkpoint.Write(m.config.PluginDir, m.grants); err != nil {
		return g, err
	}
	return g, os.MkdirAll(m.podDirectory(g), 0o750)
}

func (m *machine) mustAdmit(pod types.UID, count int) (g checkpoint.Grant) {
	m.t.Helper()
	testbed.Eventually(m.t, func() (err error) {
		g, err = m.admit(pod, count, slices.Sort)
		return err
	})
	return g
}

// preStart is the call before each start of the pod's container.
func (m *machine) preStart(g checkpoint.Grant) error {
	ctx, cancel := context.WithTimeout(m.t.Context(), time.Second)
	defer cancel()
	_, err := m.Client(raw).PreStartContainer(ctx, &pluginapi.PreStartContainerRequest{DevicesIds: g.Devices.IDs()})
	return err
}

// start retries as a kubelet does, and returns the disks that the container gets.
func (m *machine) start(t *testing.T, g checkpoint.Grant) (disks []*testbed.Disk) {
	t.Helper()
	testbed.Eventually(t, func() error { return m.preStart(g) })
	for _, d := range g.Response.Devices {
		disks = append(disks, m.diskAt(t, d.HostPath))
	}
	return disks
}

func (m *machine) podDirectory(g checkpoint.Grant) string {
	return filepath.Join(m.config.KubeletDir, "pods", string(g.Pod))
}

// forget frees the pod's devices in the kubelet's mind, which tells no plugin.
func (m *machine) forget(g checkpoint.Grant) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.grants = slices.DeleteFunc(m.grants, func(other checkpoint.Grant) bool { return other.Pod == g.Pod })
}

func (m *machine) remove(t *testing.T, g checkpoint.Grant) {
	m.forget(g)
	check(t, os.Remove(m.podDirectory(g)))
}

// diskAt returns the test's disk that path leads to. Nothing else is ever written.
func (m *machine) diskAt(t *testing.T, path string) *testbed.Disk {
	t.Helper()
	got, _ := blockdev.NumberAt(path)
	for _, d := range m.disks {
		if own, attached := blockdev.NumberAt(d.Path); attached && got == own {
			return d
		}
	}
	target, err := filepath.EvalSymlinks(path)
	t.Fatalf("%s leads to %q (%v), which is none of the test's disks", path, target, err)
	return nil
}

// content is a whole disk full of a tenant's name, or of zeros if there is none.
func content(tenant string) []byte {
	if tenant == "" {
		return make([]byte, diskSize)
	}
	return bytes.Repeat([]byte(tenant), diskSize/len(tenant)+1)[:diskSize]
}

func fill(t *testing.T, tenant string, disks ...*testbed.Disk) {
	t.Helper()
	for _, d := range disks {
		f, err := os.OpenFile(d.Path, os.O_WRONLY|os.O_SYNC, 0)
		check(t, err)
		_, err = f.Write(content(tenant))
		check(t, err)
		check(t, f.Close())
	}
}

// assertFull reads the backing files, so that it never counts as a user of a disk.
func assertFull(t *testing.T, tenant string, disks ...*testbed.Disk) {
	t.Helper()
	for _, d := range disks {
		got, err := os.ReadFile(d.File)
		check(t, err)
		if !bytes.Equal(got, content(tenant)) {
			t.Fatalf("%s holds %q…%q, want it full of %q", d.Path, got[:12], got[diskSize-12:], tenant)
		}
	}
}
