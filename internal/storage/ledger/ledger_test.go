package ledger_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"go.etcd.io/bbolt"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same(a, b ledger.State) bool {
	return slices.Equal(a.SortedVolumes(), b.SortedVolumes()) && maps.Equal(a.Disks, b.Disks)
}

// sample returns an open ledger with a whole volume and enough others to fill several pages.
func sample(t *testing.T) (*ledger.Ledger, string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "ledger.db")
	check(t, ledger.Create(path, ledger.NewState()))
	l, err := ledger.Open(path, nil)
	check(t, err)
	t.Cleanup(func() { check(t, l.Close()) })
	err = l.Commit(func(s ledger.State) error {
		for i := range 60 {
			name := fmt.Sprint("file-", i)
			s.Volumes.Put(ledger.Volume{Description: ledger.Description{Name: name, SizeBytes: 1}, Kind: placement.File, Directory: "/pool", Phase: ledger.Ready})
		}
		s.Volumes.Put(ledger.Volume{Description: ledger.Description{Name: "v", SizeBytes: 1}, Kind: placement.Whole, Disk: "wwid:a", Phase: ledger.Ready})
		s.PutDisk(ledger.Disk{ID: "wwid:a", Content: ledger.Used, Owner: model.Owner{Door: v1alpha1.DoorCSI, Volume: "v"}})
		return nil
	})
	check(t, err)
	return l, path
}

func TestCommitsAreReadBackBesideTheWriter(t *testing.T) {
	l, path := sample(t)
	changed := l.Changed()
	err := l.Commit(func(s ledger.State) error {
		edited := s.Volumes.Get("file-1")
		edited.Phase = ledger.Deleting
		s.Volumes.Put(edited)
		s.Volumes.Delete("file-2")
		return nil
	})
	check(t, err)
	state, err := ledger.Read(path)
	check(t, err)
	<-changed
	if !same(state, l.State()) || state.Generation != 2 || len(state.Volumes.Names()) != 60 || state.Volumes.Get("file-1").Phase != ledger.Deleting {
		t.Errorf("read %+v", state)
	}
}

func TestAChangeThatBreaksARuleChangesNothing(t *testing.T) {
	l, path := sample(t)
	before := l.State()
	editDisk := func(edit func(*ledger.Disk)) func(ledger.State) {
		return func(s ledger.State) {
			d := s.Disks["wwid:a"]
			edit(&d)
			s.PutDisk(d)
		}
	}
	for name, edit := range map[string]func(ledger.State){
		"a second volume on a disk": func(s ledger.State) {
			s.Volumes.Put(ledger.Volume{Description: ledger.Description{Name: "w", SizeBytes: 1}, Kind: placement.Whole, Disk: "wwid:a", Phase: ledger.Ready})
		},
		"a pod on a volume's disk": editDisk(func(d *ledger.Disk) { d.Owner = model.Owner{Door: v1alpha1.DoorDevicePlugin, UID: "pod"} }),
		"wiping a held disk":       editDisk(func(d *ledger.Disk) { d.Content = ledger.Wiping }),
		"a disk with no volume":    func(s ledger.State) { s.Volumes.Delete("v") },
	} {
		if err := l.Commit(func(s ledger.State) error { edit(s); return nil }); err == nil {
			t.Errorf("%s was accepted", name)
		}
	}
	if err := l.Commit(func(s ledger.State) error { s.Volumes.Delete("file-1"); return errors.New("halfway") }); err == nil {
		t.Error("a change that failed halfway was accepted")
	}
	stored, err := ledger.Read(path)
	if check(t, err); !same(before, stored) || !same(before, l.State()) || len(before.Volumes.Names()) != 61 {
		t.Error("the ledger changed")
	}
}

func TestDamageIsReportedOrHarmless(t *testing.T) {
	l, path := sample(t)
	sound, err := os.ReadFile(path)
	check(t, err)
	page := os.Getpagesize()
	images := [][]byte{nil, []byte("not a ledger"), make([]byte, len(sound))}
	for end := page; end < len(sound); end += page {
		zeroed := bytes.Clone(sound)
		clear(zeroed[end : end+page])
		images = append(images, sound[:end], zeroed)
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 400 {
		flipped := bytes.Clone(sound)
		// Half the flips land in a page's header and index, where they mislead most.
		flipped[(2+random.IntN(len(sound)/page-2))*page+random.IntN([]int{64, page}[random.IntN(2)])] ^= 1 << random.IntN(8)
		images = append(images, flipped)
	}
	copyPath, reported := filepath.Join(t.TempDir(), "copy.db"), 0
	for i, image := range images {
		check(t, os.WriteFile(copyPath, image, 0o600))
		switch state, err := ledger.Read(copyPath); {
		case errors.Is(err, ledger.ErrCorrupt), errors.Is(err, ledger.ErrNewer):
			reported++
		case err != nil:
			t.Errorf("image %d: %v", i, err)
		// With its last commit page lost, bbolt takes that commit for one that a crash tore.
		case !same(state, l.State()) && state.Generation != l.State().Generation-1:
			t.Errorf("image %d read as another ledger", i)
		}
	}
	if reported < 50 {
		t.Errorf("only %d damaged images were reported", reported)
	}
}

func TestANewerLedgerIsRefusedAndLeftAlone(t *testing.T) {
	l, path := sample(t)
	check(t, l.Close())
	db, err := bbolt.Open(path, 0o600, nil)
	check(t, err)
	check(t, errors.Join(db.Update(func(tx *bbolt.Tx) error {
		return tx.Bucket([]byte("meta")).Put([]byte("header"), []byte(`{"version":2}`))
	}), db.Close()))
	before, _ := os.ReadFile(path)
	_, err = ledger.Open(path, nil)
	if after, _ := os.ReadFile(path); !errors.Is(err, ledger.ErrNewer) || !bytes.Equal(before, after) {
		t.Errorf("got %v, or the file changed", err)
	}
}

func TestTheMirrorHoldsOnlyWholeDisks(t *testing.T) {
	l, path := sample(t)
	mirror := ledger.FileMirror(path + ".json")
	check(t, mirror.Save(t.Context(), l.State().Owners()))
	owners, err := mirror.Load(t.Context())
	if check(t, err); !owners.Same(l.State().Owners()) || len(owners.Volumes) != 1 || len(owners.Disks) != 1 {
		t.Errorf("loaded %+v", owners)
	}
	for text, want := range map[string]error{`{"version":2,"disks":7}`: ledger.ErrNewer, `{}`: ledger.ErrCorrupt, ``: ledger.ErrCorrupt} {
		check(t, os.WriteFile(string(mirror), []byte(text), 0o600))
		if _, err := mirror.Load(t.Context()); !errors.Is(err, want) {
			t.Errorf("%q gives %v, want %v", text, err, want)
		}
	}
}
