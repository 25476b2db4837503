package store_test

import (
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/standalone/store"
)

func configMap(name string, created int64) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name, CreationTimestamp: metav1.NewTime(time.Unix(created, 0))}}
}

func TestAListHasOneKindTheOldestFirst(t *testing.T) {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "secret"}}
	objects := store.NewObjects(configMap("db-10", 2), secret, configMap("db-2", 2), configMap("older", 1))
	if got := names(objects); got != "older db-2 db-10" {
		t.Errorf("got %q", got)
	}
	if none := (store.Objects{}); names(none) != "" || none.At(store.KeyFor[*corev1.Secret]("", "secret")) != nil || none.With(secret).Len() != 1 {
		t.Error("the zero set is not an empty one")
	}
}

func TestSetsThatShareObjectsChangeApart(t *testing.T) {
	original := store.NewObjects(configMap("a", 1), configMap("b", 2))
	var copying sync.WaitGroup
	for _, name := range []string{"c", "d"} {
		copying.Go(func() {
			own := original.With(configMap(name, 3))
			if own.Delete(store.KeyFor[*corev1.ConfigMap]("", "a")); names(own) != "b "+name {
				t.Errorf("a copy has %q", names(own))
			}
		})
	}
	if copying.Wait(); names(original) != "a b" {
		t.Errorf("the original has %q", names(original))
	}
}

func TestAChangeDoesNotCopyTheSet(t *testing.T) {
	allocated := func(count int) uint64 {
		s, _ := open(t)
		defer s.Close()
		for i := range count {
			check(t, s.Note(put(fmt.Sprint(i))))
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for range 100 {
			check(t, s.Note(put("0")))
		}
		runtime.ReadMemStats(&after)
		return after.TotalAlloc - before.TotalAlloc
	}
	if few, many := allocated(50), allocated(5000); many > 5*few {
		t.Errorf("changes allocate %d bytes among 50 objects, and %d among 5,000", few, many)
	}
}
