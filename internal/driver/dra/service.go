package dra

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"

	"google.golang.org/grpc"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"

	"berth.io/berth/internal/base/async"
)

// healthPeriod is well within the 30 s after which a kubelet stops trusting a report.
const healthPeriod = 10 * time.Second

// plainUID keeps a claim's UID fit to name files and CDI devices.
var plainUID = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9-]{0,63}$`)

type service struct {
	draapi.UnimplementedDRAPluginServer
	*Driver
}

func (s service) NodePrepareResources(ctx context.Context, request *draapi.NodePrepareResourcesRequest) (*draapi.NodePrepareResourcesResponse, error) {
	response := &draapi.NodePrepareResourcesResponse{Claims: map[string]*draapi.NodePrepareResourceResponse{}}
	for _, claim := range request.GetClaims() {
		result := new(draapi.NodePrepareResourceResponse)
		result.Error = s.alone(claim, func() (err error) {
			result.Devices, err = s.prepare(ctx, claim)
			return err
		})
		response.Claims[claim.GetUid()] = result
	}
	return response, nil
}

func (s service) NodeUnprepareResources(ctx context.Context, request *draapi.NodeUnprepareResourcesRequest) (*draapi.NodeUnprepareResourcesResponse, error) {
	response := &draapi.NodeUnprepareResourcesResponse{Claims: map[string]*draapi.NodeUnprepareResourceResponse{}}
	for _, claim := range request.GetClaims() {
		response.Claims[claim.GetUid()] = &draapi.NodeUnprepareResourceResponse{
			Error: s.alone(claim, func() error { return s.unprepare(ctx, claim) }),
		}
	}
	return response, nil
}

// alone runs do unless another call is working on the claim, and returns the text of its error.
func (s service) alone(claim *draapi.Claim, do func() error) string {
	var err error
	if !plainUID.MatchString(claim.GetUid()) {
		err = fmt.Errorf("%.80q is not a claim's UID", claim.GetUid())
	} else if _, busy := s.claims.LoadOrStore(claim.GetUid(), nil); busy {
		err = errors.New("an earlier call for the claim is still under way")
	} else {
		defer s.claims.Delete(claim.GetUid())
		err = do()
	}
	if err != nil {
		return err.Error()
	}
	return ""
}

type health struct {
	healthapi.UnimplementedDRAResourceHealthServer
	*Driver
}

// NodeWatchResources reports the devices that are in use: a kubelet writes each
// report to disk, and shows health only in the status of pods.
func (h health) NodeWatchResources(_ *healthapi.NodeWatchResourcesRequest, stream grpc.ServerStreamingServer[healthapi.NodeWatchResourcesResponse]) error {
	ctx, changed := stream.Context(), make(chan struct{}, 1)
	defer async.Start(ctx, func(ctx context.Context) { h.Follow(ctx, func() { async.Wake(changed) }) })()
	var last string
	for tick := time.Tick(healthPeriod); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
			last = ""
		case <-changed:
		}
		if report, digest := h.report(); digest != last {
			if err := stream.Send(report); err != nil {
				return err
			}
			last = digest
		}
	}
}

// report returns the report, and a text that differs whenever its meaning does.
func (h health) report() (*healthapi.NodeWatchResourcesResponse, string) {
	response, digest := new(healthapi.NodeWatchResourcesResponse), []byte{}
	for _, d := range h.Devices() {
		if d.disk && !d.Held {
			continue
		}
		state := healthapi.HealthStatus_HEALTHY
		if d.Fault != "" {
			state = healthapi.HealthStatus_UNHEALTHY
		}
		digest = fmt.Appendln(digest, d.Name, d.Fault)
		response.Devices = append(response.Devices, &healthapi.DeviceHealth{
			Device: &healthapi.DeviceIdentifier{PoolName: h.options.NodeName, DeviceName: d.Name},
			Health: state, Message: d.Fault, LastUpdatedTime: time.Now().Unix(),
		})
	}
	return response, string(digest)
}
