package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// ResourceClaim is a request for the disks that a ResourceClaim was allocated.
type ResourceClaim struct {
	UID             types.UID
	Namespace, Name string
	// Pods are those that it is reserved for.
	Pods []types.UID
	// Lasting keeps the disks after VacateClaim, until EndClaim.
	Lasting bool
	// Disks has the filesystem of each disk, which is empty for a raw one.
	Disks map[model.DiskID]string
}

func claimOwner(uid types.UID) model.Owner { return model.Owner{Door: v1alpha1.DoorDRA, UID: uid} }

// claimLock is a key of volumeLocks that no volume can have.
func claimLock(uid types.UID) string { return "/" + string(uid) }

// GrantClaim makes a ResourceClaim the only holder of all its disks or none,
// durably, formats those that need it, and points their links at them. Granting
// again keeps the data. It fails with ErrInUse or ErrWiping while a disk is on
// its way back from an earlier claim, with ErrReading while a new one that is to be
// raw is being read, and with ErrUnavailable, ErrInvalid or ErrMissing.
func (c *Core) GrantClaim(ctx context.Context, claim ResourceClaim) error {
	unlock, err := c.volumeLocks.Lock(ctx, claimLock(claim.UID))
	if err != nil {
		return err
	}
	defer unlock()
	ids := slices.Sorted(maps.Keys(claim.Disks))
	if err := checkOwnDisks(c.ledger.State(), claim); err != nil {
		return err
	}
	var waiting error
	record := func(view *View) error {
		if waiting = view.wipeKept(ids); waiting != nil {
			return nil
		}
		for _, id := range ids {
			record, err := view.lease(claim, id)
			if err != nil {
				return err
			}
			view.state.PutDisk(record)
		}
		return nil
	}
	if err = c.whenRead(ctx, func() error { return c.take(ctx, ids, record) }); errors.Is(err, model.ErrReading) {
		c.startReads(ids)
	}
	c.startWipes()
	if err := cmp.Or(err, waiting); err != nil {
		return err
	}
	failpoint.CreateReserved.Reach()
	for _, id := range ids {
		if err := c.formatClaimed(ctx, id); err != nil {
			return err
		}
	}
	if err := c.handOver(ids); err != nil {
		return err
	}
	if err := c.mirror(ctx); err != nil {
		return err
	}
	for _, id := range ids {
		err = errors.Join(err, c.link(id))
	}
	return err
}

// checkOwnDisks refuses a lasting claim other disks in place of those that keep its data.
func checkOwnDisks(state ledger.State, claim ResourceClaim) error {
	swapped := false
	for id := range claim.Disks {
		swapped = swapped || state.Disks[id].Owner != claimOwner(claim.UID)
	}
	for _, record := range state.SortedDisks() {
		if _, allocated := claim.Disks[record.ID]; swapped && !allocated && claim.Lasting && record.Owner == claimOwner(claim.UID) && record.Tenancy.Lasting {
			return fmt.Errorf("other disks are %w to the claim: its data is on disk %s, which it is no longer allocated; "+
				"to go on with empty disks, remove its annotation %s", model.ErrUnavailable, record.ID, v1alpha1.AllocateAnnotation)
		}
	}
	return nil
}

// wipeKept sends to be wiped the spare disks that were kept by a Pool which now
// says Wipe. It returns ErrWiping if there are any.
func (v *View) wipeKept(ids []model.DiskID) (waiting error) {
	for _, id := range ids {
		record := v.state.Disks[id]
		if record.Content != ledger.Used || v.afterUse(record) != v1alpha1.AfterUseWipe {
			continue
		}
		if d, err := v.snapshot.Find(id); err == nil && v.opens(v1alpha1.DoorDRA, record.Pool) && v.unallocated().spare(record.Pool, d) {
			record.Content, record.Tenancy = ledger.Wiping, model.Tenancy{}
			v.state.PutDisk(record)
			waiting = fmt.Errorf("disk %s is %w: it had its last tenant's data", id, model.ErrWiping)
		}
	}
	return waiting
}

