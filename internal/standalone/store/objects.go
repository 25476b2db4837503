package store

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/third_party/forked/golang/btree"

	"berth.io/berth/internal/model/manifest"
)

// Objects is a set of objects. Like a map it is a reference, and its zero value is empty
// and cannot be changed. Neither a snapshot nor any object in one is ever changed.
type Objects struct {
	tree *btree.BTree[entry]
	// cloning is needed because a tree's Clone writes to the original.
	cloning *sync.Mutex
	// written, if not nil, collects the keys that are put or deleted.
	written sets.Set[manifest.Key]
}

type entry struct {
	key    manifest.Key
	object manifest.Object
}

// NewObjects returns a set that can be changed.
func NewObjects(objects ...manifest.Object) Objects {
	const degree = 8
	o := Objects{cloning: new(sync.Mutex), tree: btree.New(degree, func(a, b entry) bool {
		return cmp.Or(strings.Compare(a.key.Kind, b.key.Kind), strings.Compare(a.key.Namespace, b.key.Namespace), strings.Compare(a.key.Name, b.key.Name)) < 0
	})}
	o.Put(objects...)
	return o
}

// KeyFor returns the key of an object of type T.
func KeyFor[T manifest.Object](namespace, name string) manifest.Key {
	return manifest.Key{Kind: reflect.TypeFor[T]().Elem().Name(), Namespace: namespace, Name: name}
}

// Get returns the object of type T that has that name.
func Get[T manifest.Object](objects Objects, namespace, name string) (T, bool) {
	object, ok := objects.At(KeyFor[T](namespace, name)).(T)
	return object, ok
}

// List returns the objects of type T, the oldest first.
func List[T manifest.Object](objects Objects) (list []T) {
	for _, object := range objects.OfKinds(KeyFor[T]("", "").Kind) {
		list = append(list, object.(T))
	}
	return list
}

// OfKinds returns the objects of these kinds, the oldest first, and looks at no others.
func (o Objects) OfKinds(kinds ...string) (list Items) {
	for _, kind := range kinds {
		list = append(list, o.ofKind(kind)...)
	}
	slices.SortFunc(list, func(a, b manifest.Object) int {
		return cmp.Or(
			a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time),
			cmp.Compare(a.GetNamespace(), b.GetNamespace()),
			// Length first, so that db-2 comes before db-10.
			cmp.Compare(len(a.GetName()), len(b.GetName())), cmp.Compare(a.GetName(), b.GetName()),
		)
	})
	return list
}

// All returns the objects by kind, namespace and name.
func (o Objects) All() Items { return o.ofKind("") }

// ofKind takes "" for every kind.
func (o Objects) ofKind(kind string) (list Items) {
	if o.tree != nil {
		o.tree.AscendGreaterOrEqual(entry{key: manifest.Key{Kind: kind}}, func(e entry) bool {
			if kind != "" && e.key.Kind != kind {
				return false
			}
			list = append(list, e.object)
			return true
		})
	}
	return list
}

// Len returns the number of objects in a set that is not the zero value.
func (o Objects) Len() int { return o.tree.Len() }

// At returns the object that has that key, or nil.
func (o Objects) At(key manifest.Key) manifest.Object {
	if o.tree == nil {
		return nil
	}
	found, _ := o.tree.Get(entry{key: key})
	return found.object
}

// Lookup is At, and says whether there is such an object.
func (o Objects) Lookup(key manifest.Key) (manifest.Object, bool) { return o.At(key), o.At(key) != nil }

// Put adds or replaces objects.
func (o Objects) Put(objects ...manifest.Object) {
	for _, object := range objects {
		o.set(manifest.KeyOf(object), object)
	}
}

// Delete removes the objects that have these keys, if there are any.
func (o Objects) Delete(keys ...manifest.Key) {
	for _, key := range keys {
		o.set(key, nil)
	}
}

func (o Objects) set(key manifest.Key, object manifest.Object) {
	if object == nil {
		o.tree.Delete(entry{key: key})
	} else {
		o.tree.ReplaceOrInsert(entry{key, object})
	}
	if o.written != nil {
		o.written.Insert(key)
	}
}

// With returns a set that can be changed, of the same objects with more put on top.
// The two share what neither changes, so its cost does not depend on their size.
func (o Objects) With(more ...manifest.Object) Objects {
	if o.tree == nil {
		return NewObjects(more...)
	}
	o.cloning.Lock()
	defer o.cloning.Unlock()
	clone := Objects{tree: o.tree.Clone(), cloning: new(sync.Mutex)}
	clone.Put(more...)
	return clone
}

// Items is a list of objects of any kind that can be read back from JSON.
type Items []manifest.Object

// ItemsOf returns the objects of a set's documents.
func ItemsOf(set *manifest.Set) (items Items) {
	for _, d := range set.Documents {
		items = append(items, d.Object)
	}
	return items
}

// UnmarshalJSON gives each item the type that its kind names.
func (items *Items) UnmarshalJSON(data []byte) error {
	var raw []json.RawMessage
	if err := json.Unmarshal(data, &raw); err != nil {
		return err
	}
	*items = make(Items, len(raw))
	for i, item := range raw {
		var err error
		if (*items)[i], err = decode(item); err != nil {
			return err
		}
	}
	return nil
}

// Objects returns the items as a set.
func (items Items) Objects() Objects { return NewObjects(items...) }

// Keys returns the items' keys.
func (items Items) Keys() (keys []manifest.Key) {
	for _, item := range items {
		keys = append(keys, manifest.KeyOf(item))
	}
	return keys
}

func decode(data []byte) (manifest.Object, error) {
	var meta metav1.TypeMeta
	if err := json.Unmarshal(data, &meta); err != nil {
		return nil, err
	}
	object, known := manifest.New(meta.Kind)
	if meta.Kind == "PersistentVolume" {
		object = new(corev1.PersistentVolume)
	} else if !known {
		return nil, fmt.Errorf("unknown kind %q", meta.Kind)
	}
	return object, json.Unmarshal(data, object)
}
