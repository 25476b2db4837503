package dra

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/kubeletdir/prepared"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/allocator"
	"berth.io/berth/internal/storage/grants"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/report"
)

const (
	// patience is how long one call waits for a disk that is on its way back.
	patience = 5 * time.Second
	// rereadPatience is how long the end of a pod waits for the API server.
	rereadPatience = 2 * time.Second
	// reviewPeriod is how often idle claims are looked up, unless something has changed.
	reviewPeriod = 30 * time.Second
	// reviewPause keeps a burst of changes from becoming a burst of look-ups.
	reviewPause = time.Second
)

func (d *Driver) prepare(ctx context.Context, ref *draapi.Claim) (devices []*draapi.Device, _ error) {
	claim, err := d.options.Objects.ResourceClaim(ctx, ref.GetNamespace(), ref.GetName())
	switch {
	case err != nil:
		return nil, fmt.Errorf("read the claim: %w", err)
	case string(claim.UID) != ref.GetUid():
		return nil, errors.New("the claim has been replaced by another of its name")
	case claim.Status.Allocation == nil:
		return nil, errors.New("the claim is not allocated")
	}
	parts, err := d.plan(ctx, claim)
	if err != nil {
		return nil, err
	}
	if err := d.guardConfigured(ctx, claim.UID, parts); err != nil {
		return nil, err
	}
	if err := d.grant(ctx, claim, parts); err != nil {
		return nil, err
	}
	for _, p := range parts {
		if p.fsType != "" {
			if err := d.mount(claim.UID, p); err != nil {
				return nil, fmt.Errorf("mount disk %s: %w", p.disk.ID, err)
			}
		}
		devices = append(devices, &draapi.Device{
			RequestNames: []string{p.request}, PoolName: d.options.NodeName, DeviceName: p.name,
			CdiDeviceIds: []string{cdiKind + "=" + cdiName(claim.UID, p.name)},
		})
	}
	return devices, d.describe(claim.UID, parts)
}

// requestOf returns what the ledger keeps of a claim, but for its disks.
func requestOf(claim *resourceapi.ResourceClaim) grants.ResourceClaim {
	request := grants.ResourceClaim{
		UID: claim.UID, Namespace: claim.Namespace, Name: claim.Name, Disks: map[model.DiskID]string{},
		Lasting: allocator.Immediate(claim),
	}
	for _, consumer := range claim.Status.ReservedFor {
		if consumer.Resource == "pods" {
			request.Pods = append(request.Pods, consumer.UID)
		}
	}
	return request
}

func (d *Driver) grant(ctx context.Context, claim *resourceapi.ResourceClaim, parts []part) error {
	request := requestOf(claim)
	for _, p := range parts {
		if p.disk != nil {
			request.Disks[p.disk.ID] = p.fsType
		}
	}
	for giveUp := time.After(patience); ; {
		changed := d.core.Changed()
		// A caller that gives up must not leave a filesystem half made, again and again.
		err := d.core.Claims.Grant(context.WithoutCancel(ctx), request)
		if !errors.Is(err, model.ErrInUse) && !errors.Is(err, model.ErrWiping) && !errors.Is(err, model.ErrReading) {
			return err
		}
		select {
		case <-changed:
		case <-giveUp:
			return err
		case <-ctx.Done():
			return err
		}
	}
}

// unprepare needs neither the claim nor its disks, so a pod can always end.
func (d *Driver) unprepare(ctx context.Context, ref *draapi.Claim) error {
	uid := types.UID(ref.GetUid())
	if err := errors.Join(d.forget(uid), unmount(mountDir(string(d.kubelet), uid))); err != nil {
		return err
	}
	return errors.Join(d.core.Claims.Unguard(uid), d.vacate(ctx, ref))
}

