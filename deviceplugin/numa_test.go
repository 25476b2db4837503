//go:build root

package deviceplugin_test

import (
	"context"
	"maps"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/testbed/sysfstree"
)

func TestPreferredDisksShareANUMANode(t *testing.T) {
	m, tree := newMachine(t, 0), sysfstree.New(t)
	for i, node := range []int{0, 1, 1, 1, 2, 2} {
		name := "nvme" + string(rune('0'+i)) + "n1"
		tree.NVMe(sysfstree.Disk{Name: name, Serial: name, Model: "m", Slot: i + 1, NUMANode: node})
	}
	m.config.Inventory = inventory.New(inventory.Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc,
		Inspect: func(context.Context, inventory.Disk) inventory.Verdict {
			return inventory.Verdict{State: inventory.Free}
		},
	})
	m.startAgent()
	m.setPools(v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: "raw"}, Spec: v1alpha1.PoolSpec{
		Disks: &v1alpha1.DiskSelector{Paths: []string{tree.Dev + "/nvme*"}},
		Whole: &v1alpha1.WholePool{Via: []v1alpha1.Door{v1alpha1.DoorDevicePlugin}, AfterUse: v1alpha1.AfterUseKeep},
	}})
	ids := m.Await(raw, 6, 0)
	stream, err := m.Client(raw).ListAndWatch(t.Context(), new(pluginapi.Empty))
	check(t, err)
	list, err := stream.Recv()
	check(t, err)
	nodeOf, onNode := map[string]string{}, map[int64]string{}
	for _, d := range list.Devices {
		node := d.Topology.Nodes[0].ID
		nodeOf[d.ID], onNode[node] = string(rune('0'+node)), d.ID
	}
	for _, c := range []struct {
		size int32
		must []string
		want string
	}{{1, nil, "0"}, {2, nil, "22"}, {3, nil, "111"}, {5, nil, "11122"}, {2, []string{onNode[1]}, "11"}, {9, nil, "011122"}} {
		got, err := m.Client(raw).GetPreferredAllocation(t.Context(), &pluginapi.PreferredAllocationRequest{
			ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{{
				AvailableDeviceIDs: append([]string{"withdrawn"}, ids...), MustIncludeDeviceIDs: c.must, AllocationSize: c.size,
			}},
		})
		check(t, err)
		picked := map[string]string{}
		for _, id := range got.ContainerResponses[0].DeviceIDs {
			picked[id] = nodeOf[id]
		}
		if nodes := strings.Join(slices.Sorted(maps.Values(picked)), ""); nodes != c.want || len(c.must) > 0 && picked[c.must[0]] == "" {
			t.Errorf("%d disks with %v: got %v, want nodes %s", c.size, c.must, picked, c.want)
		}
	}
}
