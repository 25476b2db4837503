package standalone

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/store"
)

// A VolumeGroupSnapshot is stored together with a VolumeSnapshot of each claim that it then selects.
// Those members are copies like any other, but one call takes them all, and they go only with their group.

// membersOf returns the VolumeSnapshots of a group, and none for the name "".
func membersOf(objects store.Objects, namespace, group string) []*snapshot.VolumeSnapshot {
	if group == "" {
		return nil
	}
	return slices.DeleteFunc(store.List[*snapshot.VolumeSnapshot](objects), func(s *snapshot.VolumeSnapshot) bool {
		return s.Namespace != namespace || s.Status.VolumeGroupSnapshotName != group
	})
}

// fellows returns the members of the group that an object is or is in.
func fellows(object manifest.Object, objects store.Objects) []*snapshot.VolumeSnapshot {
	switch object := object.(type) {
	case *snapshot.VolumeGroupSnapshot:
		return membersOf(objects, object.Namespace, object.Name)
	case *snapshot.VolumeSnapshot:
		return membersOf(objects, object.Namespace, object.Status.VolumeGroupSnapshotName)
	}
	return nil
}

// unmadeMembers returns those of a stored group, which applying it waits for, or asks for again.
func unmadeMembers(object manifest.Object, stored store.Objects) (members store.Items) {
	if group, ok := object.(*snapshot.VolumeGroupSnapshot); ok {
		for _, member := range fellows(group, stored) {
			if unmade(member) {
				members = append(members, member)
			}
		}
	}
	return members
}

// newMembers returns the VolumeSnapshots for the new groups among items. It refuses an item that would change a member.
func newMembers(items store.Items, stored, all store.Objects) (members store.Items, _ error) {
	for _, object := range items {
		key := manifest.KeyOf(object)
		if old, ok := stored.At(key).(*snapshot.VolumeSnapshot); ok && old.Status.VolumeGroupSnapshotName != "" && object != manifest.Object(old) {
			return nil, fmt.Errorf("%s belongs to VolumeGroupSnapshot %s; use another name", key, old.Status.VolumeGroupSnapshotName)
		}
		if group, ok := object.(*snapshot.VolumeGroupSnapshot); ok && stored.At(key) == nil {
			more, err := selectMembers(group, all.With(members...))
			if err != nil {
				return nil, fmt.Errorf("%s: %w", key, err)
			}
			members = append(members, more...)
		}
	}
	return members, nil
}

func selectMembers(group *snapshot.VolumeGroupSnapshot, all store.Objects) (members store.Items, _ error) {
	selector, err := metav1.LabelSelectorAsSelector(group.Spec.Source.Selector)
	if err != nil {
		return nil, fmt.Errorf("spec.source.selector: %w", err)
	}
	if len(fellows(group, all)) > 0 {
		return nil, errors.New("metadata.name: one of this name is being erased; apply it again once that is done")
	}
	class, classed := store.Get[*snapshot.VolumeGroupSnapshotClass](all, "", group.Spec.VolumeGroupSnapshotClassName)
	for _, claim := range store.List[*corev1.PersistentVolumeClaim](all) {
		if claim.Namespace != group.Namespace || claim.DeletionTimestamp != nil || !selector.Matches(labels.Set(claim.Labels)) {
			continue
		}
		member := stamp(&snapshot.VolumeSnapshot{
			TypeMeta:   metav1.TypeMeta{APIVersion: snapshot.APIVersion, Kind: "VolumeSnapshot"},
			ObjectMeta: metav1.ObjectMeta{Namespace: group.Namespace, Name: snapshot.JoinNames(group.Name, claim.Name)},
			Spec:       snapshot.Spec{Source: snapshot.Source{PersistentVolumeClaimName: claim.Name}},
		})
		member.Status = snapshot.Status{VolumeGroupSnapshotName: group.Name, Retained: classed && class.DeletionPolicy == snapshot.Retain}
		if all.At(manifest.KeyOf(member)) != nil {
			return nil, fmt.Errorf("metadata.name: its snapshot of claim %q would be %s, which exists; use another name", claim.Name, manifest.KeyOf(member))
		}
		members = append(members, member)
	}
	if len(members) == 0 {
		return nil, fmt.Errorf("spec.source.selector: it selects no claim in namespace %q", group.Namespace)
	}
	return members, nil
}

// groupPool returns the Pool that the class of a member's group names, or "".
func groupPool(member *snapshot.VolumeSnapshot, objects store.Objects) string {
	if group, ok := store.Get[*snapshot.VolumeGroupSnapshot](objects, member.Namespace, member.Status.VolumeGroupSnapshotName); ok {
		if class, ok := store.Get[*snapshot.VolumeGroupSnapshotClass](objects, "", group.Spec.VolumeGroupSnapshotClassName); ok {
			return class.ForMembers().Pool()
		}
	}
	return ""
}

