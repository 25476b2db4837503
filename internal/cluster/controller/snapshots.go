package controller

import (
	"context"
	"fmt"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/client-go/util/retry"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/snapshot"
)

// Snapshot returns the snapshot that the request's VolumeSnapshot already means, or
// else writes a Volume for a new one beside its source, and waits for its agent.
func (c volumes) Snapshot(ctx context.Context, r model.SnapshotRequest) (model.Volume, error) {
	v, err := c.snapshotFor(ctx, r)
	switch {
	case err != nil:
		return model.Volume{}, unavailable(err)
	case v == nil:
		source, err := c.Get(ctx, r.Source)
		if err != nil {
			return model.Volume{}, err
		}
		return c.Create(ctx, r.Demand(source.Origin()), []string{source.Node})
	case v.Status.Phase == v1alpha1.VolumeLost:
		return model.Volume{}, status.Errorf(codes.FailedPrecondition, "node %q: snapshot %q: %s", v.Spec.Node, v.Name, cause(v))
	}
	// One that exists says what its source was, which may have grown or gone since.
	demand := model.DemandOf(v)
	demand.Source, demand.Snapshot = r.Source, true
	return c.Create(ctx, demand, []string{v.Spec.Node})
}

// Snapshots lists the snapshots that have been taken.
func (c volumes) Snapshots(context.Context) (snapshots []model.Volume, _ error) {
	for _, v := range c.volumes.List() {
		if v.Spec.Snapshot != nil && v.Status.Phase == v1alpha1.VolumeReady && !v.Spec.Erase {
			snapshots = append(snapshots, model.VolumeOf(v))
		}
	}
	return snapshots, nil
}

// snapshotFor returns the Volume that answers a request, or nil if a snapshot may be taken now.
func (c volumes) snapshotFor(ctx context.Context, r model.SnapshotRequest) (*v1alpha1.Volume, error) {
	name, object := objectName(r.Name), v1alpha1.SnapshotObject{Namespace: r.ObjectNamespace, Name: r.ObjectName}
	v := c.volumes.Get(name)
	if v != nil && v.Status.Phase == v1alpha1.VolumeErased {
		v = nil
	}
	if v != nil && v.Spec.Published || inspect.ContentName(name) == "" || object.Name == "" {
		return v, nil
	}
	earlier := inspect.LatestSnapshot(c.namesakes(object), object)
	if earlier != nil && earlier.Spec.BoundBy != nil && earlier.Spec.BoundBy.Name == inspect.ContentName(name) {
		return earlier, c.dropReservations(ctx, earlier)
	}
	if err := c.checkUnrefused(ctx, name); err != nil || v != nil {
		return v, err
	}
	if orphan, err := c.orphan(ctx, name); err != nil {
		return nil, err
	} else if orphan != nil {
		return c.store(ctx, orphan)
	}
	if err := c.checkNeverTaken(ctx, object); err != nil || earlier == nil {
		return nil, err
	}
	return c.resolveNameReuse(ctx, earlier, r)
}

// namesakes returns the Volumes, and the orphans without one, that belong to an object of that name.
func (c *controller) namesakes(object v1alpha1.SnapshotObject) []*v1alpha1.Volume {
	all := c.volumes.Indexed(ownerKey(object.Namespace, object.Name))
	for _, node := range c.storages.List() {
		for _, o := range node.Status.Orphans {
			if o.ClaimName == object.Name && c.volumes.Get(o.Name) == nil {
				all = append(all, model.Adopted(node, o))
			}
		}
	}
	return all
}

// store makes or updates a Volume, and returns it once the cache has it.
func (c *controller) store(ctx context.Context, v *v1alpha1.Volume) (*v1alpha1.Volume, error) {
	write := c.Client.Volumes.Update
	if v.UID == "" {
		write = c.Client.Volumes.Create
	}
	stored, err := write(ctx, v)
	if err != nil {
		return nil, err
	}
	return c.volumes.Await(ctx, v.Name, func(now *v1alpha1.Volume) bool {
		return now != nil && now.UID == stored.UID && now.Generation >= stored.Generation
	})
}

// checkNeverTaken refuses a VolumeSnapshot that once had a snapshot. Kubernetes asks again when its content is lost.
func (c volumes) checkNeverTaken(ctx context.Context, object v1alpha1.SnapshotObject) error {
	asker, err := c.Client.Snapshots.In(object.Namespace).Find(ctx, object.Name)
	if err == nil && asker != nil && asker.Status.CreationTime != nil {
		return status.Errorf(codes.FailedPrecondition, "it was taken at %s, no node reports it now, and it is not taken again", asker.Status.CreationTime.UTC())
	}
	return err
}

