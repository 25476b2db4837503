package standalone

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/control"
	"berth.io/berth/internal/manifest"
	"berth.io/berth/internal/placement"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
	"berth.io/berth/internal/storage"
)

// Place returns the volumes that the set would make, or a
// *manifest.Error for what could not start. Disks that are being wiped will do.
// It changes nothing, and takes a root that it may not read for an empty one.
func (m Machine) Place(ctx context.Context, set *manifest.Set, stored store.Objects) ([]placement.Volume, error) {
	p := placer{machine: m, objects: overlay(stored, set)}
	view, err := storage.LookOrEmpty(ctx, storage.Config{Root: m.Root})
	if err != nil {
		return nil, err
	}
	volumes, err := view.Volumes()
	if err != nil {
		return nil, err
	}
	if view, err = view.Preview(ctx, m.pools(p.objects)); errors.Is(err, storage.ErrInvalid) {
		return nil, control.BadInput(err)
	} else if err != nil {
		return nil, err
	}
	p.room, p.unclaimed = view.Room(), unclaimed(volumes, stored)
	var problems problems
	for _, d := range set.Documents {
		problems.add(d.Locate(p.placeClaims(d.Object)))
	}
	for _, d := range set.Documents {
		problems.add(d.Locate(p.placePods(d.Object)))
	}
	return p.volumes, problems.err()
}

type placer struct {
	machine Machine
	objects store.Objects
	room    placement.Node
	volumes []placement.Volume
	// unclaimed volumes go back to their claims, which then need no room.
	unclaimed map[manifest.Key]string
}

// placeClaims places a claim, or those that a workload or pod makes from templates.
func (p *placer) placeClaims(object manifest.Object) field.ErrorList {
	path, claims := field.NewPath("spec", "volumeClaimTemplates"), workload.Full(object).Claims
	for _, pod := range PodsOf(object) {
		claims = append(claims, workload.EphemeralClaims(pod)...)
	}
	if claim, ok := object.(*corev1.PersistentVolumeClaim); ok {
		path, claims = field.NewPath("spec", "resources", "requests").Key("storage"), append(claims, claim)
	}
	var request placement.Request
	for _, claim := range claims {
		if old, ok := p.objects[manifest.KeyOf(claim)].(*corev1.PersistentVolumeClaim); ok && old.Spec.VolumeName != "" || p.unclaimed[manifest.KeyOf(claim)] != "" {
			continue
		}
		demand, _, err := p.machine.demandOf(claim, p.objects)
		if err != nil {
			return field.ErrorList{field.Forbidden(field.NewPath("spec"), err.Error())}
		}
		request.Claims = append(request.Claims, demand)
	}
	plan, err := p.fit(request)
	if err != nil {
		return field.ErrorList{field.Forbidden(path, err.Error())}
	}
	p.room, p.volumes = plan.Left, append(p.volumes, plan.Volumes...)
	return nil
}

// placePods checks each pod alone, since pods can take turns with disks by limit.
func (p *placer) placePods(object manifest.Object) field.ErrorList {
	pods := PodsOf(object)
	if len(pods) == 0 {
		return nil
	}
	err := p.machine.suits(pods[0])
	if err == nil {
		_, err = p.fit(placement.Request{Disks: placement.DisksByLimit(pods[0])})
	}
	if err != nil {
		return field.ErrorList{field.Forbidden(field.NewPath("spec"), err.Error())}
	}
	return nil
}

func (p *placer) fit(request placement.Request) (placement.Plan, error) {
	plan, err := placement.Fit(p.room, request)
	if misfit, ok := errors.AsType[*placement.Misfit](err); ok && misfit.MissingDisks > 0 && misfit.MissingDisks <= misfit.Wiping {
		return placement.Plan{Left: p.room}, nil
	}
	return plan, err
}

// PodsOf returns the pods that a new object runs at once.
func PodsOf(object manifest.Object) []*corev1.Pod {
	if pod, ok := object.(*corev1.Pod); ok {
		return []*corev1.Pod{pod}
	}
	return workload.Full(object).Pods
}

func (m Machine) demandOf(claim *corev1.PersistentVolumeClaim, objects store.Objects) (placement.Demand, *storagev1.StorageClass, error) {
	class, err := m.classOf(claim, objects)
	if err != nil {
		return placement.Demand{}, nil, err
	}
	demand, err := placement.FromClaim(claim, class)
	return demand, class, err
}
