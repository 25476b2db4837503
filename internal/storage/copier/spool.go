package copier

import (
	"cmp"
	"errors"
	"sync"
	"unsafe"

	"berth.io/berth/internal/base/units"
)

const (
	// spoolBytes is how much may change in the moments before a freeze, if the sink is remote.
	spoolBytes = 32 * units.Mi
	pageBytes  = 4096
)

var errSpoolFull = errors.New("the spool is full")

// spool is a Sink that keeps what is written in memory, so that a frozen writer never waits for a network.
type spool struct {
	mu     sync.Mutex
	writes []spooled
	size   int64
	// limit replaces spoolBytes, if it is set.
	limit int64
}

type spooled struct {
	data   []byte
	offset int64
}

func (s *spool) WriteAt(data []byte, offset int64) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.size += int64(len(data)); s.size > cmp.Or(s.limit, spoolBytes) {
		return 0, errSpoolFull
	}
	s.writes = append(s.writes, spooled{alignedClone(data), offset})
	return len(data), nil
}

func (*spool) Sync() error { return nil }

// flush passes the writes on, in their order.
func (s *spool) flush(to Sink) error {
	for _, w := range s.writes {
		if _, err := to.WriteAt(w.data, w.offset); err != nil {
			return err
		}
	}
	return nil
}

// alignedClone returns a copy that is fit for direct I/O.
func alignedClone(data []byte) []byte {
	memory := make([]byte, len(data)+pageBytes)
	skip := -uintptr(unsafe.Pointer(&memory[0])) % pageBytes
	return append(memory[skip:skip], data...)
}
