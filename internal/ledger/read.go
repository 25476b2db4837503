package ledger

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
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

func read(path string) (State, digest, error) {
	image, err := steadyImage(path)
	if err != nil {
		return State{}, digest{}, err
	}
	fd, err := unix.MemfdCreate("ledger", unix.MFD_CLOEXEC)
	if err != nil {
		return State{}, digest{}, fmt.Errorf("copy the ledger %s: %w", path, err)
	}
	private := os.NewFile(uintptr(fd), path)
	defer private.Close()
	if _, err := private.Write(image); err != nil {
		return State{}, digest{}, err
	}
	state, sum, err := parse(private, int64(len(image)))
	switch {
	case errors.Is(err, ErrNewer):
		err = fmt.Errorf("the ledger %s was %w: run that version, or a later one", path, err)
	case err != nil:
		err = fmt.Errorf("the ledger %s is %w: %w; no disk was touched; berth check --repair sets the file aside, and rebuilds it", path, ErrCorrupt, err)
	}
	return state, sum, err
}

// steadyImage reads until two readings agree, since a commit may tear one.
func steadyImage(path string) ([]byte, error) {
	const attempts = 1000
	last, err := os.ReadFile(path)
	for range attempts {
		if err != nil {
			return nil, err
		}
		var image []byte
		if image, err = os.ReadFile(path); err == nil && bytes.Equal(image, last) {
			return image, nil
		}
		last = image
	}
	return nil, fmt.Errorf("the ledger %s keeps changing: try again", path)
}

// parse turns bbolt's panics and memory faults over a damaged file into errors.
func parse(file *os.File, size int64) (state State, sum digest, err error) {
	if size == 0 {
		return state, sum, errors.New("it is empty")
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("its pages are damaged (%v)", cause)
		}
	}()
	db, err := bbolt.Open(file.Name(), 0, &bbolt.Options{
		ReadOnly:        true,
		PreLoadFreelist: true,
		OpenFile:        func(string, int, os.FileMode) (*os.File, error) { return file, nil },
	})
	if err != nil {
		return state, sum, err
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) (err error) {
		if tx.Size() > size {
			return errors.New("it is cut short")
		}
		if state, sum, err = load(tx); err != nil {
			return err
		}
		for problem := range tx.Check() {
			err = problem
		}
		return err
	})
	return state, sum, err
}
