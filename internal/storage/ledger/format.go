package ledger

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"go.etcd.io/bbolt"

	"berth.io/berth/internal/base/boltfile"
	"berth.io/berth/internal/base/durable"
)

// Version is the format that this build reads and writes.
const Version = 1

const (
	metaBucket    = "meta"
	headerKey     = "header"
	volumesBucket = "volumes"
	disksBucket   = "disks"
)

type header struct {
	Version    int    `json:"version"`
	Generation uint64 `json:"generation"`
	Digest     string `json:"digest"`
}

// digest is the exclusive or of every record's SHA-256. bbolt has no checksum
// over its data, and a lost record would make a held disk look free.
type digest [sha256.Size]byte

// toggle adds a record, or takes it out again.
func (d *digest) toggle(record []byte) {
	sum := sha256.Sum256(record)
	subtle.XORBytes(d[:], d[:], sum[:])
}

func (d digest) String() string { return hex.EncodeToString(d[:]) }

func store(tx *bbolt.Tx, old, next State, sum *digest) error {
	if err := errors.Join(
		storeRecords(tx, volumesBucket, old.Volumes.only(next.Volumes.changed), next.Volumes.only(next.Volumes.changed), sum),
		storeRecords(tx, disksBucket, old.Disks, next.Disks, sum),
	); err != nil {
		return err
	}
	meta, err := tx.CreateBucketIfNotExists([]byte(metaBucket))
	if err != nil {
		return err
	}
	text, err := json.Marshal(header{Version: Version, Generation: next.Generation, Digest: sum.String()})
	if err != nil {
		return err
	}
	return meta.Put([]byte(headerKey), text)
}

func storeRecords[K ~string, V comparable](tx *bbolt.Tx, name string, old, next map[K]V, sum *digest) error {
	bucket, err := tx.CreateBucketIfNotExists([]byte(name))
	if err != nil {
		return err
	}
	for key, record := range old {
		if now, kept := next[key]; !kept || now != record {
			sum.toggle(bucket.Get([]byte(key)))
			if err := bucket.Delete([]byte(key)); err != nil {
				return err
			}
		}
	}
	for key, record := range next {
		if was, known := old[key]; known && was == record {
			continue
		}
		text, err := json.Marshal(record)
		if err != nil {
			return err
		}
		sum.toggle(text)
		if err := bucket.Put([]byte(key), text); err != nil {
			return err
		}
	}
	return nil
}

func loadHeader(tx *bbolt.Tx) (h header, err error) {
	meta := tx.Bucket([]byte(metaBucket))
	if meta == nil {
		return h, errors.New("it has no header")
	}
	if err := json.Unmarshal(meta.Get([]byte(headerKey)), &h); err != nil {
		return h, fmt.Errorf("its header: %w", err)
	}
	if h.Version > Version {
		return h, fmt.Errorf("%w (format %d; this one reads %d)", ErrNewer, h.Version, Version)
	}
	if h.Version < 1 {
		return h, errors.New("its header has no version")
	}
	return h, nil
}

func load(tx *bbolt.Tx) (State, digest, error) {
	state, sum := NewState(), digest{}
	h, err := loadHeader(tx)
	if err != nil {
		return state, sum, err
	}
	state.Generation = h.Generation
	if err := errors.Join(loadRecords(tx, volumesBucket, state.Volumes.records, &sum), loadRecords(tx, disksBucket, state.Disks, &sum)); err != nil {
		return state, sum, err
	}
	if sum.String() != h.Digest {
		return state, sum, errors.New("its records do not match their checksum")
	}
	for name, v := range state.Volumes.records {
		if v == nil || v.Name != name {
			return state, sum, fmt.Errorf("the record of volume %q is malformed", name)
		}
	}
	return state, sum, state.Validate()
}

func loadRecords[K ~string, V *Volume | Disk](tx *bbolt.Tx, name string, into map[K]V, sum *digest) error {
	bucket := tx.Bucket([]byte(name))
	if bucket == nil {
		return fmt.Errorf("it has no list of %s", name)
	}
	return bucket.ForEach(func(key, text []byte) error {
		var record V
		if err := json.Unmarshal(text, &record); err != nil {
			return fmt.Errorf("a record of its %s: %w", name, err)
		}
		sum.toggle(text)
		into[K(key)] = record
		return nil
	})
}

var (
	// ErrCorrupt means that the file is not a sound ledger.
	ErrCorrupt = errors.New("corrupt")
	// ErrNewer means that the file is in a later format than Version.
	ErrNewer = errors.New("written by a newer berth")
)

// Read returns a ledger's last commit. It takes no lock and writes nothing, so
// it works beside a running agent. It fails with fs.ErrNotExist, ErrCorrupt or
// ErrNewer, among other errors.
func Read(path string) (State, error) {
	state, _, err := read(path)
	return state, err
}

func read(path string) (state State, sum digest, err error) {
	err = boltfile.View(path, func(tx *bbolt.Tx) (err error) {
		state, sum, err = load(tx)
		return err
	})
	switch _, refused := errors.AsType[*boltfile.ContentError](err); {
	case errors.Is(err, ErrNewer):
		err = fmt.Errorf("the ledger %s was %w: run that version, or a later one", path, err)
	case refused:
		err = fmt.Errorf("the ledger %s is %w: %w; no disk was touched; berth check --repair sets the file aside, and rebuilds it", path, ErrCorrupt, err)
	}
	return state, sum, err
}

// Decode reads the JSON of a stored file into a value that holds its version, and then calls check
// if that is set. It fails with ErrNewer or ErrCorrupt, and names the source. The value is then not to be used.
func Decode(source string, text []byte, into any, version *int, check func() error) error {
	err := json.Unmarshal(text, into)
	switch {
	case *version > Version:
		return fmt.Errorf("%s was %w", source, ErrNewer)
	case err == nil && *version < 1:
		err = errors.New("it has no version")
	case err == nil && check != nil:
		err = check()
	}
	if err != nil {
		return fmt.Errorf("%s is %w: %w", source, ErrCorrupt, err)
	}
	return nil
}

// ReadFile is Decode for the file at a path.
func ReadFile(path string, into any, version *int, check func() error) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return Decode(path, text, into, version, check)
}

// WriteFile stores a value as JSON, durably. It writes only what is new, so that a full root can start.
func WriteFile(path string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	text = append(text, '\n')
	if old, err := os.ReadFile(path); err == nil && string(old) == string(text) {
		return nil
	}
	return durable.WriteFile(path, text, 0o600)
}
