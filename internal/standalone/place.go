package standalone

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/report"
)

// Place returns the volumes that the set would make, or a
// *manifest.Error for what could not start. Disks that are being wiped will do.
// It changes nothing, and takes a root that it may not read for an empty one.
func (m Machine) Place(ctx context.Context, set *manifest.Set, stored store.Objects) ([]placement.Volume, error) {
	p, err := m.newPlacer(ctx, stored, overlay(stored, set))
	if err != nil {
		return nil, err
	}
	p.placed = map[manifest.Key]string{}
	for _, d := range set.Documents {
		p.pods = append(p.pods, PodsOf(d.Object)...)
	}
	var problems problems
	for _, d := range set.Documents {
		errs := p.placeChange(p.objects.At(manifest.KeyOf(d.Object)))
		if len(errs) == 0 {
			errs = p.placeClaims(d.Object)
		}
		problems.add(d.Locate(errs))
	}
	for _, d := range set.Documents {
		problems.add(d.Locate(p.placePods(d.Object)))
		if pods := PodsOf(d.Object); len(pods) > 0 {
			problems.add(d.Locate(forbidden(field.NewPath("spec"), m.checkDevices(ctx, pods[0], dra.Disks(p.view), p.objects))))
		}
	}
	return p.volumes, problems.err()
}

type placer struct {
	machine  Machine
	objects  store.Objects
	view     *report.View
	capacity placement.Node
	volumes  []placement.Volume
	find     volumeFinder
	// unclaimed volumes go back to their claims, which then need no space.
	unclaimed unclaimed
	// pods are those that the set would run, and placed has the pools of the claims that have been given space.
	pods   []*corev1.Pod
	placed map[manifest.Key]string
	// needSources makes a data source that is not ready an error. Otherwise its copy needs no space yet.
	needSources bool
}

// newPlacer looks at the root as it would be if objects replaced those that are stored.
func (m Machine) newPlacer(ctx context.Context, stored, objects store.Objects) (*placer, error) {
	view, err := storage.LookOrEmpty(ctx, storage.Config{Root: m.Root})
	if err != nil {
		return nil, err
	}
	if view, err = view.Preview(ctx, m.pools(objects)); errors.Is(err, model.ErrInvalid) {
		return nil, control.BadInput(err)
	} else if err != nil {
		return nil, err
	}
	volumes, err := view.Volumes()
	if err != nil {
		return nil, err
	}
	return &placer{machine: m, objects: objects, view: view, capacity: view.Capacity(), find: finderOf(volumes), unclaimed: findUnclaimed(volumes, stored)}, nil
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
	return forbidden(path, err)
}

// forbidden blames a field for err, which may be nil.
func forbidden(path *field.Path, err error) field.ErrorList {
	if err == nil {
		return nil
	}
	return field.ErrorList{field.Forbidden(path, err.Error())}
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
	plan, err := placement.Fit(p.capacity, placement.Request{Claims: []placement.Demand{placement.SnapshotOf(origin, s.Name, snapshotPool(s, p.objects))}})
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
		return forbidden(field.NewPath("spec"), err)
	}
	plan, err := p.fit(request)
	if err != nil {
		return forbidden(path, err)
	}
	p.capacity, p.volumes = plan.Left, append(p.volumes, plan.Volumes...)
	for _, d := range request.Claims {
		p.placed[store.KeyFor[*corev1.PersistentVolumeClaim](d.ClaimNamespace, d.ClaimName)] = d.Pool
	}
	return nil
}

// request is what those of the claims that have no volume yet ask for. A claim
// that must not share a disk brings the rest of its pod's claims with it.
func (p *placer) request(claims []*corev1.PersistentVolumeClaim) (request placement.Request, _ error) {
	asked := sets.New[string]()
	for _, claim := range claims {
		found, err := p.resolve(claim)
		if err != nil {
			return request, err
		} else if found.Settled || asked.Has(claim.Name) {
			continue
		}
		more := placement.Request{Claims: []placement.Demand{found.Demand}}
		if claim.Annotations[v1alpha1.SpreadAnnotation] != "" {
			if user := usersAmong(p.pods)[manifest.KeyOf(claim)]; user != nil {
				if more, err = p.podRequest(user, claims...); err != nil {
					return request, err
				}
			}
		}
		for _, d := range more.Claims {
			if !asked.Has(d.ClaimName) {
				request.Claims = append(request.Claims, d)
			}
			asked.Insert(d.ClaimName)
		}
		request.Apart = append(request.Apart, more.Apart...)
	}
	return request, nil
}

// podRequest is what a pod asks for. Its claims are those that are given, or else among the placer's objects.
func (p *placer) podRequest(pod *corev1.Pod, unstored ...*corev1.PersistentVolumeClaim) (placement.Request, error) {
	return podspec.StorageRequest(pod, func(name string) (podspec.Claim, error) {
		if i := slices.IndexFunc(unstored, func(c *corev1.PersistentVolumeClaim) bool { return c.Name == name }); i >= 0 {
			return p.resolve(unstored[i])
		}
		if claim, ok := store.Get[*corev1.PersistentVolumeClaim](p.objects, pod.Namespace, name); ok {
			return p.resolve(claim)
		}
		return podspec.Claim{}, nil
	})
}

// resolve says what a claim still needs.
func (p *placer) resolve(claim *corev1.PersistentVolumeClaim) (podspec.Claim, error) {
	key := manifest.KeyOf(claim)
	if old, ok := p.objects.At(key).(*corev1.PersistentVolumeClaim); ok && old.Spec.VolumeName != "" {
		volume, _ := p.find(old.Spec.VolumeName) // One that is lost is in no pool.
		return podspec.SettledClaim(claim, volume.Pool), nil
	} else if kept := p.unclaimed[key]; len(kept) > 0 {
		return podspec.SettledClaim(claim, kept[0].Pool), nil
	} else if reserved, err := p.find(newVolumeName(claim)); err == nil {
		return podspec.SettledClaim(claim, reserved.Pool), nil
	} else if pool, ok := p.placed[key]; ok {
		return podspec.SettledClaim(claim, pool), nil
	}
	demand, _, err := p.machine.demandOf(claim, p.objects, p.find)
	if errors.Is(err, placement.ErrSourcePending) && !p.needSources {
		return podspec.SettledClaim(claim, ""), nil
	}
	return podspec.Claim{Object: claim, Demand: demand}, err
}

// placePods checks each pod alone, since pods can take turns with disks by limit.
func (p *placer) placePods(object manifest.Object) field.ErrorList {
	pods := PodsOf(object)
	if len(pods) == 0 {
		return nil
	}
	classed, err := withRuntimeClass(pods[0], p.objects)
	if err != nil {
		return forbidden(field.NewPath("spec"), err)
	}
	if all := p.machine.Allocatable; all != nil {
		if shortage := allocatable.NewCapacity(all).Lacks(allocatable.Requests(classed)); shortage != nil {
			return field.ErrorList{field.Forbidden(field.NewPath("spec"), shortage.Error()+"; lower its resources")}
		}
	}
	if err = p.machine.suits(classed); err == nil {
		// Each claim is given its space, and has its faults reported, at its own document.
		request, _ := p.podRequest(pods[0])
		_, err = p.fit(placement.Request{Disks: placement.DisksByLimit(pods[0]), Apart: request.Apart})
	}
	return forbidden(field.NewPath("spec"), err)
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