// memberFor is snapshotFor for a group's member. It starts the copies of them all.
func (n *Node) memberFor(s *snapshot.VolumeSnapshot, objects store.Objects) (model.Volume, error) {
	members := fellows(s, objects)
	var found []model.Volume
	for _, member := range members {
		if v, err := n.agent.Volumes.Get(member.Status.BoundVolumeSnapshotContentName); err == nil {
			found = append(found, v)
		} else if v, ok := n.unclaimed().forSnapshot(member); ok {
			found = append(found, v)
		}
	}
	if len(found) > 0 {
		kept, _ := n.unclaimed().forSnapshot(s)
		if len(found) < len(members) || slices.ContainsFunc(found, func(v model.Volume) bool { return !v.SnapshotTime.Equal(kept.SnapshotTime) }) {
			return kept, fmt.Errorf("volume %s is kept for a snapshot of its group, and they would not all be of one moment; give the group another name", found[0].Name)
		}
		return kept, nil
	}
	var requests []model.SnapshotRequest
	for _, member := range members {
		if n.copies[manifest.KeyOf(member)] != nil || !pending(member) {
			return model.Volume{}, fmt.Errorf("%s of its group was not made", manifest.KeyOf(member))
		}
		source := placement.DataSource{Namespace: s.Namespace, Name: member.Spec.Source.PersistentVolumeClaimName}
		origin, err := volumeFinder(n.agent.Volumes.Get).sources(objects)(source)
		if err != nil {
			return model.Volume{}, fmt.Errorf("%s %w", source, err)
		}
		requests = append(requests, model.SnapshotRequest{
			Name: newVolumeName(member), Source: origin.Name, Pool: groupPool(member, objects), ObjectNamespace: member.Namespace, ObjectName: member.Name,
		})
	}
	n.startGroup(members, requests)
	return model.Volume{}, stillCopying(manifest.KeyOf(s))
}

// startGroup is startCopy for several snapshots. Stopping one stops them all.
func (n *Node) startGroup(members []*snapshot.VolumeSnapshot, requests []model.SnapshotRequest) {
	ctx, abandon := context.WithCancel(n.life)
	done := make(chan struct{})
	var calls []*copyCall
	for _, member := range members {
		call := &copyCall{source: copySource(member), abandon: abandon, done: done}
		n.copies[manifest.KeyOf(member)], calls = call, append(calls, call)
	}
	go func() {
		defer n.wake()
		defer close(done)
		defer abandon()
		_, err := n.agent.Volumes.SnapshotTogether(ctx, requests, nil, nil)
		for _, call := range calls {
			call.err = err
		}
	}()
}

// reportGroups gives each group the status of its members.
func (n *Node) reportGroups() error {
	return n.store.Edit(func(objects store.Objects) {
		for _, group := range store.List[*snapshot.VolumeGroupSnapshot](objects) {
			next := *group
			next.Status = snapshot.GroupStatus{ReadyToUse: true}
			for _, member := range fellows(group, objects) {
				next.Status.ReadyToUse, next.Status.CreationTime = next.Status.ReadyToUse && member.Status.ReadyToUse, member.Status.CreationTime
				if next.Status.Error.Message == "" {
					next.Status.Error = member.Status.Error
				}
			}
			if !equality.Semantic.DeepEqual(group.Status, next.Status) {
				objects.Put(&next)
			}
		}
	})
}

func (n *Node) dropGroup(objects store.Objects, group *snapshot.VolumeGroupSnapshot, erase bool) (string, error) {
	if !erase {
		return fmt.Sprintf("kept; to erase its snapshots, run: berth delete volumegroupsnapshot %s -n %s --yes", group.Name, group.Namespace), nil
	}
	done, needed := []string{"deleted"}, neededSources(objects)
	for _, member := range fellows(group, objects) {
		if err := n.checkStill(snapshotName(member)); err != nil {
			return "", err
		}
		if user := needed[manifest.KeyOf(member)]; user != nil && !unmade(member) {
			return "", fmt.Errorf("%s has yet to make a volume from %s; wait until it has, or delete %[1]s first", manifest.KeyOf(user), manifest.KeyOf(member))
		}
		done = append(done, fmt.Sprintf("snapshot %s %s", member.Name, n.dropSnapshot(objects, member, true)))
	}
	objects.Delete(manifest.KeyOf(group))
	return strings.Join(done, "; "), nil
}
