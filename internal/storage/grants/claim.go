package grants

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
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/fsck"
	"berth.io/berth/internal/storage/ledger"
)

// ResourceClaim is a request for the disks that a ResourceClaim was allocated.
type ResourceClaim struct {
	UID             types.UID
	Namespace, Name string
	// Pods are those that it is reserved for.
	Pods []types.UID
	// Lasting keeps the disks after Vacate, until End.
	Lasting bool
	// Disks has the filesystem of each disk, which is empty for a raw one.
	Disks map[model.DiskID]string
}

// Claims gives whole disks to ResourceClaims. It is safe for concurrent use.
type Claims struct {
	disks.Env
	// life bounds the checks of filesystems.
	life context.Context
	// A claim's lock comes before its disks'.
	locks keylock.Locks[types.UID]
}

// NewClaims returns the Claims of a node, which lasts as long as life.
func NewClaims(life context.Context, manager *disks.Manager) *Claims {
	return &Claims{Env: manager.Env, life: life}
}

// Grant makes a ResourceClaim the only holder of all its disks or none,
// durably, formats those that need it, and points their links at them. Granting
// again keeps the data. It fails with model.ErrInUse or model.ErrWiping while a disk is on
// its way back from an earlier claim, with model.ErrReading while a new one that is to be
// raw is being read, and with model.ErrUnavailable, model.ErrInvalid or model.ErrMissing.
func (c *Claims) Grant(ctx context.Context, claim ResourceClaim) error {
	unlock, err := c.locks.Lock(ctx, claim.UID)
	if err != nil {
		return err
	}
	defer unlock()
	ids := slices.Sorted(maps.Keys(claim.Disks))
	if err := checkOwnDisks(c.Ledger.State(), claim); err != nil {
		return err
	}
	var waiting error
	record := func(view *disks.View) error {
		if waiting = wipeKept(view, ids); waiting != nil {
			return nil
		}
		for _, id := range ids {
			record, err := grantTo(view, claim, id)
			if err != nil {
				return err
			}
			view.State.PutDisk(record)
		}
		return nil
	}
	if err = c.Disks.Reads.Await(ctx, func() error { return c.Disks.Take(ctx, ids, record) }); errors.Is(err, model.ErrReading) {
		c.Disks.Reads.Start(ids...)
	}
	c.Disks.Wipes.Start()
	if err := cmp.Or(err, waiting); err != nil {
		return err
	}
	failpoint.CreateReserved.Reach()
	for _, id := range ids {
		if err := c.formatClaimed(ctx, id); err != nil {
			return err
		}
	}
	if err := c.Disks.HandOver(ctx, ids); err != nil {
		return err
	}
	for _, id := range ids {
		err = errors.Join(err, c.Disks.Links.Update(id))
	}
	return err
}

// checkOwnDisks refuses a lasting claim other disks in place of those that keep its data.
func checkOwnDisks(state ledger.State, claim ResourceClaim) error {
	swapped := false
	for id := range claim.Disks {
		swapped = swapped || state.Disks[id].Owner != model.ClaimOwner(claim.UID)
	}
	for _, record := range state.SortedDisks() {
		if _, allocated := claim.Disks[record.ID]; swapped && !allocated && claim.Lasting && record.Owner == model.ClaimOwner(claim.UID) && record.Tenancy.Lasting {
			return fmt.Errorf("other disks are %w to the claim: its data is on disk %s, which it is no longer allocated; "+
				"to go on with empty disks, remove its annotation %s", model.ErrUnavailable, record.ID, v1alpha1.AllocateAnnotation)
		}
	}
	return nil
}

// wipeKept sends to be wiped the spare disks that were kept by a Pool which now
// says Wipe. It returns model.ErrWiping if there are any.
func wipeKept(v *disks.View, ids []model.DiskID) (waiting error) {
	for _, id := range ids {
		record := v.State.Disks[id]
		if record.Content != ledger.Used || v.AfterUse(record) != v1alpha1.AfterUseWipe {
			continue
		}
		if d, err := v.Snapshot.Find(id); err == nil && v.Opens(v1alpha1.DoorDRA, record.Pool) && v.Unallocated().Spare(record.Pool, d) {
			record.Content, record.Tenancy = ledger.Wiping, model.Tenancy{}
			v.State.PutDisk(record)
			waiting = fmt.Errorf("disk %s is %w: it had its last tenant's data", id, model.ErrWiping)
		}
	}
	return waiting
}

