package kube

import (
	"context"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

const indexName = "index"

// CacheOptions shape a Cache. Each is optional.
type CacheOptions[T Object] struct {
	// Trim drops from an object what nobody reads, before it is stored.
	Trim func(T)
	// Index returns the values under which Indexed finds an object.
	Index func(T) []string
	// OnChange follows each change of the cache, and must not block. The old
	// object is nil for one that is new, and the current one for one that is gone.
	OnChange func(old, current T)
}

// Cache follows a Resource. Its objects are shared, so nobody changes them.
type Cache[T Object] struct {
	store      cache.Indexer
	controller cache.Controller

	mu      sync.Mutex
	waiters map[string]chan struct{}
}

// Cache returns a cache of the resource, which is empty until it runs.
func (r Resource[T]) Cache(options CacheOptions[T]) *Cache[T] {
	c := &Cache[T]{waiters: map[string]chan struct{}{}}
	changed := func(old, current any) {
		if tombstone, ok := old.(cache.DeletedFinalStateUnknown); ok {
			old = tombstone.Obj
		}
		was, _ := old.(T)
		is, _ := current.(T)
		c.wake(Key(Either(was, is)))
		if options.OnChange != nil {
			options.OnChange(was, is)
		}
	}
	store, controller := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType:    r.empty(),
		ListerWatcher: &cache.ListWatch{ListWithContextFunc: r.page, WatchFuncWithContext: r.watch},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(current any) { changed(nil, current) },
			UpdateFunc: changed,
			DeleteFunc: func(old any) { changed(old, nil) },
		},
		Indexers: cache.Indexers{indexName: func(object any) ([]string, error) {
			if options.Index == nil {
				return nil, nil
			}
			return options.Index(object.(T)), nil
		}},
		Transform: func(object any) (any, error) {
			if typed, ok := object.(T); ok {
				typed.SetManagedFields(nil)
				if options.Trim != nil {
					options.Trim(typed)
				}
			}
			return object, nil
		},
	})
	c.store, c.controller = store.(cache.Indexer), controller
	return c
}

func (r Resource[T]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.Watch = true
	return r.selection(options).Watch(ctx)
}

// Key is an object's name, after its namespace and a slash if it has one.
func Key(object metav1.Object) string { return cache.MetaObjectToName(object).String() }

// Either returns the current object of a change, or the old one if it is gone.
func Either[T Object](old, current T) T {
	var none T
	if current == none {
		return old
	}
	return current
}

// Get returns the object with that Key, or nil.
func (c *Cache[T]) Get(key string) T {
	item, _, _ := c.store.GetByKey(key) // A store in memory cannot fail.
	object, _ := item.(T)
	return object
}

// List returns all the objects, in no order.
func (c *Cache[T]) List() []T { return typed[T](c.store.List()) }

// Indexed returns the objects for which the Index option gave that value, in no order.
func (c *Cache[T]) Indexed(value string) []T {
	items, _ := c.store.ByIndex(indexName, value) // The index exists.
	return typed[T](items)
}

func typed[T Object](items []any) []T {
	objects := make([]T, len(items))
	for i, item := range items {
		objects[i] = item.(T)
	}
	return objects
}

// Await returns the object with that Key, which may be nil, once done accepts it.
// When ctx ends first, it returns the object as it then is, and ctx's error.
func (c *Cache[T]) Await(ctx context.Context, key string, done func(T) bool) (T, error) {
	for {
		c.mu.Lock()
		object := c.Get(key)
		if done(object) {
			c.mu.Unlock()
			return object, nil
		}
		changed := c.waiters[key]
		if changed == nil {
			changed = make(chan struct{})
			c.waiters[key] = changed
		}
		c.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			c.wake(key) // It drops the entry. Others who wait make it again.
			return object, ctx.Err()
		}
	}
}

func (c *Cache[T]) wake(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if changed := c.waiters[key]; changed != nil {
		close(changed)
		delete(c.waiters, key)
	}
}

func (c *Cache[T]) informer() cache.Controller { return c.controller }

// Follower is a Cache of any kind.
type Follower interface{ informer() cache.Controller }

// Follow runs the caches as tasks until ctx ends, through any outage of the
// server. It returns once they are full, or with ctx's error.
func Follow(ctx context.Context, tasks *sync.WaitGroup, caches ...Follower) error {
	var synced []cache.InformerSynced
	for _, c := range caches {
		tasks.Go(func() { c.informer().RunWithContext(ctx) })
		synced = append(synced, c.informer().HasSynced)
	}
	cache.WaitForCacheSync(ctx.Done(), synced...)
	return ctx.Err()
}
