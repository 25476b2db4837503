package store

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/model/manifest"
)

// Objects is a set of objects. Those in a snapshot are never changed.
type Objects map[manifest.Key]manifest.Object

// KeyFor returns the key of an object of type T.
func KeyFor[T manifest.Object](namespace, name string) manifest.Key {
	return manifest.Key{Kind: reflect.TypeFor[T]().Elem().Name(), Namespace: namespace, Name: name}
}

// Get returns the object of type T that has that name.
func Get[T manifest.Object](objects Objects, namespace, name string) (T, bool) {
	object, ok := objects[KeyFor[T](namespace, name)].(T)
	return object, ok
}

// List returns the objects of type T, the oldest first.
func List[T manifest.Object](objects Objects) (list []T) {
	for _, object := range objects {
		if typed, ok := object.(T); ok {
			list = append(list, typed)
		}
	}
	slices.SortFunc(list, func(a, b T) int {
		return cmp.Or(
			a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time),
			cmp.Compare(a.GetNamespace(), b.GetNamespace()),
			// Length first, so that db-2 comes before db-10.
			cmp.Compare(len(a.GetName()), len(b.GetName())), cmp.Compare(a.GetName(), b.GetName()),
		)
	})
	return list
}

// Lookup returns the object that has that key.
func (o Objects) Lookup(key manifest.Key) (manifest.Object, bool) {
	object, ok := o[key]
	return object, ok
}

// Put adds or replaces an object.
func (o Objects) Put(object manifest.Object) { o[manifest.KeyOf(object)] = object }

// Clone returns a set that can be changed, of the same objects.
func (o Objects) Clone() Objects {
	clone := make(Objects, len(o))
	maps.Copy(clone, o)
	return clone
}

// Items is a list of objects of any kind that can be read back from JSON.
type Items []manifest.Object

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
func (items Items) Objects() Objects {
	objects := make(Objects, len(items))
	for _, item := range items {
		objects.Put(item)
	}
	return objects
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
