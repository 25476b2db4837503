package storage

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// A container keeps a device's number, not the device. So every number is given a
// blockdev.Guard before a container gets it, and keeps it until that use has ended.
// The kernel is the only record of guards, which therefore outlast berth but not a boot.

// Holder names whom a device number is guarded for, as the guard's file name does.
type Holder string

// The kinds of Holder, by what each has.
const (
	rawVolume    = "berth/volume/"
	podDisks     = "berth/pod-disk/"
	claimDisks   = "berth/claim-disk/"
	podDevices   = "berth/pod-path/"
	claimDevices = "berth/claim-path/"
)

func holder(kind, name string) Holder {
	if text := kind + name; len(text) <= blockdev.MaxHolderLength {
		return Holder(text)
	}
	return Holder(fmt.Sprintf("%s%x", kind, sha256.Sum256([]byte(name)))[:blockdev.MaxHolderLength])
}

// PodDevices is the Holder of what a pod has by path.
func PodDevices(pod types.UID) Holder { return holder(podDevices, string(pod)) }

// ClaimDevices is the Holder of what a ResourceClaim has by path.
func ClaimDevices(claim types.UID) Holder { return holder(claimDevices, string(claim)) }

func diskHolder(owner model.Owner) Holder {
	if owner.Door == v1alpha1.DoorDRA {
		return holder(claimDisks, string(owner.UID))
	}
	return holder(podDisks, string(owner.UID))
}

func (h Holder) is(kinds ...string) bool {
	return slices.ContainsFunc(kinds, func(kind string) bool { return strings.HasPrefix(string(h), kind) })
}

// guardOwner tells this root's guards from others'. It goes by the directory
// itself: a copy is another root, a rename is not, and containers may give different roots one path.
func (c Config) guardOwner() uint64 {
	var stat unix.Statx_t
	_ = unix.Statx(unix.AT_FDCWD, c.Root, 0, unix.STATX_INO|unix.STATX_BTIME, &stat) // A missing root has no guards.
	sum := sha256.Sum256(fmt.Append(nil, stat.Dev_major, stat.Dev_minor, stat.Ino, stat.Btime.Sec, stat.Btime.Nsec))
	return binary.BigEndian.Uint64(sum[:]) >> 1
}

// guards lists this root's guards.
func (c Config) guards() ([]blockdev.Guard, error) {
	owner := c.guardOwner()
	return c.Inventory.Host().Holders(func(g blockdev.Guard) bool { return g.Owner == owner })
}

func heldBy(h Holder) func(blockdev.Guard) bool {
	return func(g blockdev.Guard) bool { return g.Holder == string(h) }
}

// guard keeps a number for a holder, unless that is done. Verify, if set, says whether it still means the right device.
func (c *Core) guard(h Holder, number blockdev.Number, verify func() error) error {
	c.guarding.Lock()
	defer c.guarding.Unlock()
	host, owner := c.config.Inventory.Host(), c.config.guardOwner()
	guards, err := host.Holders(func(g blockdev.Guard) bool { return g.Owner == owner && g.Number == number })
	switch {
	case err != nil:
		return err
	case !slices.ContainsFunc(guards, heldBy(h)):
		return host.AddGuard(blockdev.Guard{Number: number, Owner: owner, Holder: string(h)}, verify)
	case verify != nil:
		return verify()
	}
	return nil
}

// unguard removes a holder's guards, but for those on the numbers to keep. From
// a device that has proved to be this root's, it also removes those that the
// holder got from a root which has since been lost or replaced.
func (c *Core) unguard(h Holder, proven blockdev.Number, keep ...blockdev.Number) error {
	c.guarding.Lock()
	defer c.guarding.Unlock()
	host, owner := c.config.Inventory.Host(), c.config.guardOwner()
	guards, err := host.Holders(func(g blockdev.Guard) bool {
		return (g.Owner == owner || g.Number == proven) && !slices.Contains(keep, g.Number)
	})
	for _, g := range guards {
		if heldBy(h)(g) {
			err = errors.Join(err, host.RemoveGuard(g))
		}
	}
	return err
}

