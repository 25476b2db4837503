//go:build vm

package resources_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/podresources"
)

// The guest has CPU 0 on NUMA node 0, and CPU 1 on node 1. The first stays shared.
const (
	wholeCPU = "limits: {cpu: 1, memory: 64Mi}"
	// memoryOnly is Guaranteed, and so has memory of its own but no CPU.
	memoryOnly = "limits: {cpu: 100m, memory: 32Mi}"
)

// allowed compares where the kernel lets a container's first process run and take memory.
func allowed(t *testing.T, b *berthnode.Berth, pod, container, want string) {
	t.Helper()
	out := inside(t, b, pod, container, "awk '/_allowed_list/ {print $2}' /proc/1/status")
	equal(t, "the CPUs and nodes of "+pod+"/"+container, strings.Replace(out, " ", " on ", 1), want)
}

func kubeletDir(b *berthnode.Berth) kubeletdir.Dir { return kubeletdir.Dir(b.Root + "/kubelet") }

func describe(cpus []int64, memory []*podresourcesapi.ContainerMemory) string {
	text := fmt.Sprint(cpus)
	for _, m := range memory {
		text += fmt.Sprintf(" %s=%dMi", m.MemoryType, m.Size>>20)
		for _, node := range m.Topology.Nodes {
			text += fmt.Sprint("@", node.ID)
		}
	}
	return text
}

// reported compares what PodResources says of a pod, and then of each container. Get and List must agree.
func reported(t *testing.T, b *berthnode.Berth, name string, want ...string) {
	t.Helper()
	client := podresources.NewClient(kubeletDir(b).PodResourcesSocket())
	var held *podresourcesapi.PodResources
	testbed.Eventually(t, func() (err error) { held, err = client.Get(t.Context(), "default", name); return err })
	got := []string{describe(held.CpuIds, held.Memory)}
	for _, c := range held.Containers {
		got = append(got, describe(c.CpuIds, c.Memory))
	}
	equal(t, "what "+name+" holds", strings.Join(got, ", "), strings.Join(want, ", "))
	all, err := client.List(t.Context())
	check(t, err)
	contains(t, fmt.Sprint(all), held.String())
}

func TestGuestKeepsAPinAcrossRestarts(t *testing.T) {
	set(t, hugePagesOn(1), "4")
	const policy = "--numa-policy=best-effort"
	b := newBerth(t).Start(policy)
	b.Apply(pod("other", only("")) + pod("fraction", only(memoryOnly)))
	allowed(t, b, "other", "main", "0-1 on 0-1")

	b.Apply(pod("pinned", "initContainers: ["+container("init", "grep Cpus_allowed_list /proc/1/status", wholeCPU)+"]",
		"containers: ["+container("main", idle, "limits: {cpu: 1, memory: 64Mi, hugepages-2Mi: 4Mi}")+", "+container("helper", idle, memoryOnly)+"]"))
	equal(t, "the init container's CPUs", b.Must("logs", "pinned", "-c", "init"), "Cpus_allowed_list:\t1\n")
	pinned := func() {
		t.Helper()
		allowed(t, b, "pinned", "main", "1 on 1")
		allowed(t, b, "pinned", "helper", "0 on 1")
		allowed(t, b, "other", "main", "0 on 0-1")
		reported(t, b, "pinned", "[]", "[1] hugepages-2Mi=4Mi@1 memory=64Mi@1", "[] memory=32Mi@1")
	}
	pinned()
	allowed(t, b, "fraction", "main", "0 on "+b.Shell("fraction", "cat /sys/fs/cgroup/cpuset.mems"))
	reported(t, b, "other", "[]", "[]")
	equal(t, "the quota on a CPU of its own", b.Shell("pinned", "cat /sys/fs/cgroup/cpu.max"), "max 100000")
	contains(t, strings.Join(strings.Fields(b.Must("who")), " "), "pinned main CPU cpu 1 1")
	offer, err := podresources.NewClient(kubeletDir(b).PodResourcesSocket()).GetAllocatableResources(t.Context())
	check(t, err)
	contains(t, describe(offer.CpuIds, offer.Memory), "[1] memory=", "Mi@0 hugepages-2Mi=8Mi@1 memory=")

	b.Must("delete", "pod", "fraction")
	id := containerID(b.AwaitPod("pinned", running))
	b.Kill()
	b.Start(policy)
	pinned()
	equal(t, "the container after a crash", containerID(b.AwaitPod("pinned", running)), id)

	// A pin lasts as long as its pod, even once the policy has gone.
	b.Stop()
	b.Start()
	pinned()
	b.Must("delete", "pod", "pinned")
	allowed(t, b, "other", "main", "0-1 on 0-1")
}

