package standalone

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"berth.io/berth/internal/host/manifestfile"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

// follower keeps a directory's manifests applied.
type follower struct {
	*Node
	dir          string
	missingSince map[manifest.Key]time.Time
	// said holds what the last look logged, so that it is not logged again.
	said, saying []string
}

func (n *Node) follow(ctx context.Context, dir string) error {
	f := follower{Node: n, dir: dir}
	return manifestfile.Watch(ctx, dir, resync, func() bool { return f.look(ctx) })
}

func (f *follower) say(message string) {
	if f.saying = append(f.saying, message); !slices.Contains(f.said, message) {
		f.log.Warn(message)
	}
}

// look applies the directory once, and reports whether nothing is left to wait for.
func (f *follower) look(ctx context.Context) (settled bool) {
	f.said, f.saying = f.saying, nil
	files, err := manifestfile.List(f.dir)
	if err != nil {
		f.say(fmt.Sprintf("leaving the pods as they are: %v", err))
		return false
	}
	set, doubtful, unfinished := f.read(files)
	items := sourced(set, func(d manifest.Document) string { return fileSource + d.File })
	f.changing.Lock()
	outcomes, err := f.apply(ctx, items, true)
	f.changing.Unlock()
	if err == nil {
		var removed []routes.Outcome
		removed, _, err = f.unstore(ctx, routes.Deletion{Keys: f.abandoned(items.Objects(), doubtful), Source: fileSource})
		outcomes = append(outcomes, removed...)
	}
	if err != nil {
		f.say(fmt.Sprintf("cannot apply %s: %v", f.dir, err))
	}
	for _, outcome := range outcomes {
		if outcome.Done != unchanged {
			f.log.Info(outcome.String())
		}
	}
	return !unfinished && err == nil && len(f.missingSince) == 0
}

// read returns what the sound files hold, the names of the others, and whether any is being written.
func (f *follower) read(files []string) (set *manifest.Set, doubtful []string, unfinished bool) {
	set = new(manifest.Set)
	for _, file := range files {
		part, err := manifestfile.ReadWhole(file)
		if err == nil {
			err = failedCopy(part, f.store.Snapshot())
		}
		if err != nil {
			if doubtful = append(doubtful, file); errors.Is(err, manifestfile.ErrBeingWritten) {
				unfinished = true
			} else {
				f.say(fmt.Sprintf("leaving a file's objects as they are: %v", err))
			}
			continue
		}
		set.Documents = append(set.Documents, part.Documents...)
		for _, notice := range part.Notices {
			f.say(notice)
		}
	}
	for {
		located, bad := errors.AsType[*manifest.Error](f.Validate(set, f.store.Snapshot()))
		if !bad {
			return set, doubtful, unfinished
		}
		f.say(fmt.Sprintf("leaving a file's objects as they are: %v", located))
		file := located.Problems[0].File
		doubtful = append(doubtful, file)
		set.Documents = slices.DeleteFunc(set.Documents, func(d manifest.Document) bool { return d.File == file })
	}
}

// failedCopy fails if the set asks, just as before, for a copy that could not be made.
// To try again unasked would give it the data of a later moment.
func failedCopy(set *manifest.Set, stored store.Objects) error {
	for _, object := range withTemplateCopies(store.ItemsOf(set), stored) {
		key := manifest.KeyOf(object)
		if cause := copyFailure(stored.At(key)); cause != "" {
			if _, verb := merge(stored.At(key), object); verb == unchanged {
				return fmt.Errorf("%s was not made: %s; to ask again, change it, or delete it with berth delete", key, cause)
			}
		}
	}
	return nil
}

// abandoned returns the directory's objects that no file has held for a while.
// While any file is in doubt there are none, since an object may have moved to it.
func (f *follower) abandoned(present store.Objects, doubtful []string) (keys []manifest.Key) {
	missing := map[manifest.Key]time.Time{}
	for _, object := range f.store.Snapshot().All() {
		key := manifest.KeyOf(object)
		file, filed := strings.CutPrefix(sourceOf(object), fileSource)
		if len(doubtful) > 0 || present.At(key) != nil || !filed || filepath.Dir(file) != f.dir || object.GetOwnerReferences() != nil || holdsData(key.Kind) {
			continue
		}
		since, known := f.missingSince[key]
		switch {
		case !known:
			missing[key] = time.Now()
		case time.Since(since) < manifestfile.Absence:
			missing[key] = since
		default:
			keys = append(keys, key)
		}
	}
	f.missingSince = missing
	return keys
}