// lease returns a disk's record as it is once the claim has it.
func (v *View) lease(claim ResourceClaim, id model.DiskID) (ledger.Disk, error) {
	record, fsType := v.record(id), claim.Disks[id]
	if record.Owner != claimOwner(claim.UID) {
		if err := v.checkLeasable(record, fsType); err != nil {
			return record, err
		}
		if record.Content == ledger.Blank {
			record.Unread = v.checkZeros(id) != nil
		}
		record.Tenancy = model.Tenancy{FSType: fsType, Unformatted: fsType != "" && record.Content == ledger.Blank}
		record.Owner, record.Content, record.AfterUse = claimOwner(claim.UID), ledger.Used, v.afterUse(record)
	} else if record.Tenancy.FSType != fsType {
		return record, fmt.Errorf("%w parameters: the claim has disk %s as %s, and that cannot change", model.ErrInvalid, id, cmp.Or(record.Tenancy.FSType, "a raw device"))
	}
	t := &record.Tenancy
	pods := withPods(slices.DeleteFunc(strings.Fields(t.Pods), v.config.podGone), claim.Pods)
	t.Namespace, t.Name, t.Phase, t.Lasting, t.Pods = claim.Namespace, claim.Name, model.Prepared, claim.Lasting, pods
	return record, nil
}

// withPods returns both lists as a Tenancy's Pods.
func withPods(pods []string, more []types.UID) string {
	for _, pod := range more {
		if volumeName.MatchString(string(pod)) && !slices.Contains(pods, string(pod)) {
			pods = append(pods, string(pod))
		}
	}
	slices.Sort(pods)
	return strings.Join(pods, " ")
}

func (v *View) checkLeasable(record ledger.Disk, fsType string) error {
	d, err := v.snapshot.Find(record.ID)
	switch least := (placement.Demand{FSType: fsType}).Size(); {
	case err != nil:
		return fmt.Errorf("disk %s is %w: %w", record.ID, model.ErrUnavailable, err)
	case record.Owner.Door == v1alpha1.DoorDRA:
		return fmt.Errorf("%s is %w: %s", d.Path, model.ErrInUse, v.describe(d).Reason)
	case !v.opens(v1alpha1.DoorDRA, record.Pool) || !v.unallocated().spare(record.Pool, d):
		return fmt.Errorf("%s is %w by DRA: %s", d.Path, model.ErrUnavailable, v.describe(d).Reason)
	case record.Content == ledger.Wiping:
		return fmt.Errorf("disk %s is %w: %d of %d bytes are done", record.ID, model.ErrWiping, record.WipedBytes, record.SizeBytes)
	case fsType != "" && d.SizeBytes < least:
		return fmt.Errorf("%w parameters: %s needs %s, and %s has %s", model.ErrInvalid, fsType, units.Bytes(least), d.Path, units.Bytes(d.SizeBytes))
	case fsType != "" && record.Content == ledger.Used && record.Tenancy.FSType != fsType:
		// What a tenant wrote raw is neither formatted over nor handed to the kernel to mount.
		return fmt.Errorf("%s is %w as %s: it keeps its last tenant's data, in another form", d.Path, model.ErrUnavailable, fsType)
	case fsType == "":
		return v.checkRaw(record)
	}
	return nil
}

func (c *Core) formatClaimed(ctx context.Context, id model.DiskID) error {
	unlock, err := c.diskLocks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	record := c.ledger.State().Disks[id]
	if !record.Tenancy.Unformatted {
		return nil
	}
	if err := c.whole.Create(ctx, ledger.Volume{Disk: id, SizeBytes: record.SizeBytes, FSType: record.Tenancy.FSType}); err != nil {
		return fmt.Errorf("format disk %s: %w", id, err)
	}
	return c.editDisk(id, func(d *ledger.Disk) { d.Tenancy.Unformatted = false })
}

// UseClaimed calls use with the device of a disk that a claim holds. Until it
// returns, that path leads to no other disk.
func (c *Core) UseClaimed(id model.DiskID, use func(path string) error) error {
	device, err := c.whole.Attach(ledger.Volume{Disk: id})
	if err != nil {
		return err
	}
	defer device.Close()
	return use(device.Name())
}
