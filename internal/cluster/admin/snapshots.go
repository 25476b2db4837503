package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/snapshot"
)

// checkSnapshots compares the snapshots' Volumes with the VolumeSnapshotContents.
func (c *checker) checkSnapshots(ctx context.Context) error {
	// In this order, a snapshot that has been handed out has its Volume and its content.
	before, err1 := c.SnapshotContents.List(ctx)
	volumes, err2 := c.Volumes.List(ctx)
	contents, err3 := c.SnapshotContents.List(ctx)
	askers, err4 := c.Snapshots.Map(ctx)
	if err := cmp.Or(err2, kube.IgnoreNotFound(cmp.Or(err1, err3, err4))); err != nil {
		return err
	}
	known, referring := map[string]bool{}, map[string][]*snapshot.VolumeSnapshotContent{}
	for _, content := range contents {
		handle := inspect.SnapshotHandle(content)
		referring[handle] = append(referring[handle], content)
	}
	for _, v := range volumes {
		if known[v.Name] = v.Spec.Snapshot != nil; !known[v.Name] || !v.Spec.Published || v.Spec.Erase || v.Spec.Forgotten {
			continue
		}
		switch {
		case apierrors.IsNotFound(cmp.Or(err3, err4)):
			c.note("snapshot "+v.Name, "it has no VolumeSnapshotContent, and the cluster has no snapshot CRDs: install them first")
		case slices.ContainsFunc(contents, func(content *snapshot.VolumeSnapshotContent) bool { return awaitsAnswer(content, v) }):
		case slices.ContainsFunc(referring[v.Name], func(content *snapshot.VolumeSnapshotContent) bool { return accountsFor(content, askers) }):
			c.rebind(ctx, "snapshot "+v.Name, v, func(v *v1alpha1.Volume) *v1alpha1.Volume { return inspect.ReboundSnapshot(v, referring[v.Name]) })
		case c.undisputed("snapshot "+v.Name, v):
			latest := inspect.LatestSnapshot(volumes, *v.Spec.Snapshot) == v
			c.restoreContent(ctx, v, askers[model.VolumeOf(v).Binding().String()], latest, contents)
		}
	}
	for _, content := range before {
		switch handle := inspect.SnapshotHandle(content); {
		case content.DeletionTimestamp != nil:
		case handle == "" && inspect.Refusal(content) != "":
			c.note("volumesnapshot "+inspect.SnapshotBinding(content).String(), "it was not taken: "+inspect.Refusal(content))
		case handle != "" && !known[handle]:
			c.note("volumesnapshotcontent "+content.Name, fmt.Sprintf("its snapshot %s has no Volume", handle))
		}
	}
	return nil
}

// awaitsAnswer says whether a content has asked for that snapshot, and the snapshotter has yet to record it.
func awaitsAnswer(content *snapshot.VolumeSnapshotContent, v *v1alpha1.Volume) bool {
	return content.Spec.Source.SnapshotHandle == "" && content.Status.SnapshotHandle == "" && answers(v, content.Name)
}

// answers says whether a snapshot is the one that the controller gives to a content of that name.
func answers(v *v1alpha1.Volume, content string) bool {
	return content == inspect.ContentName(v.Name) || v.Spec.BoundBy != nil && content == v.Spec.BoundBy.Name
}

// accountsFor is false for a content whose VolumeSnapshot was lost, rather than deleted.
func accountsFor(content *snapshot.VolumeSnapshotContent, askers map[string]*snapshot.VolumeSnapshot) bool {
	uid, asker := content.Spec.VolumeSnapshotRef.UID, askers[inspect.SnapshotBinding(content).String()]
	return uid == "" || inspect.Released(content) || asker != nil && asker.UID == uid
}

// restoreContent makes a snapshot's content. The VolumeSnapshot of its name may be nil.
func (c *checker) restoreContent(ctx context.Context, v *v1alpha1.Volume, asker *snapshot.VolumeSnapshot, latest bool, existing []*snapshot.VolumeSnapshotContent) {
	const problem = "no VolumeSnapshotContent gives it to a VolumeSnapshot"
	if v.Spec.Snapshot.Name == "" {
		c.note("snapshot "+v.Name, problem+", and it is left alone, because nothing says whose it is")
		return
	}
	content := contentFor(v)
	if slices.ContainsFunc(existing, func(other *snapshot.VolumeSnapshotContent) bool { return other.Name == content.Name }) {
		content.Name, content.GenerateName = "", v.Name+"-"
	}
	done := "made its VolumeSnapshotContent again, as Retain, " + reserveContent(content, v, asker, latest)
	c.repair("snapshot "+v.Name, problem, done, func() error {
		_, err := c.SnapshotContents.Create(ctx, content)
		return err
	})
}

func contentFor(v *v1alpha1.Volume) *snapshot.VolumeSnapshotContent {
	content := &snapshot.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: v.Name, Annotations: map[string]string{inspect.RestoredAnnotation: "true"}},
		Spec: snapshot.ContentSpec{
			Driver: v1alpha1.CSIDriverName, DeletionPolicy: snapshot.Retain, Source: snapshot.ContentSource{SnapshotHandle: v.Name},
			SourceVolumeMode:  corev1.PersistentVolumeFilesystem,
			VolumeSnapshotRef: corev1.ObjectReference{APIVersion: snapshot.APIVersion, Kind: "VolumeSnapshot", Namespace: v.Spec.Snapshot.Namespace, Name: v.Spec.Snapshot.Name},
		},
	}
	if v.Spec.FSType == "" {
		content.Spec.SourceVolumeMode = corev1.PersistentVolumeBlock
	}
	return content
}

// reserveContent says which VolumeSnapshot may have the content, and returns that in words.
func reserveContent(content *snapshot.VolumeSnapshotContent, v *v1alpha1.Volume, asker *snapshot.VolumeSnapshot, latest bool) string {
	ref, name := &content.Spec.VolumeSnapshotRef, model.VolumeOf(v).Binding().String()
	switch {
	case asker != nil && asker.Spec.Source.VolumeSnapshotContentName == "" && answers(v, inspect.ContentPrefix+string(asker.UID)):
		// Kubernetes binds it only to a content that asks for a snapshot. The controller answers with this one.
		content.Name, ref.UID = inspect.ContentPrefix+string(asker.UID), asker.UID
		content.Spec.Source, content.Spec.VolumeSnapshotClassName = snapshot.ContentSource{VolumeHandle: v.Spec.Source}, asker.Spec.VolumeSnapshotClassName
		return "for VolumeSnapshot " + name
	case asker != nil && asker.Spec.Source.VolumeSnapshotContentName != "" && (latest || answers(v, asker.Spec.Source.VolumeSnapshotContentName)):
		content.Name, ref.UID = asker.Spec.Source.VolumeSnapshotContentName, asker.UID
		return "for VolumeSnapshot " + name
	case latest:
		return "for the next VolumeSnapshot named " + name
	}
	ref.UID = types.UID(strings.TrimPrefix(v.Name, inspect.SnapshotPrefix))
	content.Annotations[inspect.ReleasedAnnotation] = "yes"
	return "and left it unbound, because a later snapshot has the name " + name
}
