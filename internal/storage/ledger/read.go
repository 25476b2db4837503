package ledger

import (
	"errors"
	"fmt"

	"go.etcd.io/bbolt"

	"berth.io/berth/internal/base/boltfile"
)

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