// GuardedDevice is Device for a raw volume that is about to be published. Its
// number means nothing else until the volume is published nowhere.
func (l *Lease) GuardedDevice() (blockdev.Node, error) {
	device, err := l.Device()
	if err != nil {
		return device, err
	}
	return device, l.core.guard(holder(rawVolume, l.Name), device.Number, func() error {
		now, err := l.Device()
		if err == nil && now.Number != device.Number {
			err = fmt.Errorf("%s is %w", device.Path, blockdev.ErrChanged)
		}
		return err
	})
}

// unguardVolume lets go of the numbers under which a raw volume is no longer published.
func (c *Core) unguardVolume(v ledger.Volume) error {
	if v.FSType != "" {
		return nil
	}
	device, _ := deviceOf(c.backends.of(v), v)
	h, keep := holder(rawVolume, v.Name), c.config.published()[v.Name]
	guards, err := c.config.guards()
	for _, g := range guards {
		if heldBy(h)(g) && g.Number != device.Number && c.config.inPod(v.Name) {
			keep = append(keep, g.Number)
		}
	}
	return errors.Join(err, c.unguard(h, device.Number, keep...))
}

// inPod says whether a pod's directory names the volume. berth's kubelet publishes a
// volume afresh when its disk has a new number, and the pod's other containers keep the old one.
func (c Config) inPod(volume string) bool {
	dir := filepath.Join(c.likelyKubeletDir(), "pods")
	pods, _ := os.ReadDir(dir)
	return volume != "" && slices.ContainsFunc(pods, func(pod fs.DirEntry) bool {
		_, err := os.Lstat(filepath.Join(dir, pod.Name(), "volumes/kubernetes.io~csi", volume))
		return err == nil
	})
}

// likelyKubeletDir is, for a command that is told of no kubelet, that of berth's own.
func (c Config) likelyKubeletDir() string {
	return cmp.Or(c.KubeletDir, filepath.Join(c.Root, "kubelet"))
}

// published returns, by volume, the number at each path where a kubelet has had
// a raw volume published. A path with nothing bound over it has the zero Number.
func (c Config) published() map[string][]blockdev.Number {
	dir := filepath.Join(c.likelyKubeletDir(), "plugins/kubernetes.io/csi/volumeDevices/publish")
	numbers := map[string][]blockdev.Number{}
	volumes, _ := os.ReadDir(dir)
	for _, volume := range volumes {
		pods, _ := os.ReadDir(filepath.Join(dir, volume.Name()))
		for _, pod := range pods {
			var number blockdev.Number
			if mounted, _ := filesystem.At(filepath.Join(dir, volume.Name(), pod.Name())); mounted != nil && mounted.Block {
				number = mounted.Device
			}
			numbers[volume.Name()] = append(numbers[volume.Name()], number)
		}
	}
	return numbers
}

// podsOf returns the UIDs of the pods that a disk was given to.
func podsOf(record ledger.Disk) []string {
	if record.Owner.Door == v1alpha1.DoorDRA {
		return strings.Fields(record.Tenancy.Pods)
	}
	return []string{string(record.Owner.UID)}
}

// givenRaw says whether a container may have, or be about to get, a disk's number by limit or by DRA.
func (c Config) givenRaw(record ledger.Disk) bool {
	switch {
	case record.Owner.UID == "" || record.Tenancy.FSType != "":
		return false
	case record.Owner.Door != v1alpha1.DoorDRA:
		return !gone(record.PodDirectory)
	}
	return record.Tenancy.Phase == model.Prepared || slices.ContainsFunc(podsOf(record), func(pod string) bool { return !c.podGone(pod) })
}

// guardDisk guards the number that a held disk has now. A Core that serves no kubelet gives none out.
func (c *Core) guardDisk(record ledger.Disk, d inventory.Disk) error {
	if info, err := os.Stat(d.Path); err == nil && info.Mode().IsRegular() {
		return nil // A runtime makes no device of a file.
	}
	if c.config.KubeletDir == "" || !c.config.givenRaw(record) {
		return nil
	}
	return c.guard(diskHolder(record.Owner), d.Number, func() error { return c.config.Inventory.Verify(d) })
}

// unguardDisk is for a disk whose holder has gone, with all its pods.
func (c *Core) unguardDisk(record ledger.Disk) error {
	c.linking.Lock()
	defer c.linking.Unlock()
	d, err := c.whole.Find(record)
	if err != nil {
		d = inventory.Disk{}
	}
	return c.unguard(diskHolder(record.Owner), d.Number)
}

