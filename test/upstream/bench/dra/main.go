// Command dra measures what preparing a disk costs, and how many writes keep a
// thousand disks published.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"regexp"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
)

const (
	samples  = 25
	nodeName = "node-a"
)

var quiet = slog.New(slog.DiscardHandler)

// The test bed's helpers report to a testing.T, so the benchmark runs as one test.
func main() {
	testbed.Run(func() int {
		testing.Main(regexp.MatchString, []testing.InternalTest{{Name: "dra", F: func(t *testing.T) {
			must(t, bench.Report(append(prepare(t), publishing(t)...)))
		}}}, nil, nil)
		return 0
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pool(afterUse v1alpha1.AfterUse, path string) []v1alpha1.Pool {
	return []v1alpha1.Pool{{ObjectMeta: metav1.ObjectMeta{Name: "raw"}, Spec: v1alpha1.PoolSpec{
		Disks: &v1alpha1.DiskSelector{Paths: []string{path}},
		Whole: &v1alpha1.WholePool{Via: []v1alpha1.Door{v1alpha1.DoorDevicePlugin, v1alpha1.DoorDRA}, AfterUse: afterUse},
	}}}
}

// anyClaim answers every name with a claim on one device, so that no API server is timed.
type anyClaim struct{ device string }

func (a *anyClaim) ResourceClaim(_ context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	claim := &resourceapi.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(name)}}
	claim.Status.Allocation = new(resourceapi.AllocationResult)
	claim.Status.Allocation.Devices.Results = []resourceapi.DeviceRequestAllocationResult{{Request: "disk", Driver: v1alpha1.DRADriverName, Pool: nodeName, Device: a.device}}
	return claim, nil
}

func (*anyClaim) ConfigMap(context.Context, string, string) (*corev1.ConfigMap, error) {
	return nil, errors.ErrUnsupported
}

func timed(t *testing.T, do func() error) time.Duration {
	start := time.Now()
	must(t, do())
	return time.Since(start)
}

func median(samples []time.Duration) float64 {
	return bench.Milliseconds(bench.Percentile(samples, 50))
}

// prepare times a blank disk, which is probed as it is taken, and a kept one, which berth knows.
func prepare(t *testing.T) (results []bench.Result) {
	dir, disk, claims := t.TempDir(), testbed.NewDisk(t, 4<<20), new(anyClaim)
	node, err := agent.Open(t.Context(), agent.Config{Root: dir, KubeletDir: dir + "/k", NodeID: nodeName, DRA: dra.Options{Objects: claims}, Log: quiet})
	must(t, err)
	must(t, node.SetPools(t.Context(), pool(v1alpha1.AfterUseWipe, disk.Link())))
	awaitFree := func() {
		testbed.Eventually(t, func() error {
			if devices := node.DRA.Devices(); len(devices) != 1 || devices[0].Held || devices[0].Returning {
				return errors.New("the disk is not free")
			}
			return nil
		})
	}
	awaitFree()
	claims.device = node.DRA.Devices()[0].Name
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = errors.Join(node.Run(ctx), node.Close()) }) // A call fails if it does.
	defer running.Wait()
	defer stop()
	conn, err := socket.GRPC(dra.Socket(dir + "/k"))
	must(t, err)
	defer conn.Close()
	client := draapi.NewDRAPluginClient(conn)
	call := func(claims ...*draapi.Claim) error {
		reply, err := client.NodePrepareResources(ctx, &draapi.NodePrepareResourcesRequest{Claims: claims}, grpc.WaitForReady(true))
		for _, result := range reply.GetClaims() {
			if result.Error != "" {
				return errors.New(result.Error)
			}
		}
		return err
	}
	for _, kind := range []struct {
		name     string
		afterUse v1alpha1.AfterUse
	}{{"blank", v1alpha1.AfterUseWipe}, {"kept", v1alpha1.AfterUseKeep}} {
		must(t, node.SetPools(ctx, pool(kind.afterUse, disk.Link())))
		var empty, synced, prepared []time.Duration
		for i := range samples {
			claim := &draapi.Claim{Namespace: "default", Name: fmt.Sprint(kind.name, i), Uid: fmt.Sprint(kind.name, i)}
			empty = append(empty, timed(t, func() error { return call() }))
			synced = append(synced, timed(t, func() error { return durable.WriteFile(filepath.Join(dir, "baseline"), []byte(claim.Uid), 0o600) }))
			prepared = append(prepared, timed(t, func() error { return call(claim) }))
			_, err := client.NodeUnprepareResources(ctx, &draapi.NodeUnprepareResourcesRequest{Claims: []*draapi.Claim{claim}})
			must(t, err)
			awaitFree()
		}
		results = append(results, bench.AtMostTimes("prepare a "+kind.name+" disk, against an empty call and two synced writes, median (ms)",
			median(prepared), median(empty)+2*median(synced), 1))
	}
	return results
}
