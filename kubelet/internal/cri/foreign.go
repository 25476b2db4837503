package cri

import (
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// ForeignPods returns the names of the running pods of any kubelet that is not berth's.
func (r *Runtime) ForeignPods(ctx context.Context) (names []string, err error) {
	reply, err := call(ctx, r.runtime.ListPodSandbox, &runtimeapi.ListPodSandboxRequest{
		Filter: &runtimeapi.PodSandboxFilter{State: &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}},
	})
	if err != nil {
		return nil, fmt.Errorf("list sandboxes: %w", err)
	}
	for _, s := range reply.Items {
		if s.Labels[labelPodUID] != "" && s.Labels[labelKubelet] == "" {
			names = append(names, s.Metadata.GetNamespace()+"/"+s.Metadata.GetName())
		}
	}
	return names, nil
}
