package scheduler

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"berth.io/berth/api/v1alpha1"
)

// feed keeps a book up to date. It is filed in the scheduler's informer factory
// as the informer of NodeStorages, so that every profile gets the same book.
type feed struct {
	cache.SharedIndexInformer
	book     *Book
	handlers []cache.InformerSynced
	synced   atomic.Bool
}

// follow returns the factory's feed. Starting the factory starts it.
func follow(factory informers.SharedInformerFactory, config *rest.Config) (*feed, error) {
	client, err := berthClient(config)
	if err != nil {
		return nil, err
	}
	informerOf := func(resource string, object runtime.Object) cache.SharedIndexInformer {
		return cache.NewSharedIndexInformer(cache.NewListWatchFromClient(client, resource, "", fields.Everything()), object, 0, nil)
	}
	shared := factory.InformerFor(&v1alpha1.NodeStorage{}, func(kubernetes.Interface, time.Duration) cache.SharedIndexInformer {
		return &feed{SharedIndexInformer: informerOf(v1alpha1.NodeStorageResource, &v1alpha1.NodeStorage{}), book: NewBook()}
	})
	f, ok := shared.(*feed)
	if !ok {
		return nil, fmt.Errorf("another plugin watches %s", v1alpha1.NodeStorageResource)
	}
	if len(f.handlers) > 0 {
		return f, nil
	}
	volumes := factory.InformerFor(&v1alpha1.Volume{}, func(kubernetes.Interface, time.Duration) cache.SharedIndexInformer {
		return informerOf(v1alpha1.VolumeResource, &v1alpha1.Volume{})
	})
	core := factory.Core().V1()
	for _, informer := range []cache.SharedIndexInformer{
		f, volumes, core.Nodes().Informer(), core.Pods().Informer(), core.PersistentVolumes().Informer(),
		core.PersistentVolumeClaims().Informer(), factory.Storage().V1().StorageClasses().Informer(),
		factory.Resource().V1().ResourceClaims().Informer(),
	} {
		handler, err := informer.AddEventHandler(f)
		if err != nil {
			return nil, err
		}
		f.handlers = append(f.handlers, handler.HasSynced)
	}
	return f, nil
}

func berthClient(config *rest.Config) (*rest.RESTClient, error) {
	scheme := runtime.NewScheme()
	if err := v1alpha1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.APIPath = "/apis"
	config.ContentConfig = rest.ContentConfig{
		GroupVersion: &v1alpha1.GroupVersion, ContentType: runtime.ContentTypeJSON,
		NegotiatedSerializer: serializer.NewCodecFactory(scheme).WithoutConversion(),
	}
	return rest.RESTClientFor(config)
}

// await returns once the book has been shown the whole cluster.
func (f *feed) await(ctx context.Context) error {
	if !f.synced.Load() {
		if !cache.WaitForCacheSync(ctx.Done(), f.handlers...) {
			return fmt.Errorf("reading the cluster's storage: %w", ctx.Err())
		}
		f.synced.Store(true)
	}
	return nil
}

func (f *feed) OnAdd(object any, _ bool) { f.book.Observe(object.(runtime.Object)) }

func (f *feed) OnUpdate(old, object any) {
	// A watch that was interrupted shows a pod and its successor as one change.
	if uidOf(old) != uidOf(object) {
		f.OnDelete(old)
	}
	f.OnAdd(object, false)
}

func (f *feed) OnDelete(object any) {
	if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = tombstone.Obj
	}
	if gone, ok := object.(runtime.Object); ok {
		f.book.Forget(gone)
	}
}

func uidOf(object any) types.UID { return object.(metav1.Object).GetUID() }