// vacate reads the claim again first. Upstream's kubelet prepares a shared claim
// for its first pod only, and the claim may have been annotated since.
func (d *Driver) vacate(ctx context.Context, ref *draapi.Claim) error {
	uid := types.UID(ref.GetUid())
	if slices.ContainsFunc(d.core.View().Claimables(), func(disk report.Claimable) bool { return disk.Owner.UID == uid }) {
		reading, cancel := context.WithTimeout(ctx, rereadPatience)
		defer cancel()
		switch claim, err := d.options.Objects.ResourceClaim(reading, ref.GetNamespace(), ref.GetName()); {
		case err != nil && !apierrors.IsNotFound(err):
			return d.core.Claims.Suspend(ctx, uid) // review decides.
		case err == nil && claim.UID == uid:
			if err := d.core.Claims.Note(ctx, requestOf(claim)); err != nil {
				return err
			}
		}
	}
	return d.core.Claims.Vacate(ctx, uid)
}

// keepEnding lets go of the disks of idle claims that have ended.
func (d *Driver) keepEnding(ctx context.Context) {
	for ctx.Err() == nil {
		changed := d.core.Changed()
		var due <-chan time.Time
		for _, disk := range d.core.View().Claimables() {
			if disk.Tenancy.Phase != model.Idle {
				continue
			}
			due = time.After(reviewPeriod)
			if err := d.review(ctx, disk); err != nil && ctx.Err() == nil {
				d.log.Warn("cannot tell whether a claim has ended", "claim", disk.Tenancy.Namespace+"/"+disk.Tenancy.Name, "error", err)
			}
		}
		_ = async.Sleep(ctx, reviewPause)
		select {
		case <-changed:
		case <-due:
		case <-ctx.Done():
		}
	}
}

func (d *Driver) review(ctx context.Context, disk report.Claimable) error {
	claim, err := d.options.Objects.ResourceClaim(ctx, disk.Tenancy.Namespace, disk.Tenancy.Name)
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	if err == nil && claim.UID == disk.Owner.UID && !disk.Tenancy.Lasting { // It was suspended.
		request := requestOf(claim)
		if err := d.core.Claims.Note(ctx, request); err != nil || request.Lasting {
			return err
		}
		return d.core.Claims.EndSuspension(ctx, claim.UID)
	}
	// Losing its allocation or its annotation gives up no data: only deletion does.
	if err == nil && claim.UID == disk.Owner.UID && (claim.DeletionTimestamp == nil ||
		slices.ContainsFunc(allocator.Results(claim), func(r resourceapi.DeviceRequestAllocationResult) bool { return r.Device == disk.ID.Short() })) {
		return nil
	}
	return d.core.Claims.End(ctx, disk.Owner.UID)
}

// guardedNumber returns the number that a specification may give a disk: the one
// that it gives already, or a new one once that is guarded, or else none.
func (d *Driver) guardedNumber(disk report.Claimable, spec cdi.Spec) blockdev.Number {
	for _, device := range spec.Devices {
		for _, node := range device.ContainerEdits.DeviceNodes {
			if node.HostPath == disk.Link && node.Major == int64(disk.Number.Major) && node.Minor == int64(disk.Number.Minor) {
				return disk.Number
			}
		}
	}
	number, err := d.core.Disks.Links.GuardedNumber(disk.ID)
	if err != nil {
		d.log.Warn("a claim's disk cannot be given to its containers", "disk", disk.ID, "error", err)
	}
	return number
}

// guardConfigured keeps the numbers of the block devices among a claim's configured devices.
func (d *Driver) guardConfigured(ctx context.Context, claim types.UID, parts []part) error {
	for _, p := range parts {
		if p.configured == nil {
			continue
		}
		if numbers := generic.Numbers(p.configured.Files); len(numbers) > 0 {
			if err := d.core.Paths.Guard(ctx, guards.ClaimDevices(claim), numbers, p.configured.Check); err != nil {
				return err
			}
		}
	}
	return nil
}

// AdoptConfigured guards the configured devices of the claims that were prepared
// before this berth started. Call it before a Pool can take a disk.
func (d *Driver) AdoptConfigured() error {
	claims, err := prepared.Read(d.options.CDIDir)
	for claim, given := range claims {
		var files []generic.File
		for _, path := range given.Nodes {
			files = append(files, generic.File{HostPath: path})
		}
		for _, path := range given.Mounts {
			files = append(files, generic.File{HostPath: path, Mount: true})
		}
		err = errors.Join(err, d.core.Paths.Adopt(guards.ClaimDevices(claim), "", generic.Numbers(files)))
	}
	return err
}
