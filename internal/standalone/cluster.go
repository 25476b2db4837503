package standalone

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/mountoption"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
)

// cluster shows the store to the kubelet.
type cluster struct {
	store *store.Store
	log   *slog.Logger
	// find is set before the kubelet runs.
	find   volumeFinder
	pauses *pauses

	mu sync.Mutex
	// leaving holds the pods that are out of the store, and still on the node.
	leaving map[types.UID]*corev1.Pod
	// left is closed and replaced when one of them has gone.
	left      chan struct{}
	blockages map[types.UID]blockage
}

func get[T manifest.Object](c *cluster, namespace, name string) (T, error) {
	object, ok := store.Get[T](c.store.Snapshot(), namespace, name)
	if !ok {
		return object, apierrors.NewNotFound(schema.GroupResource{Resource: store.KeyFor[T](namespace, name).Kind}, name)
	}
	return object, nil
}

func (c *cluster) ConfigMap(_ context.Context, namespace, name string) (*corev1.ConfigMap, error) {
	return get[*corev1.ConfigMap](c, namespace, name)
}

func (c *cluster) Secret(_ context.Context, namespace, name string) (*corev1.Secret, error) {
	return get[*corev1.Secret](c, namespace, name)
}

func (c *cluster) PersistentVolumeClaim(_ context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, error) {
	claim, err := get[*corev1.PersistentVolumeClaim](c, namespace, name)
	if err != nil {
		return nil, err
	}
	return claim, c.find.checkRecord(claim)
}

// PersistentVolume has its class's present mount options, since no user can edit the volume's own.
func (c *cluster) PersistentVolume(_ context.Context, name string) (*corev1.PersistentVolume, error) {
	pv, err := get[*corev1.PersistentVolume](c, "", name)
	if err != nil {
		return nil, err
	}
	class, ok := store.Get[*storagev1.StorageClass](c.store.Snapshot(), "", pv.Spec.StorageClassName)
	if ok && !slices.Equal(class.MountOptions, pv.Spec.MountOptions) && optionsSuit(class, pv.Spec.CSI) {
		pv = pv.DeepCopy()
		pv.Spec.MountOptions = mountoption.Replace(pv.Spec.MountOptions, class.MountOptions)
	}
	return pv, nil
}

// optionsSuit is false if the class was made anew for other volumes, or was stored with options that are refused.
func optionsSuit(class *storagev1.StorageClass, volume *corev1.CSIPersistentVolumeSource) bool {
	return volume != nil && class.Provisioner == volume.Driver && mountoption.Check(class.MountOptions) == nil &&
		slices.Contains([]string{"", volume.FSType}, class.Parameters[placement.FSTypeParameter])
}

func (c *cluster) CSIDriver(_ context.Context, name string) (*storagev1.CSIDriver, error) {
	spec := storagev1.CSIDriverSpec{AttachRequired: new(false)}
	switch name {
	case v1alpha1.CSIDriverName:
		spec.FSGroupPolicy, spec.SELinuxMount = new(storagev1.FileFSGroupPolicy), new(true)
	case v1alpha1.FuseDriverName:
		spec.FSGroupPolicy, spec.VolumeLifecycleModes = new(storagev1.NoneFSGroupPolicy), []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral}
	default:
		return get[*storagev1.CSIDriver](c, "", name)
	}
	return &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}, nil
}

// Services returns none: pods find them by name.
func (c *cluster) Services(context.Context, *corev1.Pod) ([]*corev1.Service, error) { return nil, nil }

func (c *cluster) Token(context.Context, *corev1.Pod, *corev1.ServiceAccountTokenProjection) (string, error) {
	return "", errors.New("no API server issues tokens")
}

// UpdatePodStatus syncs only what a restart could not find out again: that a pod
// has ended, and when its deadline began.
func (c *cluster) UpdatePodStatus(_ context.Context, reported *corev1.Pod) error {
	update := c.store.Note
	if old, ok := store.Get[*corev1.Pod](c.store.Snapshot(), reported.Namespace, reported.Name); ok &&
		(podspec.Ended(reported) || old.Spec.ActiveDeadlineSeconds != nil && old.Status.StartTime == nil) {
		update = c.store.Edit
	}
	return update(func(objects store.Objects) { setStatus(objects, reported, reported.Status) })
}

// setStatus does nothing if another pod has taken the name.
func setStatus(objects store.Objects, of *corev1.Pod, status corev1.PodStatus) {
	if old, ok := store.Get[*corev1.Pod](objects, of.Namespace, of.Name); ok && old.UID == of.UID {
		pod := *old
		pod.Status = status
		objects.Put(&pod)
	}
}

func (c *cluster) RecordEvent(pod *corev1.Pod, kind, reason, message string) {
	c.noteBlockage(pod.UID, reason, message)
	level := slog.LevelInfo
	if kind == corev1.EventTypeWarning {
		level = slog.LevelWarn
	}
	c.log.Log(context.Background(), level, message, "pod", pod.Namespace+"/"+pod.Name, "reason", reason)
}

func (c *cluster) PodRemoved(pod *corev1.Pod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.leaving, pod.UID)
	delete(c.blockages, pod.UID)
	close(c.left)
	c.left = make(chan struct{})
}

// leave notes that the kubelet is about to be told to remove a pod.
func (c *cluster) leave(pod *corev1.Pod) {
	c.mu.Lock()
	defer c.mu.Unlock()
	going := *pod
	going.DeletionTimestamp = new(metav1.Now())
	c.leaving[pod.UID] = &going
}

// departures returns the pods that are leaving, and a channel that is closed
// when one has left.
func (c *cluster) departures() (pods []*corev1.Pod, left <-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.leaving)), c.left
}
