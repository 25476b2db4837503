package boltfile_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"go.etcd.io/bbolt"

	"berth.io/berth/internal/base/boltfile"
	"berth.io/berth/internal/testbed"
)

const records = 100

// inUse returns the path of a database that is open for writing, and has several pages of records.
func inUse(t *testing.T) string {
	db, err := bbolt.Open(filepath.Join(t.TempDir(), "db"), 0o600, &bbolt.Options{NoSync: true})
	testbed.Check(t, err)
	t.Cleanup(func() { testbed.Check(t, db.Close()) })
	testbed.Check(t, db.Update(func(tx *bbolt.Tx) error {
		bucket, err := tx.CreateBucket([]byte("volumes"))
		for i := 0; i < records && err == nil; i++ {
			err = bucket.Put(fmt.Appendf(nil, "key-%03d", i), make([]byte, os.Getpagesize()/16))
		}
		return err
	}))
	return db.Path()
}

func isDamage(err error) bool {
	_, is := errors.AsType[*boltfile.ContentError](err)
	return is
}

func TestAFileIsReadWhileItsWriterHasItLocked(t *testing.T) {
	testbed.Check(t, boltfile.View(inUse(t), func(tx *bbolt.Tx) error {
		testbed.WantEqual(t, "the records", tx.Bucket([]byte("volumes")).Stats().KeyN, records)
		return nil
	}))
}

func TestAMissingFileIsNotDamageAndARefusedOneIs(t *testing.T) {
	path, refusal := inUse(t), errors.New("bad checksum")
	if err := boltfile.View(path+".gone", nil); !errors.Is(err, fs.ErrNotExist) || isDamage(err) {
		t.Errorf("a missing file gave %v", err)
	}
	if err := boltfile.View(path, func(*bbolt.Tx) error { return refusal }); !errors.Is(err, refusal) || !isDamage(err) {
		t.Errorf("a refusal gave %v", err)
	}
}

func TestDamageIsNamedAndWhatItSparedIsSalvaged(t *testing.T) {
	sound, err := os.ReadFile(inUse(t))
	testbed.Check(t, err)
	page := os.Getpagesize()
	without := func(n int) []byte {
		image := bytes.Clone(sound)
		clear(image[n*page:][:page])
		return image
	}
	leaf := bytes.Index(sound, []byte("key-099")) / page
	for _, c := range []struct {
		image       []byte
		want        string
		least, most int
	}{
		{nil, "it is empty", 0, 0},
		{[]byte("text"), "does not begin as a database does", 0, 0},
		{sound[:leaf*page], "cut short", 0, records - 1},
		// bbolt would go back one commit, and say nothing.
		{without(0), "its last change may be lost", 0, 0},
		{without(1), "its last change may be lost", records, records},
		{without(leaf), fmt.Sprint("page ", leaf, " is damaged"), records - 16, records - 1},
	} {
		path := filepath.Join(t.TempDir(), "db")
		testbed.Check(t, os.WriteFile(path, c.image, 0o600))
		err := boltfile.View(path, func(*bbolt.Tx) error { return nil })
		testbed.WantError(t, err, c.want)
		buckets, failure := boltfile.Salvage(path)
		if n := len(buckets["volumes"]); !isDamage(err) || failure != nil || n < c.least || n > c.most {
			t.Errorf("%s: %d records are salvaged (%v)", c.want, n, failure)
		}
	}
}
