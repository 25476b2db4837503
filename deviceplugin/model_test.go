//go:build root

package deviceplugin_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"k8s.io/apimachinery/pkg/types"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/testbed"
)

// simulation knows who has each disk from what the doors have answered, and never from the ledger.
type simulation struct {
	*machine
	controller spec.ControllerClient
	node       spec.NodeClient
	dra        draapi.DRAPluginClient
	holders    sync.Map
	progress   chan struct{}
}

// tenant is one pod or claim.
type tenant struct {
	*simulation
	t      *testing.T
	name   string
	random *rand.Rand
}

func TestNoDiskIsGrantedTwiceOrWipedUnderItsHolder(t *testing.T) {
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { runModel(t, seed) })
	}
}

func runModel(t *testing.T, seed uint64) {
	const disks, rounds = 5, 6
	m := &simulation{machine: newAgent(t, disks, v1alpha1.AfterUseWipe), progress: make(chan struct{})}
	m.stop()
	conn, err := socket.GRPC(csi.Socket(m.config.KubeletDir))
	check(t, err)
	defer conn.Close()
	m.controller, m.node = spec.NewControllerClient(conn), spec.NewNodeClient(conn)
	claims, err := socket.GRPC(dra.Socket(m.config.KubeletDir))
	check(t, err)
	defer claims.Close()
	m.dra = draapi.NewDRAPluginClient(claims)

	ctx, calm := context.WithCancel(t.Context())
	crashes := make(chan int)
	go func() { crashes <- m.keepCrashing(ctx, rand.New(rand.NewPCG(seed, 0)), m.progress) }()
	var workers sync.WaitGroup
	for i, live := range []func(tenant){tenant.pod, tenant.claim, tenant.resourceClaim, tenant.pod, tenant.claim, tenant.resourceClaim} {
		workers.Go(func() {
			t.Run(fmt.Sprint("worker", i), func(t *testing.T) {
				random := rand.New(rand.NewPCG(seed, uint64(i+1)))
				for round := range rounds {
					live(tenant{m, t, fmt.Sprintf("tenant-%d-%d", i, round), random})
				}
			})
		})
	}
	workers.Wait()
	calm()
	t.Log("crashes:", <-crashes)
	m.AwaitGone(raw)
	if m.startAgent(); !t.Failed() {
		assertFull(t, "", m.start(t, m.mustAdmit("last", disks))...)
	}
}

// retry repeats a call until an agent answers it, and may then have that agent killed.
func (n tenant) retry(call func() error) {
	n.t.Helper()
	testbed.Eventually(n.t, call)
	select {
	case n.progress <- struct{}{}:
	default:
	}
}

// linger gives the others, and the agent's wipes, a chance to do harm.
func (n tenant) linger() { time.Sleep(time.Duration(n.random.IntN(60)) * time.Millisecond) }

func (n tenant) moveIn(disks ...*testbed.Disk) {
	for _, d := range disks {
		if other, held := n.holders.LoadOrStore(d, n.name); held {
			n.t.Fatalf("%s was granted to %s while %s has it", d.Path, n.name, other)
		}
	}
	assertFull(n.t, "", disks...)
	fill(n.t, n.name, disks...)
}

func (n tenant) moveOut(disks ...*testbed.Disk) {
	n.linger()
	assertFull(n.t, n.name, disks...)
	for _, d := range disks {
		n.holders.Delete(d)
	}
}

func (n tenant) pod() {
	var g checkpoint.Grant
	count, ending := 1+n.random.IntN(2), n.random.IntN(4)
	order := rand.New(rand.NewPCG(n.random.Uint64(), 0))
	n.retry(func() (err error) {
		g, err = n.admit(types.UID(n.name), count, func(ids []string) {
			order.Shuffle(len(ids), func(i, j int) { ids[i], ids[j] = ids[j], ids[i] })
		})
		return err
	})
	n.retry(func() error { return n.preStart(g) })
	disks := n.start(n.t, g)
	n.moveIn(disks...)
	n.retry(func() error { return n.preStart(g) })
	switch ending {
	case 0: // The kubelet frees the disks while the pod is still ending.
		n.forget(g)
		n.linger()
	case 1: // Even its directory goes while it has the disks open.
		for _, d := range disks {
			open, err := os.Open(d.Path)
			check(n.t, err)
			defer open.Close()
		}
		n.remove(n.t, g)
		n.linger()
		n.moveOut(disks...)
		return
	}
	n.moveOut(disks...)
	n.remove(n.t, g)
}

func (n tenant) claim() {
	ctx, staging, target := n.t.Context(), filepath.Join(n.dir, n.name+"-staged"), filepath.Join(n.dir, n.name)
	block := &spec.VolumeCapability{
		AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
		AccessType: &spec.VolumeCapability_Block{Block: new(spec.VolumeCapability_BlockVolume)},
	}
	n.retry(func() error {
		return failure(n.controller.CreateVolume(ctx, &spec.CreateVolumeRequest{
			Name: n.name, Parameters: map[string]string{v1alpha1.PoolParameter: "raw"},
			VolumeCapabilities: []*spec.VolumeCapability{block}, CapacityRange: &spec.CapacityRange{RequiredBytes: diskSize},
		}))
	})
	n.retry(func() error {
		return failure(n.node.NodeStageVolume(ctx, &spec.NodeStageVolumeRequest{VolumeId: n.name, StagingTargetPath: staging, VolumeCapability: block}))
	})
	n.retry(func() error {
		return failure(n.node.NodePublishVolume(ctx, &spec.NodePublishVolumeRequest{
			VolumeId: n.name, StagingTargetPath: staging, TargetPath: target, VolumeCapability: block,
		}))
	})
	disk := n.diskAt(n.t, target)
	n.moveIn(disk)
	n.retry(func() error {
		return failure(n.node.NodeUnpublishVolume(ctx, &spec.NodeUnpublishVolumeRequest{VolumeId: n.name, TargetPath: target}))
	})
	n.retry(func() error {
		return failure(n.node.NodeUnstageVolume(ctx, &spec.NodeUnstageVolumeRequest{VolumeId: n.name, StagingTargetPath: staging}))
	})
	n.moveOut(disk)
	n.retry(func() error {
		return failure(n.controller.DeleteVolume(ctx, &spec.DeleteVolumeRequest{VolumeId: n.name}))
	})
}

func failure[Response any](_ Response, err error) error { return err }
