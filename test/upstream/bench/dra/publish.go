package main

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/kube/resourceslice"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/sysfstree"
	"berth.io/berth/test/upstream/controlplane"
)

const manyDisks = 1000

// simulate opens storage with a sysfs tree of disks. They cannot be opened, so the
// ledger has them as kept disks, which are offered without a probe.
func simulate(t *testing.T) *storage.Engine {
	tree, root := sysfstree.New(t), t.TempDir()
	for i := range manyDisks {
		tree.Virtio(sysfstree.Disk{Name: "berthbench" + strconv.Itoa(i) + "x", Serial: "S" + strconv.Itoa(i), Slot: i % 200})
	}
	machine := inventory.New(inventory.Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc, Log: quiet})
	snapshot, err := machine.Scan()
	must(t, err)
	owners := ledger.Owners{Version: ledger.Version}
	for _, d := range snapshot.Disks {
		owners.Disks = append(owners.Disks, ledger.Disk{ID: d.ID, Pool: "raw", SizeBytes: d.SizeBytes, Content: ledger.Used})
	}
	must(t, storage.DefaultMirror(root).Save(t.Context(), owners))
	core, err := storage.Open(t.Context(), storage.Config{Root: root, NodeID: nodeName, Inventory: machine, Log: quiet})
	must(t, err)
	t.Cleanup(func() { must(t, core.Close()) })
	must(t, core.SetPools(t.Context(), pool(v1alpha1.AfterUseKeep, tree.Dev+"/berthbench*")))
	return core
}

// counter counts the requests that write.
type counter struct {
	http.RoundTripper
	writes *atomic.Int64
}

func (c counter) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Method != http.MethodGet {
		c.writes.Add(1)
	}
	return c.RoundTripper.RoundTrip(r)
}

func publishing(t *testing.T) []bench.Result {
	var writes atomic.Int64
	config := controlplane.Start(t).Admin(t)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return counter{next, &writes} })
	client, err := kube.New(config)
	must(t, err)
	node, err := client.Nodes.Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName}})
	must(t, err)
	core := simulate(t)
	door := dra.New(core, t.TempDir(), dra.Options{}, quiet)
	start := func() (stop func()) {
		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		publisher := resourceslice.Publisher{Client: client, NodeName: nodeName, Node: func() *corev1.Node { return node }, Devices: door.Published, Follow: door.Follow, Log: quiet}
		running.Go(func() { publisher.Run(ctx) })
		return func() { cancel(); running.Wait() }
	}
	// settled returns the writes since it was last called, once the server lists that many disks in a whole pool.
	settled := func(disks int) float64 {
		testbed.Eventually(t, func() error {
			published, err := client.ResourceSlices.List(t.Context())
			if err != nil {
				return err
			}
			return whole(published, disks)
		})
		time.Sleep(2 * time.Second) // Any write too many comes now.
		return float64(writes.Swap(0))
	}
	writes.Store(0)
	stop := start()
	first := settled(manyDisks)
	must(t, core.Pods.Reserve(t.Context(), v1alpha1.DoorDevicePlugin, "raw", []model.DiskID{core.View().Claimables()[manyDisks/3].ID}))
	change := settled(manyDisks - 1)
	stop()
	defer start()()
	return []bench.Result{
		bench.AtMost("publish 1,000 simulated disks in slices of 64 (writes)", first, (manyDisks+63)/64),
		bench.AtMost("another door takes one of them (writes)", change, 1),
		bench.AtMost("the publisher restarts (writes)", settled(manyDisks-1), 0),
	}
}

func whole(published []*resourceapi.ResourceSlice, disks int) error {
	names := map[string]bool{}
	for _, slice := range published {
		if pool := slice.Spec.Pool; pool != published[0].Spec.Pool || int(pool.ResourceSliceCount) != len(published) {
			return fmt.Errorf("one of %d slices has the pool %+v", len(published), pool)
		}
		for _, device := range slice.Spec.Devices {
			names[device.Name] = true
		}
	}
	if len(names) != disks {
		return fmt.Errorf("%d disks are published, want %d", len(names), disks)
	}
	return nil
}
