package report

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/fsck"
	"berth.io/berth/internal/storage/guards/sweep"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/rootdir"
)

// Check compares the ledger with the machine and with the mirror, and returns
// where they differ. A change that is under way may show too.
func (v *View) Check(ctx context.Context) ([]model.Finding, error) {
	found := model.Findings{}
	found.Add("ledger", v.State.Validate(), checkMirror(ctx, v))
	for _, record := range v.State.SortedVolumes() {
		found.Add("volume "+record.Name, checkVolume(v, record)...)
	}
	for _, record := range v.State.SortedDisks() {
		// A disk that nobody holds may be thrown away. Its record stays, so that it is wiped if it returns.
		_, err := disks.Identify(v.Snapshot, record)
		if discarded := record.Owner == (model.Owner{}) && errors.Is(err, model.ErrMissing) && !errors.Is(err, disks.ErrUnconfirmed); record.Owner.Volume == "" && !record.Drained && !discarded {
			found.Add("disk "+string(record.ID), err)
		}
		found.Add("disk "+string(record.ID), fsck.ClaimErrors(v.View.View, record), v.Kubelet.Strayed(record))
		if _, err := v.Snapshot.Find(record.ID); record.SetAside != "" && (err == nil || !record.Drained) {
			found.Add("disk "+string(record.ID), errors.New("it is set aside: "+record.SetAside))
		}
	}
	v.CheckBlank(&found)
	for _, reader := range v.All() {
		found = append(found, reader.Findings()...)
	}
	for _, d := range Watched(v.View) {
		if d.Failing != "" {
			found.Add("disk "+string(d.ID), errors.New("it is failing: "+d.Failing))
		}
	}
	found = slices.Concat(found, v.CheckFiles(), sweep.Check(v.View))
	return found, ctx.Err()
}

func checkMirror(ctx context.Context, v *View) error {
	if v.Rebuilt {
		if len(v.State.Volumes.Names())+len(v.State.Disks) == 0 {
			return nil
		}
		if root := v.Root; root.Arrival == rootdir.Copied || root.Arrival == rootdir.Restored {
			return errors.New("this root is a copy or a backup; its next start takes it up, and makes its disks prove themselves")
		}
		return errors.New("it is missing or out of date; the next start rebuilds it")
	}
	want := v.State.Owners()
	switch owners, err := v.LoadMirror(ctx); {
	case errors.Is(err, fs.ErrNotExist):
		return errors.New("it has no mirror")
	case err != nil:
		return fmt.Errorf("its mirror cannot be read: %w", err)
	case owners.Generation > want.Generation:
		return nil
	default:
		for _, d := range want.Disks {
			inUse := d.Owner.UID != "" || v.State.Volumes.Get(d.Owner.Volume).Phase == ledger.Ready
			if inUse && !slices.ContainsFunc(owners.Disks, func(m ledger.Disk) bool { return m.ID == d.ID && m.Owner == d.Owner }) {
				return fmt.Errorf("its mirror does not say that %s holds disk %s", d.Owner, d.ID)
			}
		}
		return nil
	}
}

func checkVolume(v *View, record ledger.Volume) (problems []error) {
	switch record.Phase {
	case ledger.Reserved:
		return nil
	case ledger.Deleting:
		return []error{errors.New("its deletion is unfinished")}
	}
	path, err := v.Of(record).Locate(record)
	if err != nil {
		return []error{err}
	}
	if record.Rollback.To != "" {
		return []error{fmt.Errorf("its rollback to %s is unfinished, so no pod can have it; berth jobs says more", record.Rollback.To)}
	}
	if record.Kept != "" {
		return []error{errors.New(kept(record))}
	} else if record.Receiving() || record.Role == model.Retired {
		return nil
	}
	if record.FSType != "" && !record.Encrypted && path != "" {
		_, err := filesystem.UsedAtRest(record.FSType, path)
		problems = append(problems, err)
	}
	if record.Rebinding {
		problems = append(problems, errors.New("its change of claim is unfinished"))
	}
	problems = append(problems, fsck.VolumeErrors(v.Of(record), record), fsck.StillHeld(v.Of(record), record))
	if record.GrowBytes != 0 {
		problems = append(problems, errors.New("its growth is unfinished"))
	}
	if device, err := pool.DeviceOf(v.Of(record), record); err == nil {
		problems = append(problems, pool.CheckLimits(record, device))
	}
	return append(problems, v.Of(record).Check(record)...)
}

// PoolFindings says which Pools can give nothing, and which select another's
// disks. It goes by the probes that the View has.
func (v *View) PoolFindings() []model.Finding {
	found := model.Findings{}
	for _, capacity := range v.Capacity().Pools {
		if capacity.Problem != "" {
			found.Add("pool "+capacity.Name, errors.New(capacity.Problem))
			continue
		}
		if capacity.Warning != "" {
			found.Add("pool "+capacity.Name, errors.New(capacity.Warning))
		}
		if passed := v.PassedOver(capacity.Name); passed != "" {
			found.Add("pool "+capacity.Name, errors.New(passed))
		}
		for _, d := range v.Snapshot.Disks {
			if rival := v.Rival(capacity.Name, d); rival != "" {
				found.Add("pool "+capacity.Name, fmt.Errorf("it selects %s, but %s", d.Path, rival))
			}
		}
	}
	return found
}

// PoolWarnings returns the PoolFindings about these Pools, as sentences.
func (v *View) PoolWarnings(pools ...string) (warnings []string) {
	for _, finding := range v.PoolFindings() {
		if slices.ContainsFunc(pools, func(name string) bool { return finding.Subject == "pool "+name }) {
			warnings = append(warnings, finding.String())
		}
	}
	return warnings
}
