package manifest

import (
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec/check"
	"berth.io/berth/internal/model/schedule"
	"berth.io/berth/internal/model/snapshot"
)

func (v *validator) groupSnapshot(g *snapshot.VolumeGroupSnapshot, source *field.Path) {
	if g.Spec.Source.VolumeGroupSnapshotContentName != "" {
		v.Add(field.Forbidden(source.Child("volumeGroupSnapshotContentName"), "a group that exists cannot be named; give each of its snapshots to a VolumeSnapshot"))
	} else if v.Require(source.Child("selector"), g.Spec.Source.Selector != nil, "select the claims by their labels") {
		v.Add(metavalidation.ValidateLabelSelector(g.Spec.Source.Selector, metavalidation.LabelSelectorValidationOptions{}, source.Child("selector"))...)
	}
}

func (v *validator) snapshotPolicy(p *v1alpha1.SnapshotPolicy, spec *field.Path) {
	v.Forbid(field.NewPath("metadata", "name"), len(p.Name) > content.LabelValueMaxLength, "a SnapshotPolicy's name has at most 63 characters")
	if _, err := schedule.Parse(p.Spec.Schedule, p.Spec.TimeZone); err != nil {
		name, problem, _ := strings.Cut(err.Error(), ": ")
		v.Add(field.Forbidden(spec.Child(name), problem))
	}
	v.Add(metavalidation.ValidateLabelSelector(p.Spec.Claims.Selector, metavalidation.LabelSelectorValidationOptions{}, spec.Child("claims", "selector"))...)
	keep := &p.Spec.Keep
	for i, count := range []*int32{&keep.Last, &keep.Hourly, &keep.Daily, &keep.Weekly, &keep.Monthly, &keep.Yearly} {
		check.AtLeast(&v.List, spec.Child("keep", strings.Fields("last hourly daily weekly monthly yearly")[i]), count, 0)
	}
}

// keepGroup refuses a VolumeGroupSnapshot that was saved from a cluster. Taken again, its name would come to mean today's data.
func keepGroup(g *snapshot.VolumeGroupSnapshot) []string {
	if g.UID == "" || g.Spec.Source.Selector == nil {
		return nil
	}
	g.Spec.Source = snapshot.GroupSource{VolumeGroupSnapshotContentName: "groupsnapcontent-" + string(g.UID)}
	return []string{"saved from a cluster; to take a new group of snapshots it must lose its uid"}
}
