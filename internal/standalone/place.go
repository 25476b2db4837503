package standalone

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
	"berth.io/berth/internal/storage"
)

// Place returns the volumes that the set would make, or a
// *manifest.Error for what could not start. Disks that are being wiped will do.
// It changes nothing, and takes a root that it may not read for an empty one.
func (m Machine) Place(ctx context.Context, set *manifest.Set, stored store.Objects) ([]placement.Volume, error) {
	p, view, err := m.newPlacer(ctx, stored, overlay(stored, set))
	if err != nil {
		return nil, err
	}
	var problems problems
	for _, d := range set.Documents {
		errs := p.placeChange(p.objects[manifest.KeyOf(d.Object)])
		if len(errs) == 0 {
			errs = p.placeClaims(d.Object)
		}
		problems.add(d.Locate(errs))
	}
	for _, d := range set.Documents {
		problems.add(d.Locate(p.placePods(d.Object)))
		if pods := PodsOf(d.Object); len(pods) > 0 {
			if err := m.checkDevices(ctx, pods[0], dra.Disks(view), p.objects); err != nil {
				problems.add(d.Locate(field.ErrorList{field.Forbidden(field.NewPath("spec"), err.Error())}))
			}
		}
	}
	return p.volumes, problems.err()
}

type placer struct {
	machine  Machine
	objects  store.Objects
	view     *storage.View
	capacity placement.Node
	volumes  []placement.Volume
	find     volumeFinder
	// unclaimed volumes go back to their claims, which then need no space.
	unclaimed unclaimed
}

// newPlacer looks at the root as it would be if objects replaced those that are stored.
func (m Machine) newPlacer(ctx context.Context, stored, objects store.Objects) (*placer, *storage.View, error) {
	view, err := storage.LookOrEmpty(ctx, storage.Config{Root: m.Root})
	if err != nil {
		return nil, nil, err
	}
	if view, err = view.Preview(ctx, m.pools(objects)); errors.Is(err, model.ErrInvalid) {
		return nil, nil, control.BadInput(err)
	} else if err != nil {
		return nil, nil, err
	}
	volumes, err := view.Volumes()
	if err != nil {
		return nil, nil, err
	}
	return &placer{machine: m, objects: objects, view: view, capacity: view.Capacity(), find: finderOf(volumes), unclaimed: findUnclaimed(volumes, stored)}, view, nil
}

// placeChange checks what an object, as it will be stored, asks of volumes that exist.
func (p *placer) placeChange(object manifest.Object) field.ErrorList {
	var err error
	path := field.NewPath("spec")
	switch object := object.(type) {
	case *snapshot.VolumeSnapshot:
		path, err = path.Child("source"), p.placeSnapshot(object)
	case *corev1.PersistentVolumeClaim:
		switch {
		case namesVolume(object):
			path = path.Child("volumeName")
			_, err = p.machine.namedVolume(object, p.objects, p.find)
		case !unmade(object):
			path = path.Child("resources", "requests").Key("storage")
			p.capacity, err = p.fitGrowth(object)
		case p.unclaimed[manifest.KeyOf(object)] != nil:
			_, err = p.unclaimed.forClaim(object, p.objects, p.find)
		default:
			if _, _, err = p.machine.demandOf(object, p.objects, p.find); errors.Is(err, placement.ErrSourcePending) {
				err = nil
			}
		}
	}
	if err != nil {
		return field.ErrorList{field.Forbidden(path, err.Error())}
	}
	return nil
}

func (p *placer) placeSnapshot(s *snapshot.VolumeSnapshot) error {
	source := placement.DataSource{Namespace: s.Namespace, Name: s.Spec.Source.PersistentVolumeClaimName}
	if _, kept := p.unclaimed.forSnapshot(s); kept || s.Status.ReadyToUse || source.Name == "" {
		return nil
	}
	origin, err := p.find.sources(p.objects)(source)
	if errors.Is(err, placement.ErrSourcePending) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%s %w", source, err)
	}
	plan, err := placement.Fit(p.capacity, placement.Request{Claims: []placement.Demand{placement.SnapshotOf(origin, s.Name)}})
	if err == nil {
		p.capacity = plan.Left
	}
	return err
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
	request, err := p.request(claims)
	if err != nil {
		return field.ErrorList{field.Forbidden(field.NewPath("spec"), err.Error())}
	}
	plan, err := p.fit(request)
	if err != nil {
		return field.ErrorList{field.Forbidden(path, err.Error())}
	}
	p.capacity, p.volumes = plan.Left, append(p.volumes, plan.Volumes...)
	return nil
}

// request is what those of the claims that have no volume yet ask for.
func (p *placer) request(claims []*corev1.PersistentVolumeClaim) (request placement.Request, _ error) {
	for _, claim := range claims {
		if old, ok := p.objects[manifest.KeyOf(claim)].(*corev1.PersistentVolumeClaim); ok && old.Spec.VolumeName != "" || p.unclaimed[manifest.KeyOf(claim)] != nil {
			continue
		}
		demand, _, err := p.machine.demandOf(claim, p.objects, p.find)
		if errors.Is(err, placement.ErrSourcePending) {
			continue
		} else if err != nil {
			return request, err
		}
		request.Claims = append(request.Claims, demand)
	}
	return request, nil
}

// placePods checks each pod alone, since pods can take turns with disks by limit.
func (p *placer) placePods(object manifest.Object) field.ErrorList {
	pods := PodsOf(object)
	if len(pods) == 0 {
		return nil
	}
	if all := p.machine.Allocatable; all != nil {
		if shortage := allocatable.NewCapacity(all).Lacks(allocatable.Requests(pods[0])); shortage != nil {
			return field.ErrorList{field.Forbidden(field.NewPath("spec"), shortage.Error()+"; lower its resources")}
		}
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
	plan, err := placement.Fit(p.capacity, request)
	if misfit, ok := errors.AsType[*placement.Misfit](err); ok && misfit.Wiping > 0 && misfit.MissingDisks <= misfit.Wiping {
		return placement.Plan{Left: p.capacity}, nil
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

func (m Machine) demandOf(claim *corev1.PersistentVolumeClaim, objects store.Objects, find volumeFinder) (placement.Demand, *storagev1.StorageClass, error) {
	class, err := m.classOf(claim, objects)
	if err != nil {
		return placement.Demand{}, nil, err
	}
	demand, err := placement.FromClaim(claim, class, find.sources(objects))
	return demand, class, err
}
