package store

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	bolt "go.etcd.io/bbolt"

	"berth.io/berth/internal/base/boltfile"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model/manifest"
)

// format is the version of the file's layout: each object as JSON, under its key.
const format = 1

const (
	metaBucket     = "meta"
	formatKey      = "format"
	stateKey       = "state"
	objectBucket   = "objects"
	checksumBucket = "checksums"
)

var (
	// ErrDamaged means that the file is cut short, emptied or garbled.
	ErrDamaged = errors.New("damaged")
	errNewer   = errors.New("use the berth that wrote it, or a newer one")
)

// State says how far a file's objects can be trusted to be all there are.
type State string

// The states.
const (
	// Complete is the state of a store in use.
	Complete State = "complete"
	// Partial means that the store is new, or stands in for one that was lost or damaged.
	Partial State = "partial"
	// Unverified means that the file has no checksums, as release 0.1.0 wrote it.
	Unverified State = ""
)

// Contents is what a file holds.
type Contents struct {
	Objects Objects
	State   State
}

// Read reads the store at path. It changes nothing, and works beside a node that has
// it open. It fails with fs.ErrNotExist or ErrDamaged, among other errors.
func Read(path string) (Contents, error) {
	contents := Contents{Objects: NewObjects()}
	err := boltfile.View(path, contents.load)
	switch _, refused := errors.AsType[*boltfile.ContentError](err); {
	case errors.Is(err, errNewer):
		err = fmt.Errorf("read %s: %w", path, err)
	case refused:
		err = fmt.Errorf("the object store %s is %w: %w; no pod or volume was touched; berth check --repair sets the file aside, and keeps what is sound", path, ErrDamaged, err)
	}
	return contents, err
}

func (c *Contents) load(tx *bolt.Tx) error {
	meta, objects, checksums := tx.Bucket([]byte(metaBucket)), tx.Bucket([]byte(objectBucket)), tx.Bucket([]byte(checksumBucket))
	if tx.ID() <= 1 { // Nothing was ever committed.
		c.State = Partial
		return nil
	}
	if meta == nil {
		return errors.New("it has no header")
	}
	found, _ := strconv.Atoi(string(meta.Get([]byte(formatKey))))
	if found > format {
		return fmt.Errorf("its format is %d, and this berth reads %d: %w", found, format, errNewer)
	}
	c.State = State(meta.Get([]byte(stateKey)))
	if verified := c.State == Complete || c.State == Partial; found != format || objects == nil || verified != (checksums != nil) {
		return errors.New("its header is garbled")
	}
	err := objects.ForEach(func(key, value []byte) error {
		if checksums != nil && !bytes.Equal(checksums.Get(key), checksum(value)) {
			return fmt.Errorf("%.100q does not match its checksum", key)
		}
		return c.Objects.putRecord(string(key), value)
	})
	if err == nil && checksums != nil && checksums.Stats().KeyN != c.Objects.Len() {
		return errors.New("an object is missing")
	}
	return err
}

func (o Objects) putRecord(key string, value []byte) error {
	object, err := decode(value)
	if err != nil || recordKey(manifest.KeyOf(object)) != key {
		return fmt.Errorf("%.100q is garbled", key) // The decoder's words could show a Secret.
	}
	o.Put(object)
	return nil
}

// Salvage returns the objects of a damaged file that match their checksums, or in
// a file that never had any, those that can be decoded.
func Salvage(path string) (Objects, error) {
	buckets, err := boltfile.Salvage(path)
	objects := NewObjects()
	unverified := len(buckets[metaBucket]) == 1 && buckets[checksumBucket] == nil
	for key, value := range buckets[objectBucket] {
		if unverified || bytes.Equal(buckets[checksumBucket][key], checksum(value)) {
			_ = objects.putRecord(key, value) // What is garbled is left out.
		}
	}
	return objects, err
}

// Create replaces the file at path, whole or not at all. Nobody may have it open.
func Create(path string, contents Contents) error {
	draft := path + ".new"
	if err := files.Remove(draft); err != nil {
		return err
	}
	db, err := bolt.Open(draft, 0o600, nil)
	if err == nil {
		err = errors.Join(db.Update(contents.write), db.Close())
	}
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(draft) // It only takes space.
		return fmt.Errorf("write %s: %w", path, err)
	}
	return durable.SyncDir(filepath.Dir(path))
}

// write gives the file a header, and puts the objects in it with their checksums.
func (c Contents) write(tx *bolt.Tx) error {
	for _, name := range []string{metaBucket, objectBucket, checksumBucket} {
		if _, err := tx.CreateBucketIfNotExists([]byte(name)); err != nil {
			return err
		}
	}
	meta := tx.Bucket([]byte(metaBucket))
	return errors.Join(meta.Put([]byte(formatKey), []byte(strconv.Itoa(format))), meta.Put([]byte(stateKey), []byte(c.State)), write(tx, c.Objects, c.Objects.All().Keys()))
}

// write makes the file agree with a set on these keys.
func write(tx *bolt.Tx, from Objects, keys []manifest.Key) error {
	objects, checksums := tx.Bucket([]byte(objectBucket)), tx.Bucket([]byte(checksumBucket))
	for _, key := range keys {
		var data, sum []byte
		var err error
		if object := from.At(key); object != nil {
			if data, err = json.Marshal(object); err != nil {
				return err
			}
			sum = checksum(data)
		}
		if err = set(objects, key, data); err == nil && checksums != nil {
			err = set(checksums, key, sum)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func set(bucket *bolt.Bucket, key manifest.Key, value []byte) error {
	if value == nil {
		return bucket.Delete([]byte(recordKey(key)))
	}
	return bucket.Put([]byte(recordKey(key)), value)
}

func recordKey(key manifest.Key) string { return key.Kind + "/" + key.Namespace + "/" + key.Name }

func checksum(record []byte) []byte {
	sum := sha256.Sum256(record)
	return sum[:]
}
