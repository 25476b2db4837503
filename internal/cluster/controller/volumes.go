package controller

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/validation"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// volumes is csi.Volumes over the cluster's Volume objects.
type volumes struct{ *controller }

// objectName returns the name of the Volume, and so the CSI handle, for a name that a caller chose.
func objectName(name string) string {
	const longest = 128 // The CSI specification's limit on a handle.
	if len(name) <= longest && len(validation.IsDNS1123Subdomain(name)) == 0 {
		return name
	}
	return fmt.Sprintf("volume-%.16x", sha256.Sum256([]byte(name)))
}

// Create returns a volume that exists even if it is on none of the nodes. It was
// admitted with the rest of its pod's, and the scheduler then follows it.
func (c volumes) Create(ctx context.Context, demand placement.Demand, nodes []string) (model.Volume, error) {
	demand.Name = objectName(demand.Name)
	v := c.volumes.Get(demand.Name)
	var err error
	if v != nil && (v.Status.Phase == v1alpha1.VolumeErased || v.Status.Phase == v1alpha1.VolumeRefused && !slices.Contains(nodes, v.Spec.Node)) {
		v, err = nil, c.discard(ctx, v)
	}
	if v == nil && err == nil {
		err = c.schedule(ctx, demand, nodes)
	}
	for err == nil {
		if v, err = c.awaitAnswer(ctx, demand); err != nil {
			break
		}
		if err = c.publish(ctx, v, demand); err == nil {
			return model.VolumeOf(v), nil
		}
		if apierrors.IsConflict(err) {
			err = c.awaitChange(ctx, v)
		}
	}
	return model.Volume{}, unavailable(err)
}

// awaitAnswer returns the Volume once it is ready for the demand.
func (c volumes) awaitAnswer(ctx context.Context, demand placement.Demand) (*v1alpha1.Volume, error) {
	v, err := c.volumes.Await(ctx, demand.Name, func(v *v1alpha1.Volume) bool {
		return v == nil || !nodecapacity.Holds(v) || v.Status.Phase == v1alpha1.VolumeReady || cause(v) != ""
	})
	switch {
	case err != nil:
		return nil, fmt.Errorf("the agent of node %q has not made the volume yet: %w", v.Spec.Node, err)
	case v == nil || v.Spec.Erase || v.Spec.Forgotten:
		return nil, status.Errorf(codes.Aborted, "volume %q is being deleted", demand.Name)
	case v.Status.Phase == v1alpha1.VolumeRefused:
		return nil, c.refuse(ctx, v)
	case v.Status.Phase != v1alpha1.VolumeReady || v.Status.Size == nil:
		return nil, status.Errorf(codes.Unavailable, "node %q: %s", v.Spec.Node, cause(v))
	case v.Spec.Source != demand.Source || v.Spec.Encrypted != demand.Encrypted || (v.Spec.Snapshot != nil) != demand.Snapshot:
		return nil, fmt.Errorf("volume %q %w, with another source or other encryption", v.Name, model.ErrConflict)
	case v.Spec.Pool != demand.Pool || v.Spec.FSType != demand.FSType || !demand.Accepts(v.Status.Size.Value()):
		return nil, fmt.Errorf("volume %q %w, with %s in pool %q and the filesystem %q", v.Name, model.ErrConflict, v.Status.Size, v.Spec.Pool, v.Spec.FSType)
	}
	return v, nil
}

// refuse passes an agent's refusal on, once its Volume is gone: the provisioner
// takes ResourceExhausted to mean that the claim is free to go elsewhere.
func (c volumes) refuse(ctx context.Context, v *v1alpha1.Volume) error {
	if c.staysCancelled(v) {
		return status.Errorf(codes.FailedPrecondition, "node %q: %s (this is final: to try again, delete the claim and make it anew)", v.Spec.Node, cause(v))
	}
	if err := c.discard(ctx, v); err != nil {
		return err
	}
	code := codes.InvalidArgument
	switch reason(v) {
	case v1alpha1.ReasonNoRoom:
		code = codes.ResourceExhausted
	case v1alpha1.ReasonInUse, v1alpha1.ReasonInterrupted, v1alpha1.ReasonCancelled:
		code = codes.FailedPrecondition
	}
	return status.Errorf(code, "node %q: %s", v.Spec.Node, cause(v))
}

// publish records that the volume is about to be handed out. It conflicts with
// any collection of the volume as a leftover, so only one of them happens.
func (c volumes) publish(ctx context.Context, v *v1alpha1.Volume, demand placement.Demand) error {
	if v.Spec.Published {
		return nil
	}
	if _, err := c.claimOf(ctx, demand); err != nil {
		return err
	}
	v = v.DeepCopy()
	v.Spec.Published = true
	_, err := c.Client.Volumes.Update(ctx, v)
	return err
}

func (c volumes) Get(_ context.Context, name string) (model.Volume, error) {
	if v := c.volumes.Get(objectName(name)); v != nil && v.Status.Phase == v1alpha1.VolumeReady {
		return model.VolumeOf(v), nil
	}
	return model.Volume{}, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
}

func (c volumes) Capacity(_ context.Context, node string) (capacities []placement.Node, _ error) {
	if node != "" {
		return []placement.Node{c.capacity(node)}, nil
	}
	for _, id := range c.nodeIDs() {
		capacities = append(capacities, c.capacity(id))
	}
	return capacities, nil
}

// staysCancelled says whether a Volume is the record that its claim's copy was cancelled. The
// provisioner asks for as long as the claim exists. A snapshot's record is on its content.
func (c *caches) staysCancelled(v *v1alpha1.Volume) bool {
	return reason(v) == v1alpha1.ReasonCancelled && wants(c.claims.Get(v.Spec.ClaimNamespace+"/"+v.Spec.ClaimName), v)
}

// discard deletes the object of a volume that holds nothing, unless it staysCancelled, and waits for the cache to agree.
func (c *controller) discard(ctx context.Context, v *v1alpha1.Volume) error {
	if c.staysCancelled(v) {
		return nil
	}
	if v.Spec.Snapshot != nil && v.Status.Phase == v1alpha1.VolumeRefused {
		if err := c.recordRefusal(ctx, v.Name, fmt.Sprintf("node %q: %s", v.Spec.Node, cause(v))); err != nil {
			return err
		}
	}
	if err := c.Client.Volumes.Delete(ctx, v); err != nil {
		return err
	}
	_, err := c.volumes.Await(ctx, v.Name, func(now *v1alpha1.Volume) bool { return now == nil || now.UID != v.UID })
	return err
}

func (c *controller) awaitChange(ctx context.Context, v *v1alpha1.Volume) error {
	_, err := c.volumes.Await(ctx, v.Name, func(now *v1alpha1.Volume) bool { return now == nil || now.ResourceVersion != v.ResourceVersion })
	return err
}

func reason(v *v1alpha1.Volume) string {
	if ready := meta.FindStatusCondition(v.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
		return ready.Reason
	}
	return ""
}

func cause(v *v1alpha1.Volume) string { return model.VolumeOf(v).Reason }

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
		if v.Spec.Move != "" && bytes > 0 {
			return nil, errMoving(name)
		}
		v.Spec.GrowBytes = bytes
		if v, err = c.Client.Volumes.Update(ctx, v); !apierrors.IsConflict(err) {
			return v, err
		}
	}
}

// errMoving is the answer to a call that must wait for a volume's move.
func errMoving(name string) error {
	return status.Errorf(codes.Unavailable, "volume %q is moving; this is tried again", name)
}
