package file

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/rootdir"
)

// directoryEvidence is what there is to say whose a directory is, and whether it is the pool's.
type directoryEvidence struct {
	dirs      *Directories
	path      string
	underRoot bool
	marker    poolMarker
	// damage is set if there is a marker that cannot be understood.
	damage   error
	record   directoryRecord
	recorded bool
	// expected holds the volumes that have been made there.
	expected []ledger.Volume
}

// checkDirectory fails unless the root may use a file pool's directory, or
// make it. If it is another root's, it fails with ErrForeign. It writes nothing.
func (d *Directories) checkDirectory(directory string, volumes ledger.Volumes) error {
	e := directoryEvidence{dirs: d, path: directory}
	e.record, e.recorded = d.directoryRecord(directory)
	var err error
	switch e.marker, err = readMarker(directory); {
	case err == nil && e.marker.ID == e.record.ID && e.marker.RootID == d.Root.ID && e.marker.RootPath == d.Root.Path:
		return nil
	case errors.Is(err, fs.ErrPermission):
		return nil // This is a dry run by a user who could change nothing there.
	case errors.Is(err, ledger.ErrCorrupt):
		e.damage = err
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return err
	}
	_, e.underRoot = rootdir.Within(d.Root.Path, directory)
	for v := range volumes.All() {
		if v.Directory == directory && v.Phase != ledger.Reserved {
			e.expected = append(e.expected, v)
		}
	}
	owner, released := e.owner()
	if owner != "" {
		return fmt.Errorf("the directory %s is %w: it belongs to the root %s; give each root a directory of its own", directory, ErrForeign, owner)
	}
	if files.Exists(consentPath(directory)) {
		return nil
	}
	if doubt := e.doubt(); doubt != "" && !released {
		return fmt.Errorf("the directory %s is %w: %s; if no other root uses it, make an empty %s", directory, ErrForeign, doubt, consentPath(directory))
	}
	if absence := e.absence(); absence != "" {
		return fmt.Errorf("the directory %s %s: mount its filesystem, or if that is gone for good, make an empty %s", directory, absence, consentPath(directory))
	}
	return nil
}

// owner returns the path of another root on this machine that has the directory.
// Released says that the root which its marker names is there, and does not.
func (e directoryEvidence) owner() (path string, released bool) {
	if e.marker.ID != "" {
		named := rootdir.Ref{ID: e.marker.RootID, Path: e.marker.RootPath}
		at := named.Find(e.dirs.Root.Path)
		if at != "" && usesDirectory(named.Path, at, e.path) {
			return named.Path, false
		}
		return "", at != ""
	}
	// A root that has no identity yet has left no marker either.
	for _, other := range []rootdir.Ref{e.dirs.Root.CopyOf, {Path: rootdir.Default}} {
		if at := other.Find(e.dirs.Root.Path); at != "" && usesDirectory(other.Path, at, e.path) {
			return other.Path, false
		}
	}
	return "", false
}

// usesDirectory says whether another root, which is seen at that path, has the directory or a link to it.
func usesDirectory(root, at, directory string) bool {
	prefix := at[:len(at)-len(root)]
	same := func(theirs string) bool {
		if !filepath.IsAbs(theirs) {
			theirs = filepath.Join(root, theirs)
		}
		return theirs == directory || rootdir.SameFile(prefix+theirs, directory)
	}
	stored, err := loadDirectories(rootdir.At(at))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return true
	}
	for theirs, record := range stored.Directories {
		if same(theirs) {
			return !record.Foreign
		}
	}
	pools, err := pool.Load(rootdir.At(at))
	var state ledger.State
	if stored.Version == 0 {
		state, _ = ledger.Read(rootdir.At(at).LedgerPath()) // It has volumes that outlast their Pool.
	}
	for theirs := range directoriesOf(pools, state) {
		if same(theirs) {
			return true
		}
	}
	return err != nil && stored.Version == 0
}

// doubt says why the directory may belong to a root that cannot be seen from
// here. Without a doubt, one whose root is lost passes to the next that asks for it.
func (e directoryEvidence) doubt() string {
	m, c := e.marker, e.dirs
	otherNode := m.Node != "" && c.NodeID != "" && m.Node != c.NodeID && m.RootID != c.Root.ID
	switch {
	case e.underRoot && !e.record.Foreign:
	case otherNode && (m.Boot == c.Boot || shareable(e.path)):
		return fmt.Sprintf("node %q has it", m.Node)
	case m.RootPath == c.Root.Path && (!e.record.Foreign || m.RootID == c.Root.ID):
	case m.ID != "" && (e.record.Foreign || e.record.ID == m.ID && m.RootID != c.Root.ID):
		return fmt.Sprintf("its root was at %s, and may only have moved", m.RootPath)
	case e.record.Foreign:
		return "it could not be shown to be this root's"
	case e.damage != nil && !e.recorded && len(e.expected) == 0:
		return e.damage.Error()
	case m.ID == "" && !e.recorded && e.olderThanRoot():
		return "this root is a copy, and nothing says where its original is"
	}
	return ""
}

// olderThanRoot says whether a volume that this ledger made is older than the
// root's own files, in a root that stores no path under itself to go by.
func (e directoryEvidence) olderThanRoot() bool {
	c := e.dirs
	if c.Root.Path == rootdir.Default || len(c.Root.FormerPaths) > 0 && c.Root.CopyOf.Path == "" {
		return false
	}
	pools, _ := pool.Load(c.Root) // Without them nothing speaks for the root.
	for directory := range directoriesOf(pools, ledger.State{}) {
		if _, own := rootdir.Within(c.Root.Path, directory); own && c.Root.CopyOf.Path == "" {
			return false
		}
	}
	return slices.ContainsFunc(e.expected, func(v ledger.Volume) bool {
		image := rootdir.StampOf(imagePath(v))
		return !v.Rebuilt && image.Born != 0 && image.Born < c.Root.Stamp.Born
	})
}

// absence says why the directory is thought not to be the one that the pool had at that path.
func (e directoryEvidence) absence() string {
	stamp := rootdir.StampOf(e.path)
	marked := e.marker.ID != ""
	switch {
	case marked && (e.marker.ID == e.record.ID || e.record.ID == ""), e.damage != nil, stamp.Born != 0 && stamp == e.record.Stamp:
	case slices.ContainsFunc(e.expected, func(v ledger.Volume) bool { return files.Exists(imagePath(v)) }):
	case len(e.expected) > 0:
		return "has none of the pool's volumes"
	case holdsImages(e.path):
	case e.record.ID != "" && !e.record.OnRoot:
		return "is not the one that the pool had"
	default:
		if point, namedBy := unmountedAbove(e.dirs.HostRoot, e.path); point != "" {
			return "is under " + point + ", which " + namedBy + " lists and is not mounted"
		}
	}
	return ""
}
