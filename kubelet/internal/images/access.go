package images

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
)

const (
	// pullingFile exists while the runtime may hold a pulled image that has no record yet.
	pullingFile = "pulling"
	// maxCredentials bounds an image's record. A pod whose credentials have dropped out pulls again.
	maxCredentials = 100
)

// importedName is the name by digest that ctr gives an image from an archive.
var importedName = regexp.MustCompile(`^(docker\.io/library/)?import-\d{4}-\d\d-\d\d@`)

// Access knows which pods may use an image that the runtime holds. One that was
// loaded from an archive, or pulled with no credentials, is for all. Any other is for
// the credentials that have pulled it, so for none if its record is lost or damaged.
type Access struct {
	dir    string
	pulled Pulled
	// imported are the ids of the images that this start of the node has loaded.
	imported map[string]bool

	mu sync.Mutex
	// pulls counts those under way.
	pulls int
	// inDoubt says that a pull which has ended may have left its image without a record.
	inDoubt bool
}

// accessRecord is a file, named by its image's id.
type accessRecord struct {
	Public bool `json:"public,omitempty"`
	// Credentials are the fingerprints of those that have pulled the image, the latest last.
	Credentials []string `json:"credentials,omitempty"`
}

// OpenAccess returns the Access that keeps its records in dir. The names are those
// of images that have just been loaded from archives. It works on a full disk.
func OpenAccess(ctx context.Context, dir string, pulled Pulled, imported []string) (*Access, error) {
	a := &Access{dir: dir, pulled: pulled, imported: map[string]bool{}}
	for _, name := range imported {
		id, err := pulled.Runtime.ImageID(ctx, name)
		if err != nil {
			return nil, fmt.Errorf("find image %s: %w", name, err)
		}
		if a.imported[id] = true; id != "" {
			_ = a.write(id, accessRecord{Public: true}) // A later start without the archive then checks the image.
		}
	}
	if _, err := os.Lstat(a.path(pullingFile)); !errors.Is(err, fs.ErrNotExist) {
		a.inDoubt = true
		if a.classify(ctx) == nil { // The next pull tries again.
			a.settle()
		}
	}
	return a, nil
}

// Allows says whether a pod with these credentials for an image's registry may use the image without a pull.
func (a *Access) Allows(ctx context.Context, id string, credentials []*runtimeapi.AuthConfig) (bool, error) {
	if a.imported[id] {
		return true, nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	record, exists := a.read(id)
	if exists || a.pulls > 0 || a.inDoubt {
		return record.Public || slices.ContainsFunc(credentials, func(auth *runtimeapi.AuthConfig) bool {
			return slices.Contains(record.Credentials, fingerprint(id, auth))
		}), nil
	}
	held, err := a.pulled.Runtime.Images(ctx)
	return slices.ContainsFunc(held, func(image *runtimeapi.Image) bool { return image.Id == id && a.preloaded(image) }), err
}

// Pull has pull fetch the image of that name with the credentials, which may be
// nil, and records that they may use the image whose id it returns.
func (a *Access) Pull(ctx context.Context, name string, auth *runtimeapi.AuthConfig, pull func() (id string, err error)) error {
	if err := a.begin(ctx); err != nil {
		return fmt.Errorf("record who may use the node's images: %w", err)
	}
	id, failure := pull()
	var err error
	if failure != nil { // It may have left the image behind all the same.
		id, err = a.pulled.Runtime.ImageID(context.WithoutCancel(ctx), name)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if id != "" {
		record, _ := a.read(id)
		if failure == nil {
			record = record.with(id, auth)
		}
		err = a.write(id, record)
	}
	a.pulls--
	a.inDoubt = a.inDoubt || id != "" && err != nil
	a.settle()
	if failure == nil && err != nil {
		return fmt.Errorf("record who may use it: %w", err)
	}
	return failure
}

// begin gives every image a record, so that any which then appears without one is known to come from a pull.
func (a *Access) begin(ctx context.Context) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.pulls == 0 {
		if err := a.classify(ctx); err != nil {
			return err
		}
		if err := a.store(pullingFile, nil); err != nil {
			return err
		}
	}
	a.pulls++
	return nil
}

func (a *Access) settle() {
	if a.pulls == 0 && !a.inDoubt {
		_ = os.Remove(a.path(pullingFile)) // One that stays only has the next start check more images.
	}
}

// classify writes the records that images lack, and removes those that have no image. No pull is under way.
func (a *Access) classify(ctx context.Context) error {
	held, err := a.pulled.Runtime.Images(ctx)
	if err != nil {
		return err
	}
	wanted := map[string]bool{a.path(pullingFile): true}
	for _, image := range held {
		wanted[a.path(image.Id)] = true
		if _, exists := a.read(image.Id); !exists {
			if err := a.write(image.Id, accessRecord{Public: a.imported[image.Id] || !a.inDoubt && a.preloaded(image)}); err != nil {
				return err
			}
		}
	}
	a.inDoubt = false
	records, _ := os.ReadDir(a.dir) // A record that stays only takes space.
	for _, file := range records {
		if path := filepath.Join(a.dir, file.Name()); !wanted[path] {
			_ = os.Remove(path)
		}
	}
	return nil
}

// preloaded says whether an image that has no record came from no registry, whoever
// got it. A runtime names an image by its repository and digest when it pulls it.
func (a *Access) preloaded(image *runtimeapi.Image) bool {
	_, err := os.Lstat(a.pulled.path(image.Id))
	return errors.Is(err, fs.ErrNotExist) && !slices.ContainsFunc(image.RepoDigests, func(name string) bool { return !importedName.MatchString(name) })
}

func (r accessRecord) with(id string, auth *runtimeapi.AuthConfig) accessRecord {
	if r.Public || auth == nil {
		return accessRecord{Public: true}
	}
	latest := fingerprint(id, auth)
	all := append(slices.DeleteFunc(r.Credentials, func(old string) bool { return old == latest }), latest)
	return accessRecord{Credentials: all[max(0, len(all)-maxCredentials):]}
}

func fingerprint(id string, auth *runtimeapi.AuthConfig) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q", id, auth.GetUsername(), auth.GetPassword(), auth.GetIdentityToken()))
	return hex.EncodeToString(sum[:])
}

func (a *Access) path(name string) string { return filepath.Join(a.dir, url.QueryEscape(name)) }

// read takes a record that it cannot read for one that allows nobody.
func (a *Access) read(id string) (record accessRecord, exists bool) {
	record, err := files.ReadJSON[accessRecord](a.path(id))
	return record, !errors.Is(err, fs.ErrNotExist)
}

func (a *Access) write(id string, record accessRecord) error {
	text, err := json.Marshal(record)
	if old, _ := os.ReadFile(a.path(id)); err != nil || string(old) == string(text) {
		return err
	}
	return a.store(id, text)
}

func (a *Access) store(name string, text []byte) error {
	if err := errors.Join(os.MkdirAll(a.dir, 0o700), durable.SyncDir(filepath.Dir(a.dir))); err != nil {
		return err
	}
	return durable.WriteFile(a.path(name), text, 0o600)
}
