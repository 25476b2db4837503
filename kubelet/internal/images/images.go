// Package images remembers which images the kubelet pulled and when each was last
// used, and removes those that are unused. It never removes an image that came in
// any other way, since that one may not be had again. It also knows which pods may
// use an image without pulling it.
package images

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/files"
)

// Runtime holds the images.
type Runtime interface {
	ImageID(ctx context.Context, name string) (string, error)
	Images(ctx context.Context) ([]*runtimeapi.Image, error)
	ContainerImages(ctx context.Context) ([]string, error)
	RemoveImage(ctx context.Context, id string) error
}

// Pulled is the record: a file for each image, named by its id, and modified at
// its last use. Nothing is synced, because an image that is missing from it only stays.
type Pulled struct {
	Dir     string
	Runtime Runtime
}

func (p Pulled) path(id string) string { return filepath.Join(p.Dir, url.QueryEscape(id)) }

// Pull records the image whose id pull returns, unless the runtime had it before.
func (p Pulled) Pull(ctx context.Context, pull func() (id string, err error)) error {
	before, unknown := p.Runtime.Images(ctx)
	id, err := pull()
	if err == nil && unknown == nil && !slices.ContainsFunc(before, func(image *runtimeapi.Image) bool { return image.Id == id }) {
		_ = errors.Join(os.MkdirAll(p.Dir, 0o700), os.WriteFile(p.path(id), nil, 0o600)) // The image then stays.
	}
	return err
}

// Used notes that the images with these names were in use until now.
func (p Pulled) Used(ctx context.Context, names []string) {
	for _, name := range names {
		if id, _ := p.Runtime.ImageID(ctx, name); id != "" {
			_ = os.Chtimes(p.path(id), time.Time{}, time.Now()) // Only an image that was pulled has a file.
		}
	}
}

// Keep takes the images with these names out of the record, for good.
func (p Pulled) Keep(ctx context.Context, names []string) error {
	for _, name := range names {
		id, err := p.Runtime.ImageID(ctx, name)
		if err == nil && id != "" {
			err = files.Remove(p.path(id))
		}
		if err != nil {
			return fmt.Errorf("keep image %s: %w", name, err)
		}
	}
	return nil
}

type entry struct {
	id       string
	lastUsed time.Time
}

// entries has the least recently used first.
func (p Pulled) entries() (entries []entry, err error) {
	records, err := os.ReadDir(p.Dir)
	for _, file := range records {
		id, _ := url.QueryUnescape(file.Name())
		if info, err := file.Info(); err == nil && id != "" {
			entries = append(entries, entry{id, info.ModTime()})
		}
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return a.lastUsed.Compare(b.lastUsed) })
	return entries, files.IgnoreMissing(err)
}

// Collect removes images, the least recently used first, while more says so. It spares
// those of containers, those that the runtime pins, and those with a wanted name.
func (p Pulled) Collect(ctx context.Context, wanted []string, more func() bool) (removed []*runtimeapi.Image, err error) {
	entries, err := p.entries()
	if err != nil || len(entries) == 0 {
		return nil, err
	}
	held, err := p.Runtime.Images(ctx)
	if err != nil {
		return nil, err
	}
	needed, err := p.needed(ctx, wanted)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		i := slices.IndexFunc(held, func(image *runtimeapi.Image) bool { return image.Id == e.id })
		if i >= 0 {
			image := held[i]
			if image.Pinned || needed[image.Id] || slices.ContainsFunc(image.RepoDigests, func(name string) bool { return needed[name] }) || !more() {
				continue
			}
			if failure := p.Runtime.RemoveImage(ctx, e.id); failure != nil {
				err = errors.Join(err, fmt.Errorf("remove image %s: %w", e.id, failure))
				continue
			}
			removed = append(removed, image)
		}
		err = errors.Join(err, files.Remove(p.path(e.id)))
	}
	return removed, err
}

func (p Pulled) needed(ctx context.Context, wanted []string) (map[string]bool, error) {
	used, err := p.Runtime.ContainerImages(ctx)
	if err != nil {
		return nil, err
	}
	needed := map[string]bool{}
	for _, name := range used {
		needed[name] = true
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(wanted))) {
		id, _ := p.Runtime.ImageID(ctx, name) // A name that cannot be resolved cannot be run either.
		needed[id] = true
	}
	return needed, nil
}
