package inspect

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/snapshot"
)

// What a VolumeSnapshotContent may be marked with.
const (
	// RefusedLabel means that its snapshot is never to be taken. It is a label
	// because the snapshotter replaces the annotations with those that it last saw.
	RefusedLabel = "berth.io/refused"
	// RefusalAnnotation says why.
	RefusalAnnotation = "berth.io/refusal"
	// RestoredAnnotation means that a repair has made it, for the next VolumeSnapshot of its name.
	RestoredAnnotation = "berth.io/restored"
	// ReleasedAnnotation is Kubernetes' own, and means that its VolumeSnapshot was deleted on purpose.
	ReleasedAnnotation = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
)

// The prefixes to a VolumeSnapshot's UID in the names of its snapshot and its content.
const (
	SnapshotPrefix = "snapshot-"
	ContentPrefix  = "snapcontent-"
)

// ContentName returns the name of the content that asks for a snapshot of that name, or "" if none would.
func ContentName(name string) string {
	if uid, ok := strings.CutPrefix(name, SnapshotPrefix); ok {
		return ContentPrefix + uid
	}
	return ""
}

// SnapshotHandle returns the name of a content's Volume, or "" if it has none or is not berth's.
func SnapshotHandle(content *snapshot.VolumeSnapshotContent) string {
	if content.Spec.Driver != v1alpha1.CSIDriverName {
		return ""
	}
	return cmp.Or(content.Spec.Source.SnapshotHandle, content.Status.SnapshotHandle)
}

// Contents lists the contents that refer to a snapshot. A cluster without their CRD has none.
func Contents(ctx context.Context, client *kube.Client, handle string) ([]*snapshot.VolumeSnapshotContent, error) {
	all, err := client.SnapshotContents.List(ctx)
	return slices.DeleteFunc(all, func(content *snapshot.VolumeSnapshotContent) bool { return SnapshotHandle(content) != handle }), kube.IgnoreNotFound(err)
}

// Released says whether a content or its VolumeSnapshot has been deleted on purpose.
func Released(content *snapshot.VolumeSnapshotContent) bool {
	return content.DeletionTimestamp != nil || content.Annotations[ReleasedAnnotation] != ""
}

// SnapshotBinding returns the VolumeSnapshot that a content names.
func SnapshotBinding(content *snapshot.VolumeSnapshotContent) model.Binding {
	return model.Binding{Namespace: content.Spec.VolumeSnapshotRef.Namespace, Name: content.Spec.VolumeSnapshotRef.Name}
}

// Refusal returns why a content's snapshot is never to be taken, or "".
func Refusal(content *snapshot.VolumeSnapshotContent) string {
	if content == nil || content.Labels[RefusedLabel] == "" {
		return ""
	}
	return cmp.Or(content.Annotations[RefusalAnnotation], "it has been refused")
}

// ReboundSnapshot is Rebound for a snapshot and its contents.
func ReboundSnapshot(v *v1alpha1.Volume, contents []*snapshot.VolumeSnapshotContent) *v1alpha1.Volume {
	bound := slices.DeleteFunc(slices.Clone(contents), func(content *snapshot.VolumeSnapshotContent) bool {
		return content.Spec.VolumeSnapshotRef.UID == "" || Released(content)
	})
	if len(bound) == 0 || v.Spec.Snapshot == nil ||
		slices.ContainsFunc(bound, func(content *snapshot.VolumeSnapshotContent) bool { return names(v, SnapshotBinding(content)) }) {
		return nil
	}
	content := newest(bound, ContentName(v.Name))
	return GivenTo(v, content.Name, SnapshotBinding(content))
}

// LatestSnapshot returns the snapshot that a VolumeSnapshot's name last meant, or nil.
func LatestSnapshot(volumes []*v1alpha1.Volume, name v1alpha1.SnapshotObject) (latest *v1alpha1.Volume) {
	for _, v := range volumes {
		if v.Spec.Snapshot == nil || *v.Spec.Snapshot != name || !v.Spec.Published || v.Spec.Erase || v.Spec.Forgotten {
			continue
		}
		if latest == nil || model.VolumeOf(v).SnapshotTime.After(model.VolumeOf(latest).SnapshotTime) {
			latest = v
		}
	}
	return latest
}