// GuardedNumber returns the number under which a ResourceClaim's containers may be given its raw disk.
func (c *Core) GuardedNumber(id model.DiskID) (blockdev.Number, error) {
	c.linking.Lock()
	defer c.linking.Unlock()
	record := c.ledger.State().Disks[id]
	d, err := c.whole.Find(record)
	if err == nil {
		err = c.guardDisk(record, d)
	}
	if err != nil {
		return blockdev.Number{}, err
	}
	return d.Number, nil
}

// GuardDevices keeps the numbers of devices that a holder is given by path, and so
// keeps Pools from their disks. It first calls check, which may refuse, and from
// then on no Pool can take one of them.
func (c *Core) GuardDevices(ctx context.Context, h Holder, numbers []blockdev.Number, check func() error) error {
	if err := c.rescan(); err != nil {
		return err
	}
	unlock, err := c.diskLocks.Lock(ctx, overlapping(c.surveyed().snapshot, numbers)...)
	if err != nil {
		return err
	}
	defer unlock()
	if err := check(); err != nil {
		return err
	}
	for _, number := range numbers {
		if err := c.guard(h, number, nil); err != nil {
			return err
		}
	}
	return c.rescan()
}

// overlapping returns the disks that have those numbers, with those beneath and above them.
func overlapping(snapshot *inventory.Snapshot, numbers []blockdev.Number) (ids []model.DiskID) {
	for _, d := range snapshot.Disks {
		if !slices.ContainsFunc(numbers, d.Has) {
			continue
		}
		ids = append(append(ids, d.ID), d.Beneath...)
		for _, above := range snapshot.Disks {
			if slices.Contains(above.Beneath, d.ID) {
				ids = append(ids, above.ID)
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// AdoptDevices guards what a holder was given by path before this berth started,
// unless it has its guards already. After a boot a path may mean a disk of the
// ledger's, so such a disk is passed over unless the pod runs. An empty pod is any of the kubelet's.
func (c *Core) AdoptDevices(h Holder, pod types.UID, numbers []blockdev.Number) error {
	if len(numbers) == 0 || pod != "" && c.config.podGone(string(pod)) {
		return nil
	}
	guards, err := c.config.guards()
	if err != nil || slices.ContainsFunc(guards, heldBy(h)) {
		return err
	}
	running := c.config.runningPods()
	runs, view := len(running[string(pod)]) > 0 || pod == "" && len(running) > 0, c.View()
	for _, number := range numbers {
		if runs || !slices.ContainsFunc(view.snapshot.Disks, func(d inventory.Disk) bool { return d.Has(number) && !unowned(view.state, d) }) {
			err = errors.Join(err, c.guard(h, number, nil))
		}
	}
	return errors.Join(err, c.rescan())
}

// runningPods is blockdev's, less the pods of other kubelets.
func (c Config) runningPods() map[string][]string {
	pods := c.Inventory.Host().RunningPods()
	for pod := range pods {
		if _, err := os.Lstat(filepath.Join(c.KubeletDir, "pods", pod)); c.KubeletDir != "" && errors.Is(err, fs.ErrNotExist) {
			delete(pods, pod)
		}
	}
	return pods
}

// UnguardClaim is for a ResourceClaim that the kubelet has unprepared. The disks
// that the ledger gives it stay guarded until its pods' directories are gone too.
func (c *Core) UnguardClaim(claim types.UID) error {
	err := c.unguard(ClaimDevices(claim), blockdev.Number{})
	if !slices.ContainsFunc(c.ledger.State().SortedDisks(), func(d ledger.Disk) bool { return d.Owner == claimOwner(claim) }) {
		err = errors.Join(err, c.unguard(diskHolder(claimOwner(claim)), blockdev.Number{}))
	}
	return err
}

// RemoveGuards is for a node whose pods have been stopped, and keep their disks.
// It removes nothing while one of them still runs.
func RemoveGuards(root, kubeletDir string) error {
	config, err := Config{Root: root, KubeletDir: kubeletDir}.withDefaults()
	if err != nil {
		return err
	}
	guards, err := config.guards()
	if err != nil || len(guards) == 0 || len(config.runningPods()) > 0 {
		return err
	}
	for _, g := range guards {
		err = errors.Join(err, config.Inventory.Host().RemoveGuard(g))
	}
	return err
}