// grantTo returns a disk's record as it is once the claim has it.
func grantTo(v *disks.View, claim ResourceClaim, id model.DiskID) (ledger.Disk, error) {
	record, fsType := v.Record(id), claim.Disks[id]
	if record.Owner != model.ClaimOwner(claim.UID) {
		if err := checkGrantable(v, record, fsType); err != nil {
			return record, err
		}
		if record.Content == ledger.Blank {
			record.Unread = v.CheckZeros(id) != nil
		}
		record.Tenancy = model.Tenancy{FSType: fsType, Unformatted: fsType != "" && record.Content == ledger.Blank}
		record.Owner, record.Content, record.AfterUse = model.ClaimOwner(claim.UID), ledger.Used, v.AfterUse(record)
	} else if record.Tenancy.FSType != fsType {
		return record, fmt.Errorf("%w parameters: the claim has disk %s as %s, and that cannot change", model.ErrInvalid, id, cmp.Or(record.Tenancy.FSType, "a raw device"))
	}
	t := &record.Tenancy
	pods := withPods(slices.DeleteFunc(strings.Fields(t.Pods), v.Kubelet.Gone), claim.Pods)
	t.Namespace, t.Name, t.Phase, t.Lasting, t.Pods = claim.Namespace, claim.Name, model.Prepared, claim.Lasting, pods
	return record, nil
}

// withPods returns both lists as a Tenancy's Pods.
func withPods(pods []string, more []types.UID) string {
	for _, pod := range more {
		if ledger.ValidName.MatchString(string(pod)) && !slices.Contains(pods, string(pod)) {
			pods = append(pods, string(pod))
		}
	}
	slices.Sort(pods)
	return strings.Join(pods, " ")
}

func checkGrantable(v *disks.View, record ledger.Disk, fsType string) error {
	d, err := v.Snapshot.Find(record.ID)
	switch least := (placement.Demand{FSType: fsType}).Size(); {
	case err != nil:
		return fmt.Errorf("disk %s is %w: %w", record.ID, model.ErrUnavailable, err)
	case record.Owner.Door == v1alpha1.DoorDRA:
		return fmt.Errorf("%s is %w: %s", d.Path, model.ErrInUse, v.Describe(d).Reason)
	case !v.Opens(v1alpha1.DoorDRA, record.Pool) || !v.Unallocated().Spare(record.Pool, d):
		return fmt.Errorf("%s is %w by DRA: %s", d.Path, model.ErrUnavailable, v.Describe(d).Reason)
	case record.Content == ledger.Wiping:
		return fmt.Errorf("disk %s is %w: %d of %d bytes are done", record.ID, model.ErrWiping, record.WipedBytes, record.SizeBytes)
	case fsType != "" && d.SizeBytes < least:
		return fmt.Errorf("%w parameters: %s needs %s, and %s has %s", model.ErrInvalid, fsType, units.Bytes(least), d.Path, units.Bytes(d.SizeBytes))
	case fsType != "" && record.Content == ledger.Used && record.Tenancy.FSType != fsType:
		// What a tenant wrote raw is neither formatted over nor handed to the kernel to mount.
		return fmt.Errorf("%s is %w as %s: it keeps its last tenant's data, in another form", d.Path, model.ErrUnavailable, fsType)
	case fsType == "":
		return v.CheckRaw(record)
	}
	return nil
}

func (c *Claims) formatClaimed(ctx context.Context, id model.DiskID) error {
	unlock, err := c.Disks.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	record := c.Ledger.State().Disks[id]
	if !record.Tenancy.Unformatted {
		return nil
	}
	device, err := c.Disks.Finder.Open(record, record.SizeBytes)
	if err == nil {
		failpoint.CreateOpened.Reach()
		err = errors.Join(filesystem.Format(ctx, record.Tenancy.FSType, device.Name()), device.Close())
		failpoint.CreateFormatted.Reach()
	}
	if err != nil {
		return fmt.Errorf("format disk %s: %w", id, err)
	}
	return c.Ledger.EditDisk(id, func(d *ledger.Disk) { d.Tenancy.Unformatted = false })
}

// Use calls use with the device of a disk that a claim holds. Until it
// returns, that path leads to no other disk.
func (c *Claims) Use(id model.DiskID, use func(path string) error) error {
	device, err := c.Disks.Finder.Open(c.Ledger.State().Disks[id], 0)
	if err != nil {
		return err
	}
	defer device.Close()
	return use(device.Name())
}

// Mount checks and mounts the filesystem of a disk that a claim holds. It is for Use's function, which has the path.
func (c *Claims) Mount(id model.DiskID, path, target string, options []string) error {
	tenancy, device := c.Ledger.State().Disks[id].Tenancy, blockdev.Node{Path: path}
	device.Number, _ = blockdev.NumberAt(path)
	err := fsck.CheckBeforeMount(c.life, c.Log, "disk "+string(id), tenancy.FSType, device)
	if err == nil {
		err = fsck.Mount(device, target, tenancy.FSType, options)
	}
	damaged := errors.Is(err, filesystem.ErrDamaged)
	if damaged != tenancy.Repair && (damaged || err == nil) {
		if err := c.Ledger.EditDisk(id, func(d *ledger.Disk) { d.Tenancy.Repair = damaged }); err != nil {
			c.Log.Warn("the state of a filesystem is not recorded", "disk", id, "error", err)
		}
	}
	if damaged {
		return fmt.Errorf("%w; %s", err, fsck.Advice(filesystem.RepairCommand(tenancy.FSType)+" "+path))
	}
	return err
}
