package controller

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

// Expand asks the volume's agent, which alone decides whether there is space.
func (c volumes) Expand(ctx context.Context, name string, bytes, limitBytes int64) (model.Volume, error) {
	found, err := c.Get(ctx, name)
	if err != nil {
		return found, err
	}
	if err := (placement.Demand{Bytes: max(bytes, found.SizeBytes), LimitBytes: limitBytes}).CheckSize(); err != nil {
		return found, fmt.Errorf("volume %q %w: %w", name, model.ErrOutOfRange, err)
	}
	asked, err := c.askToGrow(ctx, found.Name, max(1, bytes))
	if err != nil {
		return found, unavailable(err)
	}
	v, err := c.volumes.Await(ctx, asked.Name, func(v *v1alpha1.Volume) bool {
		return v == nil || v.Status.Growth != nil && v.Status.Growth.Generation >= asked.Generation
	})
	if err != nil {
		return found, fmt.Errorf("the agent of node %q has not grown the volume yet: %w", found.Node, err)
	} else if v == nil {
		return found, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	if _, err := c.askToGrow(ctx, v.Name, 0); err != nil {
		return found, unavailable(err)
	}
	switch answer := v.Status.Growth; {
	case answer.Refused:
		return found, status.Errorf(codes.OutOfRange, "node %q: %s", found.Node, answer.Failure)
	case answer.Failure != "":
		return found, status.Errorf(codes.Unavailable, "node %q: %s", found.Node, answer.Failure)
	}
	grown := model.VolumeOf(v)
	grown.Reason = v.Status.Growth.Deferred
	return grown, nil
}

func (c volumes) askToGrow(ctx context.Context, name string, bytes int64) (*v1alpha1.Volume, error) {
	for {
		v, err := c.Client.Volumes.Get(ctx, name)
		if err != nil || v.Spec.GrowBytes == bytes {
			return v, err
		}
		v.Spec.GrowBytes = bytes
		if v, err = c.Client.Volumes.Update(ctx, v); !apierrors.IsConflict(err) {
			return v, err
		}
	}
}
