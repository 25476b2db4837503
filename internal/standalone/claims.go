package standalone

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
)

// place binds all of a pod's claims or none, and says why the pod cannot start here.
func (n *Node) place(ctx context.Context, pod *corev1.Pod) error {
	classed, err := withRuntimeClass(pod, n.store.Snapshot())
	if err == nil {
		err = n.suits(classed)
	}
	if err != nil {
		return err
	}
	return n.provide(ctx, pod, false)
}

// provide gives a pod's claims their volumes and devices. A pod that has begun lacks
// some only if the store was lost, and then it gets back what it had.
func (n *Node) provide(ctx context.Context, pod *corev1.Pod, begun bool) error {
	objects := n.store.Snapshot()
	var unbound []*corev1.PersistentVolumeClaim
	for _, name := range podspec.ClaimNames(pod) {
		claim, ok := store.Get[*corev1.PersistentVolumeClaim](objects, pod.Namespace, name)
		if !ok {
			return fmt.Errorf("claim %q does not exist", name)
		}
		switch disowned := volumeFinder(n.agent.Volumes.Get).checkRecord(claim); {
		case claim.DeletionTimestamp != nil:
			return fmt.Errorf("claim %q is being erased", name)
		case claim.OwnerReferences != nil && !metav1.IsControlledBy(claim, pod):
			return fmt.Errorf("claim %q is another pod's ephemeral volume", name)
		case disowned != nil:
			return fmt.Errorf("claim %q: %w; berth check says more", name, disowned)
		case copyFailure(claim) != "":
			return notMade(claim, copyFailure(claim))
		case unmade(claim) || n.copies[manifest.KeyOf(claim)] != nil:
			return stillCopying(manifest.KeyOf(claim))
		case claim.Spec.VolumeName == "":
			unbound = append(unbound, claim)
		}
	}
	if err := n.reserveDevices(ctx, pod, begun); err != nil {
		return err
	}
	return n.bind(ctx, unbound, pod, !begun)
}

// bindImmediateClaims binds the claims that no pod uses or may be about to, and whose class does not wait for one.
func (n *Node) bindImmediateClaims(ctx context.Context) (err error) {
	objects := n.store.Snapshot()
	users := usersAmong(store.List[*corev1.Pod](objects))
	for _, claim := range store.List[*corev1.PersistentVolumeClaim](objects) {
		key := manifest.KeyOf(claim)
		if claim.Spec.VolumeName != "" || claim.DeletionTimestamp != nil || claim.OwnerReferences != nil || unmade(claim) || users[key] != nil || n.applying[key] > 0 {
			continue
		}
		if class, _ := n.classOf(claim, objects); class != nil && ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingImmediate {
			err = errors.Join(err, n.bind(ctx, []*corev1.PersistentVolumeClaim{claim}, nil, false))
		}
	}
	return err
}

// bind makes volumes for all the claims or none, keeping to the spread rule of their pod, which may be nil.
// With withDisks, the pod's disks by limit must fit too.
func (n *Node) bind(ctx context.Context, claims []*corev1.PersistentVolumeClaim, pod *corev1.Pod, withDisks bool) error {
	if len(claims) == 0 {
		return nil
	}
	objects := n.store.Snapshot()
	demands, classes := make([]placement.Demand, len(claims)), make([]*storagev1.StorageClass, len(claims))
	for i, claim := range claims {
		var err error
		if demands[i], classes[i], err = n.demandOrKept(claim, objects); err != nil {
			return err
		}
	}
	if pod != nil {
		request := n.requestFor(pod, demands, objects)
		demands = placement.Request{Claims: demands, Apart: request.Apart}.Spread()
		// The reservation itself checks that the volumes alone fit.
		if !withDisks || len(request.Disks) == 0 || len(request.Claims) == 0 {
			request.Claims, request.Disks = nil, nil
		}
		if len(request.Claims)+len(request.Apart) > 0 {
			if _, err := placement.Fit(n.agent.Capacity(), request); err != nil {
				return err
			}
		}
	}
	if err := n.reserveTogether(ctx, demands); err != nil {
		return err
	}
	var bound []manifest.Object
	var copying error
	for i, demand := range demands {
		volume, err := n.create(ctx, claims[i], demand)
		if errors.Is(err, errCopying) {
			copying = err
			continue
		} else if err != nil {
			return err
		}
		claim, persistent := bindTo(claims[i], classes[i], volume)
		bound = append(bound, claim, persistent)
	}
	if copying != nil {
		return copying
	}
	return n.put(bound...)
}

// requestFor returns a pod's request while those of its claims that the demands name are being bound.
func (n *Node) requestFor(pod *corev1.Pod, demands []placement.Demand, objects store.Objects) placement.Request {
	request, _ := podspec.StorageRequest(pod, func(name string) (podspec.Claim, error) {
		claim, ok := store.Get[*corev1.PersistentVolumeClaim](objects, pod.Namespace, name)
		if !ok {
			return podspec.Claim{}, nil
		}
		if i := slices.IndexFunc(demands, func(d placement.Demand) bool { return d.ClaimName == name }); i >= 0 {
			_, absent := n.agent.Volumes.Get(demands[i].Name)
			return podspec.Claim{Object: claim, Demand: demands[i], Settled: absent == nil}, nil
		}
		volume, _ := n.agent.Volumes.Get(claim.Spec.VolumeName) // A claim with no volume is in no pool.
		return podspec.SettledClaim(claim, volume.Pool), nil
	})
	return request
}

