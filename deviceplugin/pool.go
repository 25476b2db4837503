package deviceplugin

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model/placement"
)

const (
	disksVariable  = "BERTH_DISKS"
	diskDirectory  = "/dev/berth"
	preStartBudget = pluginapi.KubeletPreStartContainerRPCTimeoutInSecs * time.Second
)

// diskPool answers a kubelet's calls about one Pool.
type diskPool struct {
	name, pluginDirectory string
	ledger                Ledger
}

func newPoolServer(name string, ledger Ledger, o options) *server.Server {
	p, resource := diskPool{name, o.pluginDirectory, ledger}, v1alpha1.DiskResourcePrefix+name
	return server.New(server.Config{
		Resource: resource,
		Dir:      o.pluginDirectory,
		Allocate: p.allocate,
		PreStart: p.preStart,
		Prefer:   p.prefer,
		Log:      o.log,
	})
}

// allocate only reserves: the call names no pod, repeats, and may be followed
// by a failed admission. Its reply is replayed after a reboot, so it holds links.
func (p diskPool) allocate(ctx context.Context, ids []string) (*pluginapi.ContainerAllocateResponse, error) {
	ids = slices.Compact(slices.Sorted(slices.Values(ids)))
	links, err := p.ledger.Reserve(ctx, p.name, ids)
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	response := new(pluginapi.ContainerAllocateResponse)
	paths := make([]string, len(ids))
	for i, id := range ids {
		paths[i] = path.Join(diskDirectory, p.name, id)
		response.Devices = append(response.Devices, &pluginapi.DeviceSpec{HostPath: links[i], ContainerPath: paths[i], Permissions: "rw"})
	}
	// A kubelet keeps only one Pool's BERTH_DISKS, so each Pool has its own as well.
	own := disksVariable + "_" + strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(p.name))
	response.Envs = map[string]string{disksVariable: strings.Join(paths, ","), own: strings.Join(paths, ",")}
	return response, nil
}

func (p diskPool) preStart(ctx context.Context, ids []string) error {
	pod, err := p.holder(ids)
	if err != nil {
		return status.Errorf(codes.FailedPrecondition, "cannot tell which pod is starting: %v", err)
	}
	// Give up before the kubelet does, so that the pod's events say why.
	budget := preStartBudget
	if deadline, set := ctx.Deadline(); set {
		budget = min(budget, time.Until(deadline))
	}
	ctx, cancel := context.WithTimeout(ctx, budget*4/5)
	defer cancel()
	if err := p.ledger.Bind(ctx, pod, p.name, ids); err != nil {
		return status.Error(codes.FailedPrecondition, err.Error())
	}
	return nil
}

// holder returns the one pod to which the kubelet has given all the devices. It
// goes by ID alone, since Register may have given the resource another name.
func (p diskPool) holder(ids []string) (types.UID, error) {
	grants, err := checkpoint.Read(p.pluginDirectory)
	if err != nil {
		return "", err
	}
	var pod types.UID
	missing := slices.Clone(ids)
	for _, g := range grants {
		for _, id := range g.Devices.IDs() {
			if !slices.Contains(ids, id) {
				continue
			}
			if pod != "" && pod != g.Pod {
				return "", fmt.Errorf("the kubelet's checkpoint gives these disks to both %s and %s", pod, g.Pod)
			}
			pod, missing = g.Pod, slices.DeleteFunc(missing, func(other string) bool { return other == id })
		}
	}
	if pod == "" || len(missing) > 0 {
		return "", fmt.Errorf("the kubelet's checkpoint gives %v to no pod", missing)
	}
	return pod, nil
}

// candidate is a disk that a container could get.
type candidate struct {
	id   string
	node int64
	busy bool
}

func (p diskPool) prefer(available, mustInclude []string, size int) []string {
	byPool, busy := p.ledger.Offers()
	nodes := map[string]int64{}
	for _, d := range byPool[p.name] {
		nodes[d.ID] = checkpoint.NoNUMANode
		for _, node := range d.Topology.GetNodes() {
			nodes[d.ID] = node.ID
		}
	}
	var chosen, free []candidate
	for _, id := range mustInclude {
		chosen = append(chosen, candidate{id: id, node: nodes[id]})
	}
	for _, id := range slices.Sorted(slices.Values(available)) {
		// A disk that has just been withdrawn would fail the pod's admission.
		if node, offered := nodes[id]; offered && !slices.Contains(mustInclude, id) {
			free = append(free, candidate{id, node, busy.Has(id)})
		}
	}
	// An earlier pod may keep a busy disk for good, so readiness outranks nearness.
	for _, tier := range []bool{false, true} {
		chosen = placement.PackNUMA(chosen, slices.DeleteFunc(slices.Clone(free), func(c candidate) bool { return c.busy != tier }), size, func(c candidate) int64 { return c.node })
	}
	ids := make([]string, len(chosen))
	for i, c := range chosen {
		ids[i] = c.id
	}
	return ids
}
