// Package guards keeps a device number from coming to mean another device while a container has it.
//
// A container keeps a device's number, not the device. So every number is given a
// blockdev.Guard before a container gets it, and keeps it until that use has ended.
// The kernel is the only record of guards, which therefore outlast berth but not a boot.
package guards

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
)

// Keeper adds and removes one root's guards. It is safe for concurrent use.
type Keeper struct {
	host blockdev.Host
	root string
	// mu is held while guards change. No other lock is taken under it but by verify.
	mu sync.Mutex
	// numbers has every number that the root has a guard on, and maybe more. It is nil until the first Add.
	numbers map[blockdev.Number]bool
}

// New returns the Keeper of the root at that path.
func New(host blockdev.Host, root string) *Keeper { return &Keeper{host: host, root: root} }

// owner tells this root's guards from others'. It goes by the directory
// itself: a copy is another root, a rename is not, and containers may give different roots one path.
func (k *Keeper) owner() uint64 {
	var stat unix.Statx_t
	_ = unix.Statx(unix.AT_FDCWD, k.root, 0, unix.STATX_INO|unix.STATX_BTIME, &stat) // A missing root has no guards.
	sum := sha256.Sum256(fmt.Append(nil, stat.Dev_major, stat.Dev_minor, stat.Ino, stat.Btime.Sec, stat.Btime.Nsec))
	return binary.BigEndian.Uint64(sum[:]) >> 1
}

// List lists this root's guards.
func (k *Keeper) List() ([]blockdev.Guard, error) {
	owner := k.owner()
	return k.host.Holders(func(g blockdev.Guard) bool { return g.Owner == owner })
}

// Add keeps a number for a holder, unless that is done. Verify, if set, says whether it still means the right device.
func (k *Keeper) Add(h Holder, number blockdev.Number, verify func() error) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	var held []blockdev.Guard
	// Only the process that has the root adds its guards, so a new number needs no look at the kernel's.
	if k.numbers == nil || k.numbers[number] {
		var err error
		if held, err = k.List(); err != nil {
			return err
		}
		k.numbers = map[blockdev.Number]bool{}
		for _, g := range held {
			k.numbers[g.Number] = true
		}
	}
	switch k.numbers[number] = true; {
	case !slices.ContainsFunc(held, func(g blockdev.Guard) bool { return g.Number == number && h.Has(g) }):
		return k.host.AddGuard(blockdev.Guard{Number: number, Owner: k.owner(), Holder: string(h)}, verify)
	case verify != nil:
		return verify()
	}
	return nil
}

// Remove removes a holder's guards, but for those on the numbers to keep. From
// a device that has proved to be this root's, it also removes those that the
// holder got from a root which has since been lost or replaced.
func (k *Keeper) Remove(h Holder, proven blockdev.Number, keep ...blockdev.Number) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	host, owner := k.host, k.owner()
	guards, err := host.Holders(func(g blockdev.Guard) bool {
		return (g.Owner == owner || g.Number == proven) && !slices.Contains(keep, g.Number)
	})
	for _, g := range guards {
		if h.Has(g) {
			err = errors.Join(err, host.RemoveGuard(g))
		}
	}
	return err
}

// RemoveOne removes a guard that List has returned.
func (k *Keeper) RemoveOne(g blockdev.Guard) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.host.RemoveGuard(g)
}
