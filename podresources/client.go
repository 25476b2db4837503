package podresources

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/socket"
)

const (
	maxReply    = 256 << 20
	callTimeout = 30 * time.Second
	// Upstream allows one call every 10 ms, from all its clients together.
	firstRetry = 10 * time.Millisecond
	lastRetry  = 500 * time.Millisecond
)

// ErrNotFound means that the kubelet lists no such pod.
var ErrNotFound = errors.New("pod not found")

// Client asks any kubelet who holds what. Each call connects afresh, so it
// outlives the kubelet's restarts and needs no closing. A call waits out the
// kubelet's rate limit, fails at once if no kubelet is there, and takes at most
// 30 seconds.
//
// Absence from an answer does not prove that a device is free: init containers
// are left out, and a kubelet that is starting lists nothing.
type Client struct {
	socketPath string
}

// NewClient returns a client of the kubelet at socketPath, which need not exist yet.
func NewClient(socketPath string) *Client {
	return &Client{socketPath: strings.TrimPrefix(socketPath, "unix://")}
}

// List returns what every pod holds.
func (c *Client) List(ctx context.Context) ([]*podresourcesapi.PodResources, error) {
	response, err := call(ctx, c, podresourcesapi.PodResourcesListerClient.List, new(podresourcesapi.ListPodResourcesRequest))
	return response.GetPodResources(), err
}

// Get returns what one pod holds, or ErrNotFound.
func (c *Client) Get(ctx context.Context, namespace, name string) (*podresourcesapi.PodResources, error) {
	response, err := call(ctx, c, podresourcesapi.PodResourcesListerClient.Get,
		&podresourcesapi.GetPodResourcesRequest{PodNamespace: namespace, PodName: name})
	switch status.Code(err) {
	case codes.NotFound:
	case codes.Unknown, codes.Unimplemented:
		// Upstream gives no code for a missing pod, nor for Get being turned off.
		pods, err := c.List(ctx)
		if pod := find(pods, namespace, name); pod != nil || err != nil {
			return pod, err
		}
	default:
		return response.GetPodResources(), err
	}
	return nil, fmt.Errorf("%s/%s: %w", namespace, name, ErrNotFound)
}

// GetAllocatableResources returns what the kubelet could give out, held or not.
func (c *Client) GetAllocatableResources(ctx context.Context) (*podresourcesapi.AllocatableResourcesResponse, error) {
	return call(ctx, c, podresourcesapi.PodResourcesListerClient.GetAllocatableResources, new(podresourcesapi.AllocatableResourcesRequest))
}

type method[Request, Response any] func(podresourcesapi.PodResourcesListerClient, context.Context, *Request, ...grpc.CallOption) (*Response, error)

func call[Request, Response any](ctx context.Context, c *Client, invoke method[Request, Response], request *Request) (*Response, error) {
	conn, err := socket.GRPC(c.socketPath)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		response, err := invoke(podresourcesapi.NewPodResourcesListerClient(conn), ctx, request, grpc.MaxCallRecvMsgSize(maxReply))
		if err == nil {
			return response, nil
		}
		if !rateLimited(err) || async.Sleep(ctx, pause) != nil {
			return nil, fmt.Errorf("ask the kubelet at %s: %w", c.socketPath, err)
		}
	}
}

// rateLimited is false for a reply that is too large, which has the same code and would be no smaller next time.
func rateLimited(err error) bool {
	return status.Code(err) == codes.ResourceExhausted && !strings.Contains(err.Error(), "larger than max")
}
