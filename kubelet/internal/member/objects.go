package member

import (
	"context"
	"errors"
	"os"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourceapi "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"berth.io/berth/internal/kube"
)

// ConfigMap implements kubelet.Cluster.
func (m *Member) ConfigMap(ctx context.Context, namespace, name string) (*corev1.ConfigMap, error) {
	return watched(ctx, m, m.Client.ConfigMaps, reference{configMapKind, namespace, name})
}

// Secret implements kubelet.Cluster.
func (m *Member) Secret(ctx context.Context, namespace, name string) (*corev1.Secret, error) {
	return watched(ctx, m, m.Client.Secrets, reference{secretKind, namespace, name})
}

// PersistentVolumeClaim implements kubelet.Cluster.
func (m *Member) PersistentVolumeClaim(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, error) {
	return read(ctx, m, m.Client.Claims, reference{claimKind, namespace, name})
}

// PersistentVolume implements kubelet.Cluster.
func (m *Member) PersistentVolume(ctx context.Context, name string) (*corev1.PersistentVolume, error) {
	return read(ctx, m, m.Client.PersistentVolumes, reference{volumeKind, "", name})
}

// CSIDriver implements kubelet.Cluster.
func (m *Member) CSIDriver(ctx context.Context, name string) (*storagev1.CSIDriver, error) {
	return read(ctx, m, m.Client.CSIDrivers, reference{driverKind, "", name})
}

// ResourceClaim implements kubelet.Cluster.
func (m *Member) ResourceClaim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
	return read(ctx, m, m.Client.ResourceClaims, reference{deviceClaimKind, namespace, name})
}

// RuntimeClass implements kubelet.RuntimeClasses.
func (m *Member) RuntimeClass(ctx context.Context, name string) (*nodev1.RuntimeClass, error) {
	return read(ctx, m, m.Client.RuntimeClasses, reference{runtimeKind, "", name})
}

// fetch asks the server and keeps a copy of the answer. The copy stands in if the
// server fails, but not if it refuses.
func fetch[T any](ctx context.Context, m *Member, r reference, ask func(context.Context) (value T, version string, err error)) (T, error) {
	if m.away() {
		if value, err := get[T](m.copies, r); err == nil {
			return value, nil
		}
	}
	limit := serverTimeout
	if _, err := os.Stat(m.copies.path(r)); err != nil {
		limit = noCopyTimeout
	}
	asking, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	value, version, err := ask(asking)
	if err == nil {
		m.copies.warn(put(m.copies, r, version, value))
		return value, nil
	}
	if ctx.Err() != nil || apierrors.IsForbidden(err) {
		return value, err
	}
	if _, answered := errors.AsType[*apierrors.StatusError](err); !answered {
		m.noteAway()
	}
	if value, missing := get[T](m.copies, r); missing == nil {
		return value, nil
	}
	return value, err
}

func versionOf[T kube.Object](object T) string {
	var none T
	if object == none {
		return "absent"
	}
	return object.GetResourceVersion()
}

func orNotFound[T kube.Object](object T, r reference) (none T, err error) {
	if object == none {
		return none, apierrors.NewNotFound(schema.GroupResource{Resource: r.kind}, r.name)
	}
	return object, nil
}

func read[T kube.Object](ctx context.Context, m *Member, kind kube.Resource[T], r reference) (T, error) {
	object, err := fetch(ctx, m, r, func(ctx context.Context) (T, string, error) {
		object, err := kind.In(r.namespace).Find(ctx, r.name)
		if err == nil && versionOf(object) != "absent" {
			object.SetManagedFields(nil)
		}
		return object, versionOf(object), err
	})
	if err != nil {
		return object, err
	}
	return orNotFound(object, r)
}

// watch follows one object, which is all that the Node authorizer allows.
type watch struct {
	cache  kube.Follower
	listed atomic.Bool
	stop   context.CancelFunc
}

// watched is read, but follows the object from then on, and wakes its pods when it changes.
func watched[T kube.Object](ctx context.Context, m *Member, kind kube.Resource[T], r reference) (T, error) {
	w := m.watch(r, func() kube.Follower {
		return kind.In(r.namespace).Where(metav1.ObjectNameField, r.name).Cache(kube.CacheOptions[T]{
			OnChange: func(_, _ T) { m.wakeUsers(r) },
		})
	})
	if w == nil || !w.listed.Load() {
		return read(ctx, m, kind, r)
	}
	object := w.cache.(*kube.Cache[T]).Get(r.namespace + "/" + r.name)
	if versionOf(object) == "absent" {
		return read(ctx, m, kind, r) // It may have been made just now, with its pod.
	}
	m.copies.warn(put(m.copies, r, versionOf(object), object))
	return object, nil
}

// watch returns nil for an object that no pod names.
func (m *Member) watch(r reference, newCache func() kube.Follower) *watch {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.watches[r] == nil && len(m.users(r)) > 0 && m.life.Err() == nil {
		ctx, stop := context.WithCancel(m.life)
		w := &watch{cache: newCache(), stop: stop}
		m.watches[r] = w
		m.tasks.Go(func() {
			if kube.Follow(ctx, &m.tasks, w.cache) == nil {
				w.listed.Store(true)
			}
		})
	}
	return m.watches[r]
}

// users needs m.mu.
func (m *Member) users(r reference) (pods []*corev1.Pod) {
	for _, e := range m.entries {
		if e.references[r] {
			pods = append(pods, e.pod)
		}
	}
	return pods
}

func (m *Member) wakeUsers(r reference) {
	m.mu.Lock()
	pods := m.users(r)
	m.mu.Unlock()
	m.kubelet.HandlePodReconcile(pods)
}
