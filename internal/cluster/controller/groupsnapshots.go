package controller

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/snapshot"
)

// SnapshotTogether writes a Volume for each of a group's snapshots, unless that is done, and waits for their one agent.
func (c volumes) SnapshotTogether(ctx context.Context, group string, requests []model.SnapshotRequest) (taken []model.Volume, _ error) {
	demands, err := c.groupDemands(ctx, group, requests)
	if err != nil {
		return nil, unavailable(err)
	}
	for _, demand := range demands {
		v, err := c.awaitAnswer(ctx, demand)
		if err != nil {
			return nil, unavailable(err)
		}
		if taken = append(taken, model.VolumeOf(v)); !taken[0].SnapshotTime.Equal(model.VolumeOf(v).SnapshotTime) {
			return nil, status.Errorf(codes.FailedPrecondition, "node %q has taken the snapshots one by one: upgrade its berth agent", v.Spec.Node)
		}
	}
	for _, demand := range demands {
		if err := c.publishAnswer(ctx, demand); err != nil {
			return nil, unavailable(err)
		}
	}
	return taken, nil
}

func (c volumes) publishAnswer(ctx context.Context, demand placement.Demand) error {
	for {
		v, err := c.awaitAnswer(ctx, demand)
		if err != nil {
			return err
		}
		if err := c.publish(ctx, v, demand); !apierrors.IsConflict(err) {
			return err
		}
		if err := c.awaitChange(ctx, v); err != nil {
			return err
		}
	}
}

// groupDemands returns what a group's Volumes ask for. It writes them if there is none, and never adds to those of an earlier call.
func (c volumes) groupDemands(ctx context.Context, group string, requests []model.SnapshotRequest) (demands []placement.Demand, _ error) {
	content, err := c.groupContent(ctx, group)
	if err != nil {
		return nil, err
	}
	if content != nil && content.Labels[inspect.RefusedLabel] != "" {
		return nil, status.Error(codes.FailedPrecondition, cmp.Or(content.Annotations[inspect.RefusalAnnotation], "it has been refused"))
	}
	for _, r := range requests {
		if v := c.volumes.Get(r.Name); v != nil && v.Status.Phase != v1alpha1.VolumeErased {
			demands = append(demands, model.DemandOf(v))
		}
	}
	if len(demands) == len(requests) {
		return demands, nil
	} else if len(demands) > 0 {
		return nil, status.Errorf(codes.AlreadyExists, "only %d of its %d snapshots were asked for at first, as when the controller is interrupted", len(demands), len(requests))
	}
	var first model.Volume
	for i, r := range requests {
		source, err := c.Get(ctx, r.Source)
		if err != nil {
			return nil, err
		}
		if i == 0 {
			first = source
		} else if source.Node != first.Node {
			return nil, status.Errorf(codes.FailedPrecondition, "claim %s is on node %q and claim %s on node %q, and only one node's volumes can be captured at one moment",
				first.Binding(), first.Node, source.Binding(), source.Node)
		}
		demands = append(demands, r.Demand(source.Origin()))
	}
	return demands, c.writeGroup(ctx, group, first.Node, demands)
}

// writeGroup makes the Volumes of a group's snapshots if they all fit, even if the caller gives up.
func (c *controller) writeGroup(ctx context.Context, group, node string, demands []placement.Demand) error {
	lock, _ := c.nodeLocks.LoadOrStore(node, new(sync.Mutex))
	lock.(*sync.Mutex).Lock()
	defer lock.(*sync.Mutex).Unlock()
	if c.term.Err() != nil {
		return errNotLeading
	}
	storage, err := c.Client.NodeStorages.Find(ctx, node) // A refusal is final, so it must not rest on an old report.
	if err != nil {
		return err
	}
	if _, err := placement.Fit(c.capacityBy(storage, node), placement.Request{Claims: demands}); err != nil {
		return fmt.Errorf("node %q: %w", node, err)
	}
	return c.write(ctx, storage, demands, &v1alpha1.VolumeGroup{ID: group, Size: len(demands)})
}

// groupContent returns the content that asks for a group, or nil.
func (c *controller) groupContent(ctx context.Context, group string) (*snapshot.VolumeGroupSnapshotContent, error) {
	if snapshot.GroupContentName(group) == "" {
		return nil, nil
	}
	return c.Client.GroupSnapshotContents.Find(ctx, snapshot.GroupContentName(group))
}

// abandonGroup is abandon for all of a request's snapshots.
func (c *controller) abandonGroup(ctx context.Context, r *spec.CreateVolumeGroupSnapshotRequest, why string) error {
	if err := c.recordGroupRefusal(ctx, r.GetName(), why); err != nil {
		return err
	}
	for _, source := range r.GetSourceVolumeIds() {
		if err := c.abandon(ctx, snapshot.MemberName(r.GetName(), source), why); err != nil {
			return err
		}
	}
	return nil
}

func (c *controller) recordGroupRefusal(ctx context.Context, group, why string) error {
	content, err := c.groupContent(ctx, group)
	if err != nil || content == nil || content.Labels[inspect.RefusedLabel] != "" {
		return err
	}
	return kube.IgnoreNotFound(c.Client.GroupSnapshotContents.Patch(ctx, content, refusalPatch(why, "VolumeGroupSnapshot")))
}

// tidyGroupMember gives up a group's snapshot that was never handed out, if the group is refused or its content has gone.
func (c *controller) tidyGroupMember(ctx context.Context, v *v1alpha1.Volume) error {
	content, err := c.groupContent(ctx, v.Spec.Group.ID)
	if err != nil {
		return err
	}
	if content != nil && content.Labels[inspect.RefusedLabel] == "" {
		c.leftovers.AddAfter(v.Name, callPatience) // Nothing watches those contents.
		return nil
	}
	return c.abandon(ctx, v.Name, "nothing asks for it")
}

// withoutDeletedGroups drops the contents whose group is being deleted. Their VolumeSnapshots may outlast its data.
func (c *controller) withoutDeletedGroups(ctx context.Context, contents []*snapshot.VolumeSnapshotContent) (_ []*snapshot.VolumeSnapshotContent, err error) {
	contents = slices.DeleteFunc(contents, func(content *snapshot.VolumeSnapshotContent) bool {
		if content.Spec.Source.VolumeHandle == "" { // An import may have copied the annotation.
			return false
		}
		group, failure := c.groupContent(ctx, content.Annotations[snapshot.GroupHandleAnnotation])
		err = cmp.Or(err, failure)
		return group != nil && group.DeletionTimestamp != nil
	})
	return contents, err
}