// resolveNameReuse decides about a VolumeSnapshot that has the name of an earlier snapshot. It
// returns that one if a repair has reserved it, and nil if its name was given up on purpose.
func (c volumes) resolveNameReuse(ctx context.Context, earlier *v1alpha1.Volume, r model.SnapshotRequest) (*v1alpha1.Volume, error) {
	contents, err := inspect.Contents(ctx, c.Client, earlier.Name)
	if err != nil {
		return nil, err
	}
	old := model.VolumeOf(earlier)
	meaning := fmt.Sprintf("the name %s means snapshot %q", old.Binding(), old.Name)
	if i := slices.IndexFunc(contents, func(content *snapshot.VolumeSnapshotContent) bool {
		return content.Spec.VolumeSnapshotRef.UID == "" && !inspect.Released(content) && inspect.SnapshotBinding(content) == old.Binding()
	}); i >= 0 {
		if contents[i].Annotations[inspect.RestoredAnnotation] == "" || earlier.Spec.Source != r.Source || earlier.UID == "" {
			return nil, status.Errorf(codes.FailedPrecondition, "%s, of volume %q: for that one, set source.volumeSnapshotContentName to %s; for a new one, use another name",
				meaning, earlier.Spec.Source, contents[i].Name)
		}
		if earlier, err = c.store(ctx, inspect.GivenTo(earlier, inspect.ContentName(r.Name), old.Binding())); err != nil {
			return nil, err
		}
		return earlier, c.dropReservations(ctx, earlier)
	}
	if slices.ContainsFunc(contents, func(content *snapshot.VolumeSnapshotContent) bool {
		return inspect.Released(content) || inspect.SnapshotBinding(content) != old.Binding()
	}) {
		return nil, nil
	}
	return nil, status.Errorf(codes.FailedPrecondition, "%s, whose objects were lost: for that one, run kubectl berth check --repair; for a new one, use another name", meaning)
}

// dropReservations deletes the contents that a repair made for a snapshot which has its VolumeSnapshot again. They are Retain.
func (c volumes) dropReservations(ctx context.Context, v *v1alpha1.Volume) error {
	contents, err := inspect.Contents(ctx, c.Client, v.Name)
	for _, content := range contents {
		if err == nil && content.Annotations[inspect.RestoredAnnotation] != "" && content.Spec.VolumeSnapshotRef.UID == "" && content.Spec.DeletionPolicy == snapshot.Retain {
			err = c.Client.SnapshotContents.Delete(ctx, content)
		}
	}
	return err
}

// askingContent returns the content that asks for a snapshot of that name, or nil.
func (c *controller) askingContent(ctx context.Context, name string) (*snapshot.VolumeSnapshotContent, error) {
	if inspect.ContentName(name) == "" {
		return nil, nil
	}
	return c.Client.SnapshotContents.Find(ctx, inspect.ContentName(name))
}

func (c *controller) checkUnrefused(ctx context.Context, name string) error {
	content, err := c.askingContent(ctx, name)
	if why := inspect.Refusal(content); why != "" {
		return status.Error(codes.FailedPrecondition, why)
	}
	return err
}

// keepRefusals makes a final error of CreateSnapshot or CreateVolumeGroupSnapshot last, since the snapshotter asks again after any.
func (c *controller) keepRefusals(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	response, err := handle(ctx, request)
	if slices.Contains([]codes.Code{codes.OK, codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.Aborted}, status.Code(err)) {
		return response, err
	}
	var failed error
	if r, ok := request.(*spec.CreateSnapshotRequest); ok && inspect.ContentName(r.GetName()) != "" {
		failed = c.abandon(ctx, objectName(r.GetName()), status.Convert(err).Message())
	} else if r, ok := request.(*spec.CreateVolumeGroupSnapshotRequest); ok {
		failed = c.abandonGroup(ctx, r, status.Convert(err).Message())
	}
	if failed != nil {
		return nil, status.Errorf(codes.Unavailable, "%s; and that cannot be recorded: %v", status.Convert(err).Message(), failed)
	}
	return response, err
}

// abandon refuses a snapshot for good, and has whatever its agent makes of it erased, unless it was handed out.
func (c *controller) abandon(ctx context.Context, name, why string) error {
	if err := c.recordRefusal(ctx, name, why); err != nil {
		return err
	}
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		v, err := c.Client.Volumes.Find(ctx, name)
		if err == nil && v != nil && v.Spec.Snapshot != nil && !v.Spec.Published && !v.Spec.Erase {
			v.Spec.Erase = true
			_, err = c.Client.Volumes.Update(ctx, v)
		}
		return kube.IgnoreNotFound(err)
	})
}

// recordRefusal marks the snapshot's content, which lasts just as long as the snapshotter asks.
func (c *controller) recordRefusal(ctx context.Context, name, why string) error {
	if v := c.volumes.Get(name); v != nil && v.Spec.Group != nil {
		return c.recordGroupRefusal(ctx, v.Spec.Group.ID, why)
	}
	content, err := c.askingContent(ctx, name)
	if err != nil || content == nil || inspect.Refusal(content) != "" {
		return err
	}
	return kube.IgnoreNotFound(c.Client.SnapshotContents.Patch(ctx, content, refusalPatch(why, "VolumeSnapshot")))
}

func refusalPatch(why, kind string) map[string]any {
	return map[string]any{"metadata": map[string]any{
		"labels":      map[string]string{inspect.RefusedLabel: "true"},
		"annotations": map[string]string{inspect.RefusalAnnotation: why + " (this is final: to try again, delete the " + kind + " and make it anew)"},
	}}
}

// tidySnapshot gives up a snapshot that was never handed out, if its agent or its content has gone.
func (c *controller) tidySnapshot(ctx context.Context, v *v1alpha1.Volume) error {
	if silence := nodecapacity.Silence(c.storages.Get(v.Spec.Node)); silence != "" && v.Status.Phase != v1alpha1.VolumeReady {
		return c.abandon(ctx, v.Name, fmt.Sprintf("node %q did not take it: %s", v.Spec.Node, silence))
	}
	if inspect.ContentName(v.Name) == "" || v.Spec.Snapshot.Name == "" || c.tooSoon(v) {
		return nil
	}
	if v.Spec.Group != nil {
		return c.tidyGroupMember(ctx, v)
	}
	if content, err := c.askingContent(ctx, v.Name); err != nil || content != nil {
		return err
	}
	return c.abandon(ctx, v.Name, "nothing asks for it")
}
