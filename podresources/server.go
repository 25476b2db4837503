// Package podresources serves and asks the kubelet's PodResources API (v1),
// which says which container holds which device and CPU. It never changes who
// holds what.
package podresources

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/internal/base/socket"
)

// Provider is what a kubelet knows. Its methods are called concurrently, and
// it must not change what it has returned.
type Provider interface {
	// PodResources lists the pods that have not ended, each with its sidecars
	// and app containers. By the API's rule, other init containers are left out.
	PodResources() []*podresourcesapi.PodResources
	// AllocatableResources lists what could be given out, held or not.
	AllocatableResources() *podresourcesapi.AllocatableResourcesResponse
}

// Server is a PodResourcesLister over a Provider.
type Server struct {
	podresourcesapi.UnimplementedPodResourcesListerServer
	provider Provider
}

// NewServer returns a server to Serve, or to register with a gRPC server of one's own.
func NewServer(provider Provider) *Server {
	return &Server{provider: provider}
}

// Serve answers on a Unix socket that only its owner can reach, until ctx ends.
// A kubelet's is pod-resources/kubelet.sock under its directory.
func (s *Server) Serve(ctx context.Context, socketPath string) error {
	listener, err := socket.Listen(socketPath)
	if err != nil {
		return err
	}
	rpc := grpc.NewServer(grpc.WaitForHandlers(true))
	podresourcesapi.RegisterPodResourcesListerServer(rpc, s)
	return socket.ServeGRPC(ctx, rpc, listener)
}

// List returns what every pod holds.
func (s *Server) List(context.Context, *podresourcesapi.ListPodResourcesRequest) (*podresourcesapi.ListPodResourcesResponse, error) {
	return &podresourcesapi.ListPodResourcesResponse{PodResources: s.provider.PodResources()}, nil
}

// Get returns what one pod holds, or the status NotFound.
func (s *Server) Get(_ context.Context, request *podresourcesapi.GetPodResourcesRequest) (*podresourcesapi.GetPodResourcesResponse, error) {
	pod := find(s.provider.PodResources(), request.GetPodNamespace(), request.GetPodName())
	if pod == nil {
		return nil, status.Errorf(codes.NotFound, "pod %s in namespace %s not found", request.GetPodName(), request.GetPodNamespace())
	}
	return &podresourcesapi.GetPodResourcesResponse{PodResources: pod}, nil
}

// GetAllocatableResources returns what could be given out, held or not.
func (s *Server) GetAllocatableResources(context.Context, *podresourcesapi.AllocatableResourcesRequest) (*podresourcesapi.AllocatableResourcesResponse, error) {
	return s.provider.AllocatableResources(), nil
}

func find(pods []*podresourcesapi.PodResources, namespace, name string) *podresourcesapi.PodResources {
	for _, pod := range pods {
		if pod.Namespace == namespace && pod.Name == name {
			return pod
		}
	}
	return nil
}