// attachRootDisk puts the disk that holds every loop device's file on a NUMA node.
func attachRootDisk(t *testing.T, node int) {
	virtio, err := filepath.EvalSymlinks("/sys/block/vda/device")
	check(t, err)
	check(t, os.WriteFile(filepath.Dir(virtio)+"/numa_node", fmt.Append(nil, node), 0))
}

// plugCards serves a device plugin with one card on each NUMA node.
func plugCards(t *testing.T, b *berthnode.Berth) {
	const resource = "example.com/card"
	plugin := server.New(server.Config{
		Dir: kubeletDir(b).DevicePlugins(), Socket: server.SocketName(resource), Resource: resource, Log: slog.New(slog.DiscardHandler),
		Allocate: func(_ context.Context, ids []string) (*pluginapi.ContainerAllocateResponse, error) {
			return &pluginapi.ContainerAllocateResponse{Envs: map[string]string{"CARD": ids[0]}}, nil
		},
	})
	var cards []*pluginapi.Device
	for node := range int64(2) {
		topology := &pluginapi.TopologyInfo{Nodes: []*pluginapi.NUMANode{{ID: node}}}
		cards = append(cards, &pluginapi.Device{ID: fmt.Sprint("card", node), Health: pluginapi.Healthy, Topology: topology})
	}
	check(t, plugin.SetDevices(cards))
	check(t, plugin.Serve())
	t.Cleanup(func() { check(t, plugin.Stop()) })
}

func TestGuestAlignsPodsWithTheirDisksAndDevices(t *testing.T) {
	set(t, hugePagesOn(0), "0") // It fails outside the guest, before anything else is written.
	testbed.TempOnDisk(t)
	disk := testbed.NewDisk(t, 32<<20)
	b := newBerth(t).Start("--numa-policy=single-numa-node")
	plugCards(t, b)
	const (
		volume = "volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]"
		mount  = "volumeMounts: [{name: v, mountPath: /v}]"
		card   = "limits: {cpu: 100m, memory: 32Mi, example.com/card: 1}"
	)
	b.Apply(claim("data", "") + fmt.Sprintf(`---
{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: raw}, spec: {disks: {paths: [%q]}, whole: {via: [DRA], afterUse: Wipe}}}
---
{apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, metadata: {name: disk}, spec: {spec: {devices: {requests: [{name: d, exactly: {deviceClassName: disk.berth.io}}]}}}}
`, disk.Path))
	for node := range 2 {
		attachRootDisk(t, node)
		b.Apply(pod("by-claim", volume, only(card, mount)) +
			pod("by-dra", "resourceClaims: [{name: d, resourceClaimTemplateName: disk}]", only(memoryOnly+", claims: [{name: d}]")))
		for _, name := range []string{"by-claim", "by-dra"} {
			allowed(t, b, name, "main", fmt.Sprint("0-1 on ", node))
		}
		equal(t, "the card", b.Shell("by-claim", "echo $CARD"), fmt.Sprint("card", node))
		b.Must("delete", "pod", "by-claim", "by-dra")
	}

	b.Apply(pod("pooled", "resources: {"+wholeCPU+"}", only("limits: {example.com/card: 1}")))
	allowed(t, b, "pooled", "main", "1 on 1")
	reported(t, b, "pooled", "[1] memory=64Mi@1", "[]")
	equal(t, "the card beside the CPU", b.Shell("pooled", "echo $CARD"), "card1")
	contains(t, strings.Join(strings.Fields(b.Must("who")), " "), "CPU cpu 1 1")
	b.Must("delete", "pod", "pooled")

	attachRootDisk(t, 0)
	submit(b, pod("torn", volume, only(wholeCPU, mount)))
	equal(t, "why it waits", b.AwaitPod("torn", waitingFor("TopologyAffinityError")).Status.Message,
		"no one NUMA node suits the pod: node 0 has 0 of 1 exclusive CPUs free; node 1 is not near the hardware of claim data")
	reported(t, b, "torn", "[]", "[]")
	b.Stop()
	b.Start("--numa-policy=best-effort")
	allowed(t, b, "torn", "main", "1 on 1")
}
