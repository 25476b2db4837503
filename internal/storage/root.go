package storage

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/storage/ledger"
)

// HostRoot is the machine's / for an agent in a container that shares its processes.
const HostRoot = "/proc/1/root"

// Arrival is how a root came to be where it is since berth last ran on it.
type Arrival string

// The arrivals. A root that is new, or is where it was, has none.
const (
	// Moved means that the same files have another path.
	Moved Arrival = "Moved"
	// Restored means that its files are copies, and that no original was found. A
	// move to another filesystem looks the same. A backup that was written over
	// the root's own files may go unnoticed.
	Restored Arrival = "Restored"
	// Copied means that another root is still at the path that this one had.
	Copied Arrival = "Copied"
)

// RootRef names a root. The ID is empty for one that has no identity yet.
type RootRef struct {
	ID   string `json:"id,omitempty"`
	Path string `json:"path"`
}

// Root is a root's identity. A copy gets an ID of its own, and any other keeps the one that it had.
type Root struct {
	RootRef
	// Arrival is stored until a start has recorded all that follows from it.
	Arrival Arrival `json:"arrival,omitempty"`
	// FormerPaths are those that the root has had, the latest last.
	FormerPaths []string `json:"formerPaths,omitempty"`
	// Stale is how many of the latest FormerPaths the stored state may still name.
	Stale int `json:"stale,omitempty"`
	// CopyOf is the root that this one began as a copy of.
	CopyOf RootRef `json:"copyOf,omitzero"`
	// Stamp is that of the lock file, which berth never replaces.
	Stamp durable.Stamp `json:"stamp,omitzero"`
}

type storedRoot struct {
	Version int `json:"version"`
	Root
}

func (c Config) identityPath() string { return filepath.Join(c.stateDir(), "root.json") }
func (c Config) lockPath() string     { return filepath.Join(c.stateDir(), "lock") }

// Root returns the root's identity, with the Arrival that this start found.
func (c *Core) Root() Root { return c.config.root }

// Root returns the root's identity. In a View from Look, it is what Open would find.
func (v *View) Root() Root { return v.config.root }

// find returns a path by which the root can be reached, or "" if it is gone or
// is the one at own. A root whose identity cannot be read counts as the one meant.
func (r RootRef) find(own string) string {
	if r.Path == "" || r.Path == own {
		return ""
	}
	for _, path := range []string{r.Path, HostRoot + r.Path} {
		there := Config{Root: path}
		if _, err := os.Stat(there.lockPath()); err != nil || sameFile(there.stateDir(), Config{Root: own}.stateDir()) {
			continue
		}
		if stored, err := loadRoot(there); err != nil || r.ID == "" || stored.ID == r.ID {
			return path
		}
	}
	return ""
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

// stampOf returns the zero Stamp for a file that is not there.
func stampOf(path string) durable.Stamp {
	stamp, _ := durable.StampOf(path)
	return stamp
}

// isCopy says whether a file is older than its inode, as cp -a, tar and rsync leave a copy.
func isCopy(path string) bool {
	info, err := os.Stat(path)
	return err == nil && stampOf(path).Born > info.ModTime().UnixNano()
}

// identify finds out which root this is, and how it came here. It writes nothing.
func identify(config Config) (Root, error) {
	root, err := loadRoot(config)
	stamp := stampOf(config.lockPath())
	replaced := root.Stamp != stamp
	switch {
	case errors.Is(err, ledger.ErrCorrupt), errors.Is(err, fs.ErrNotExist):
		root = Root{RootRef: RootRef{Path: inferPath(config)}}
		replaced = isCopy(config.ledgerPath())
	case err != nil:
		return root, err
	}
	was := root.RootRef
	switch {
	case was.find(config.Root) != "":
		root.ID, root.Arrival, root.CopyOf = "", Copied, was
	case root.Arrival == Copied:
	case replaced:
		root.Arrival = Restored
	case was.Path != config.Root && root.Arrival == "":
		root.Arrival = Moved
	}
	if was.Path != config.Root {
		root.FormerPaths, root.Stale = append(root.FormerPaths, was.Path), root.Stale+1
	}
	if root.ID == "" {
		root.ID = rand.Text()
	}
	root.Path, root.Stamp = config.Root, stamp
	return root, nil
}

func loadRoot(config Config) (Root, error) {
	text, err := os.ReadFile(config.identityPath())
	if err != nil {
		return Root{}, err
	}
	var stored storedRoot
	switch err = json.Unmarshal(text, &stored); {
	case stored.Version > ledger.Version:
		return Root{}, fmt.Errorf("%s was %w", config.identityPath(), ledger.ErrNewer)
	case err != nil:
	case stored.Version < 1 || stored.ID == "" || !filepath.IsAbs(stored.Path) || stored.Stale < 0 || stored.Stale > len(stored.FormerPaths):
		err = errors.New("it is not a root's identity")
	default:
		return stored.Root, nil
	}
	return Root{}, fmt.Errorf("%s is %w: %w", config.identityPath(), ledger.ErrCorrupt, err)
}

// saveRoot writes only what is new, so that a full root can start.
func saveRoot(config Config, root Root) error {
	return saveJSON(config.identityPath(), storedRoot{ledger.Version, root})
}

// settled returns the identity as it is stored once its arrival is complete.
func (r Root) settled() Root {
	r.Arrival, r.Stale = "", 0
	return r
}

// recordRoot stores the identity. Only a root whose path has changed cannot go on without that.
func (c *Core) recordRoot(root Root) error {
	err := saveRoot(c.config, root)
	if err != nil && c.config.root.Stale == 0 {
		c.config.Log.Warn("cannot record the root's identity", "error", err)
		return nil
	}
	return err
}

// arrive identifies the root, before anything else under it is read.
func (c *Core) arrive() (err error) {
	if err := c.setAsideCorrupt(); err != nil {
		return err
	}
	if c.config.root, err = identify(c.config); err != nil {
		return err
	}
	if err := recallDirectories(c.config); err != nil {
		return err
	}
	root := c.config.root
	if root.Stale > 0 {
		c.config.Log.Warn("the root has a new path, which its pools follow", "arrival", root.Arrival, "from", root.FormerPaths[len(root.FormerPaths)-1])
	}
	return c.recordRoot(root)
}

// completeArrival stores the paths that follow from the root's own, and then forgets how it arrived.
func (c *Core) completeArrival(pools []v1alpha1.Pool) error {
	root := c.config.root
	if root.Stale > 0 {
		if err := c.commit(func(state ledger.State) error { root.relocateState(state); return nil }); err != nil {
			return err
		}
		if err := c.config.relocatePods(); err != nil {
			return err
		}
		if len(pools) > 0 {
			if err := savePools(c.config, pools); err != nil {
				return err
			}
		}
	}
	return c.recordRoot(root.settled())
}
