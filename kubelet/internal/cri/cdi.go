package cri

import (
	"context"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// HasCDI says whether the runtime is known to resolve CDI devices. Before
// version 2, containerd drops them unless it was configured not to.
func (r *Runtime) HasCDI(ctx context.Context) bool {
	reply, err := call(ctx, r.runtime.Version, &runtimeapi.VersionRequest{})
	old := strings.HasPrefix(strings.TrimPrefix(reply.GetRuntimeVersion(), "v"), "1.")
	return err == nil && (reply.GetRuntimeName() == "cri-o" || reply.GetRuntimeName() == "containerd" && !old)
}