func (n *Node) reserveTogether(ctx context.Context, demands []placement.Demand) error {
	for _, demand := range demands {
		if err := n.failures.recent(demand.Name); err != nil {
			return err
		}
	}
	_, err := n.agent.Volumes.Reserve(ctx, demands)
	return err
}

// demandOrKept returns what a claim asks for, which is the volume that is kept for its
// name if there is one. A pod's ephemeral volume is new, unless that pod has had it.
func (n *Node) demandOrKept(claim *corev1.PersistentVolumeClaim, objects store.Objects) (placement.Demand, *storagev1.StorageClass, error) {
	if err := volumeFinder(n.agent.Volumes.Get).checkRecord(claim); err != nil {
		return placement.Demand{}, nil, fmt.Errorf("claim %q: %w", claim.Name, err)
	}
	if owner := metav1.GetControllerOfNoCopy(claim); owner != nil && !n.hasBegun(owner.UID) {
		return n.demandOf(claim, objects, n.agent.Volumes.Get)
	}
	kept, err := n.unclaimed().forClaim(claim, objects, n.agent.Volumes.Get)
	if err != nil {
		return placement.Demand{}, nil, err
	}
	if kept == nil {
		return n.demandOf(claim, objects, n.agent.Volumes.Get)
	}
	demand, class, err := n.demandOf(withoutSource(claim), objects, n.agent.Volumes.Get)
	demand.Name, demand.Source = kept.Name, kept.CopyOf
	if kept.Epoch > 0 { // It has moved from its class's pool, perhaps to a larger disk.
		demand.Pool, demand.LimitBytes = kept.Pool, 0
	}
	return demand, class, err
}

// create makes a volume that has been reserved, and says so at the first try. For a copy it returns errCopying.
func (n *Node) create(ctx context.Context, claim *corev1.PersistentVolumeClaim, demand placement.Demand) (model.Volume, error) {
	volume, _ := n.agent.Volumes.Get(demand.Name)
	if volume.State != model.VolumeReady && n.failures[demand.Name].err == nil {
		n.log.Info(fmt.Sprintf("preparing %s of pool %q", units.Bytes(demand.Size()), demand.Pool), "claim", demand.ClaimNamespace+"/"+demand.ClaimName)
	}
	if volume.State != model.VolumeReady && demand.Source != "" {
		return volume, n.startCopy(claim, func(ctx context.Context) (model.Volume, error) { return n.agent.Backups.Create(ctx, demand) })
	}
	volume, err := n.agent.Volumes.Create(ctx, demand)
	n.failures.note(demand.Name, err)
	return volume, err
}

func bindTo(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, volume model.Volume) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
	claim = claim.DeepCopy()
	claim.Spec.VolumeName, claim.Spec.StorageClassName = volume.Name, &class.Name
	claim.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, AccessModes: claim.Spec.AccessModes, Capacity: volume.Capacity()}
	pv := volume.PersistentVolume(class)
	pv.Spec.ClaimRef = &corev1.ObjectReference{Kind: claim.Kind, Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
	pv.Spec.AccessModes, pv.Status.Phase = claim.Spec.AccessModes, corev1.VolumeBound
	if !volume.Rebuilt {
		pv.Spec.PersistentVolumeReclaimPolicy = ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete)
	}
	return claim, stamp(pv)
}

// claimUsers holds, for each claim that is in use, one of the pods that use it and have not ended.
type claimUsers map[manifest.Key]*corev1.Pod

func usersAmong(pods ...[]*corev1.Pod) claimUsers {
	users := claimUsers{}
	for _, pod := range slices.Backward(slices.DeleteFunc(slices.Concat(pods...), podspec.Ended)) {
		for _, name := range podspec.ClaimNames(pod) {
			users[store.KeyFor[*corev1.PersistentVolumeClaim](pod.Namespace, name)] = pod
		}
	}
	return users
}

// failurePause spaces the tries to make a volume or snapshot. Each writes the ledger,
// which wakes the reconciler, and may freeze a source or send a disk to be wiped.
const failurePause = 10 * time.Second

// failures holds, by name, why each volume or snapshot could not be made at the last try.
type failures map[string]failure

type failure struct {
	err   error
	retry time.Time
}

// recent returns the error of a try that it is too soon to repeat.
func (f failures) recent(name string) error {
	if last := f[name]; time.Now().Before(last.retry) {
		return last.err
	}
	return nil
}

// note remembers the result of a try. One that did not fit may be repeated at once.
func (f failures) note(name string, err error) {
	delete(f, name)
	if _, misfit := errors.AsType[*placement.Misfit](err); err != nil && !misfit {
		f[name] = failure{err, time.Now().Add(failurePause)}
	}
}

// nextRetry returns the first end of a pause that lies between since and latest, or else latest.
func (f failures) nextRetry(since, latest time.Time) time.Time {
	for _, last := range f {
		if last.retry.After(since) && last.retry.Before(latest) {
			latest = last.retry
		}
	}
	return latest
}
