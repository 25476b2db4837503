package containerd

import (
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
)

// RemoveFormerSandboxes removes the stopped sandboxes that a kubelet with another
// directory left, as in a root that was moved or copied. This kubelet would not
// see them, and their names would keep its pods from starting.
func (d *Daemon) RemoveFormerSandboxes(ctx context.Context, kubeletDir string) error {
	conn, err := socket.GRPC(d.Socket())
	if err != nil {
		return err
	}
	defer conn.Close()
	client := runtimeapi.NewRuntimeServiceClient(conn)
	stopped := &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_NOTREADY}
	reply, err := client.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{Filter: &runtimeapi.PodSandboxFilter{State: stopped}})
	if err != nil {
		return err
	}
	for _, sandbox := range reply.GetItems() {
		owner := sandbox.GetLabels()[kubeletdir.OwnerLabel]
		if owner == "" || owner == kubeletDir {
			continue
		}
		if _, err = client.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox.GetId()}); err == nil {
			_, err = client.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox.GetId()})
		}
		if err != nil {
			return fmt.Errorf("remove the sandbox that pod %s had under %s: %w", sandbox.GetMetadata().GetName(), owner, err)
		}
	}
	return nil
}
