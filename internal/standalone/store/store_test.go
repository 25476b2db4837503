package store_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	bolt "go.etcd.io/bbolt"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/store"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func put(name string) func(store.Objects) {
	return func(objects store.Objects) {
		objects.Put(&corev1.ConfigMap{TypeMeta: metav1.TypeMeta{Kind: "ConfigMap"}, ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
}

func names(objects store.Objects) string {
	var names []string
	for _, object := range store.List[*corev1.ConfigMap](objects) {
		names = append(names, object.Name)
	}
	return strings.Join(names, " ")
}

func open(t *testing.T) (*store.Store, string) {
	path := filepath.Join(t.TempDir(), "objects.db")
	s, err := store.Open(path, func(key manifest.Key) bool { return key.Name != "fleeting" })
	check(t, err)
	return s, path
}

func TestOnlyLastingUpdatesThatSucceedAreKept(t *testing.T) {
	s, path := open(t)
	before, outdated := s.Watch()
	refused := errors.New("refused")
	if err := s.Update(func(objects store.Objects) error { put("failed")(objects); return refused }); !errors.Is(err, refused) {
		t.Errorf("got %v", err)
	}
	check(t, errors.Join(s.Edit(put("kept")), s.Edit(put("gone")), s.Edit(put("fleeting")), s.Note(put("noted"))))
	check(t, s.Update(func(objects store.Objects) error {
		objects.Delete(store.KeyFor[*corev1.ConfigMap]("", "gone"))
		return nil
	}))
	<-outdated
	if now := names(s.Snapshot()); len(before.All()) > 0 || now != "kept noted fleeting" {
		t.Errorf("the old snapshot has %q, and the new one %q", names(before), now)
	}
	if _, err := store.Load(path); !errors.Is(err, durable.ErrLocked) {
		t.Errorf("loading an open store gave %v", err)
	}
	check(t, s.Close())
	if stored, err := store.Load(path); err != nil || names(stored) != "kept" {
		t.Errorf("the file has %q (%v)", names(stored), err)
	}
}

func TestAFileThatCannotBeTrustedIsRefusedAndLeftAlone(t *testing.T) {
	for want, spoil := range map[string]func(path string) error{
		"a newer one": func(path string) error {
			db, err := bolt.Open(path, 0, nil)
			check(t, err)
			return errors.Join(db.Update(func(tx *bolt.Tx) error { return tx.Bucket([]byte("meta")).Put([]byte("format"), []byte("2")) }), db.Close())
		},
		"damaged": func(path string) error {
			data, err := os.ReadFile(path)
			check(t, err)
			clear(data[2*os.Getpagesize():])
			return os.WriteFile(path, data, 0)
		},
		"objects.db": func(path string) error { return os.Truncate(path, int64(2*os.Getpagesize())) },
	} {
		s, path := open(t)
		check(t, errors.Join(s.Edit(put("a")), s.Close(), spoil(path)))
		before, _ := os.ReadFile(path)
		_, err := store.Open(path, nil)
		if after, _ := os.ReadFile(path); err == nil || !strings.Contains(err.Error(), want) || string(before) != string(after) {
			t.Errorf("want %q and no change, got %v", want, err)
		}
	}
}

// filled returns the image of a store that has many pages, and the names in it.
func filled(t *testing.T) (image []byte, all string) {
	s, path := open(t)
	for i := range 60 {
		check(t, s.Edit(put(fmt.Sprint(strings.Repeat("n", 100), i))))
	}
	check(t, errors.Join(s.Complete(), s.Edit(put("last")), s.Close()))
	image, err := os.ReadFile(path)
	check(t, err)
	return image, names(s.Snapshot())
}

func TestDamageIsReportedOrHarmless(t *testing.T) {
	sound, all := filled(t)
	page := os.Getpagesize()
	images := [][]byte{nil, []byte("no store"), bytes.ReplaceAll(sound, []byte(`"name":"last"`), []byte(`"name":"lost"`))}
	for start := 0; start < len(sound); start += page {
		zeroed := bytes.Clone(sound)
		clear(zeroed[start : start+page])
		images = append(images, sound[:start], sound[:start+100], zeroed)
	}
	random := rand.New(rand.NewPCG(1, 2))
	flips := 1500
	if testing.Short() {
		flips = 150
	}
	for range flips {
		flipped := bytes.Clone(sound)
		flipped[random.IntN(len(sound)/page)*page+random.IntN([]int{96, page}[random.IntN(2)])] ^= 1 << random.IntN(8)
		images = append(images, flipped)
	}
	path := filepath.Join(t.TempDir(), "objects.db")
	for i, image := range images {
		check(t, os.WriteFile(path, image, 0o600))
		objects, err := store.Load(path)
		if err == nil && names(objects) != all || err != nil && !errors.Is(err, store.ErrDamaged) && !strings.Contains(err.Error(), "a newer one") {
			t.Errorf("image %d gave %d objects, and %v", i, len(objects.All()), err)
		}
		salvaged, err := store.Salvage(path)
		check(t, err)
		for _, key := range salvaged.All().Keys() {
			if !slices.Contains(strings.Fields(all), key.Name) {
				t.Errorf("image %d gave %v, which was never stored", i, key)
			}
		}
		if i == 2 && len(salvaged.All()) != 60 {
			t.Errorf("one garbled object left %d of the 60 others", len(salvaged.All()))
		}
	}
}

func TestAnOpenStoreOutlivesItsFile(t *testing.T) {
	for name, spoil := range map[string]func(string) error{
		"removed":   os.Remove,
		"emptied":   func(path string) error { return os.Truncate(path, 0) },
		"cut short": func(path string) error { return os.Truncate(path, int64(2*os.Getpagesize())) },
	} {
		s, path := open(t)
		check(t, errors.Join(s.Edit(put("a")), s.Note(put("noted")), spoil(path), s.Edit(put("b")), spoil(path), s.Close()))
		if stored, err := store.Load(path); err != nil || names(stored) != "a b" {
			t.Errorf("%s: the file has %q (%v)", name, names(stored), err)
		}
	}
}
