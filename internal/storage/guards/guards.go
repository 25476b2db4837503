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
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/host/blockdev"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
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

// Holder names whom a device number is guarded for, as the guard's file name does.
type Holder string

// The kinds of Holder, by what each has.
const (
	RawVolume  = "berth/volume/"
	PodDisks   = "berth/pod-disk/"
	ClaimDisks = "berth/claim-disk/"
	PodPaths   = "berth/pod-path/"
	ClaimPaths = "berth/claim-path/"
)

func holder(kind, name string) Holder {
	if text := kind + name; len(text) <= blockdev.MaxHolderLength {
		return Holder(text)
	}
	return Holder(fmt.Sprintf("%s%x", kind, sha256.Sum256([]byte(name)))[:blockdev.MaxHolderLength])
}

// PodDevices is the Holder of what a pod has by path.
func PodDevices(pod types.UID) Holder { return holder(PodPaths, string(pod)) }

// ClaimDevices is the Holder of what a ResourceClaim has by path.
func ClaimDevices(claim types.UID) Holder { return holder(ClaimPaths, string(claim)) }

// VolumeHolder is the Holder of a raw volume.
func VolumeHolder(name string) Holder { return holder(RawVolume, name) }

// DiskHolder is the Holder of the disks that the ledger gives an owner.
func DiskHolder(owner model.Owner) Holder {
	if owner.Door == v1alpha1.DoorDRA {
		return holder(ClaimDisks, string(owner.UID))
	}
	return holder(PodDisks, string(owner.UID))
}

// Is says whether the holder is of any of these kinds.
func (h Holder) Is(kinds ...string) bool {
	return slices.ContainsFunc(kinds, func(kind string) bool { return strings.HasPrefix(string(h), kind) })
}

// Has says whether a guard is the holder's.
func (h Holder) Has(g blockdev.Guard) bool { return g.Holder == string(h) }
