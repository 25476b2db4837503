// Package probe runs a container's probes and lifecycle hooks. It reports what
// it finds, and never stops or restarts a container.
package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/kubelet/internal/environment"
)

// Servers recognise probes and hooks by these prefixes.
const (
	probeAgent = "kube-probe/1.37"
	hookAgent  = "kube-lifecycle/1.37"
)

// ErrUnavailable is wrapped by Target.Exec when the runtime could not be
// asked. The probe then counts as neither success nor failure.
var ErrUnavailable = errors.New("the container runtime is unavailable")

// errNoAddress also counts as neither, so that a misnamed port does not kill a healthy container.
var errNoAddress = errors.New("there is no address to call")

// Target is a running container.
type Target struct {
	// Exec runs argv in the container, and fails unless it exits with 0.
	// A timeout of 0 means until ctx ends.
	Exec func(ctx context.Context, argv []string, timeout time.Duration) error
	// Dial connects to the pod. If nil, the caller's own network is used.
	Dial      func(ctx context.Context, network, address string) (net.Conn, error)
	PodIP     string
	Container *corev1.Container
	// Warn, if set, is told what Watch finds wrong, as an event's reason and message.
	Warn func(reason, message string)
	// Stopping, if set, says that the container is being stopped for good. Watch then probes only its readiness.
	Stopping func() bool
}

// passWithWarning is the result of a probe that passes, though hardly as its author meant.
type passWithWarning string

func (c passWithWarning) Error() string { return string(c) }

// verdictOf returns nil for a result that passes.
func verdictOf(result error) error {
	if _, passes := errors.AsType[passWithWarning](result); passes {
		return nil
	}
	return result
}

// Check runs the probe once, within its timeout, and returns why it failed, or a passWithWarning.
func Check(ctx context.Context, target Target, probe *corev1.Probe) error {
	timeout := seconds(cmp.Or(probe.TimeoutSeconds, 1))
	if probe.Exec != nil {
		// The runtime keeps the time, so that it also ends the command.
		return target.Exec(ctx, environment.Literal(target.Container).Expand(probe.Exec.Command), timeout)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch {
	case probe.HTTPGet != nil:
		return target.checkHTTP(ctx, probe.HTTPGet)
	case probe.TCPSocket != nil:
		return target.checkTCP(ctx, probe.TCPSocket)
	case probe.GRPC != nil:
		return target.checkGRPC(ctx, probe.GRPC)
	}
	return errors.New("a probe needs one of exec, httpGet, tcpSocket and grpc")
}

// Hook runs a postStart or preStop handler, until it finishes or ctx ends.
// As in Kubernetes, any HTTP reply is a success, whatever its status.
func Hook(ctx context.Context, target Target, handler *corev1.LifecycleHandler) error {
	switch {
	case handler.Exec != nil:
		return target.Exec(ctx, handler.Exec.Command, 0)
	case handler.HTTPGet != nil:
		_, _, err := target.get(ctx, handler.HTTPGet, hookAgent)
		return err
	case handler.Sleep != nil:
		return async.Sleep(ctx, time.Duration(handler.Sleep.Seconds)*time.Second)
	}
	return errors.New("a hook needs one of exec, httpGet and sleep")
}

func seconds(n int32) time.Duration { return time.Duration(n) * time.Second }

func (t Target) address(host string, port intstr.IntOrString) (string, error) {
	// An empty host would reach the node's own ports.
	if host = cmp.Or(host, t.PodIP); host == "" {
		return "", fmt.Errorf("%w: the pod has no IP address", errNoAddress)
	}
	number := port.IntValue()
	for _, declared := range t.Container.Ports {
		if port.StrVal != "" && declared.Name == port.StrVal {
			number = int(declared.ContainerPort)
		}
	}
	if number < 1 || number > 65535 {
		return "", fmt.Errorf("%w: port %q is neither a port number nor one of the container's named ports", errNoAddress, port.String())
	}
	return net.JoinHostPort(host, strconv.Itoa(number)), nil
}

func (t Target) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if t.Dial == nil {
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	return t.Dial(ctx, network, address)
}

func (t Target) checkTCP(ctx context.Context, action *corev1.TCPSocketAction) error {
	address, err := t.address(action.Host, action.Port)
	if err != nil {
		return err
	}
	conn, err := t.dial(ctx, "tcp", address)
	if err != nil {
		return err
	}
	_ = conn.Close() // Connecting is the whole test.
	return nil
}

func (t Target) checkGRPC(ctx context.Context, action *corev1.GRPCAction) error {
	address, err := t.address("", intstr.FromInt32(action.Port))
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUserAgent(probeAgent),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return t.dial(ctx, "tcp", address) }),
	)
	if err != nil {
		return err
	}
	defer conn.Close()
	request := &health.HealthCheckRequest{Service: ptr.Deref(action.Service, "")}
	reply, err := health.NewHealthClient(conn).Check(ctx, request, grpc.WaitForReady(true))
	if err != nil {
		return fmt.Errorf("gRPC health check of %s: %w", address, err)
	}
	if reply.GetStatus() != health.HealthCheckResponse_SERVING {
		return fmt.Errorf("gRPC health check of %s: the service is %s", address, reply.GetStatus())
	}
	return nil
}
