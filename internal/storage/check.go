package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/pool/whole"
)

type findings []model.Finding

func (f *findings) add(subject string, problems ...error) {
	for _, problem := range problems {
		if problem != nil {
			*f = append(*f, model.Finding{subject, problem.Error()})
		}
	}
}

// Check compares the ledger with the machine and with the mirror, and returns
// where they differ. A change that is under way may show too.
func (v *View) Check(ctx context.Context) ([]model.Finding, error) {
	found := findings{}
	found.add("ledger", v.state.Validate(), v.checkMirror(ctx))
	for _, record := range v.state.SortedVolumes() {
		found.add("volume "+record.Name, v.checkVolume(record)...)
	}
	for _, record := range v.state.SortedDisks() {
		// A disk that nobody holds may be thrown away. Its record stays, so that it is wiped if it returns.
		_, err := whole.Identify(v.snapshot, record)
		if discarded := record.Owner == (model.Owner{}) && errors.Is(err, model.ErrMissing) && !errors.Is(err, whole.ErrUnconfirmed); record.Owner.Volume == "" && !record.Drained && !discarded {
			found.add("disk "+string(record.ID), err)
		}
		found.add("disk "+string(record.ID), v.claimedErrors(record), v.config.strayed(record))
		if _, err := v.snapshot.Find(record.ID); record.SetAside != "" && (err == nil || !record.Drained) {
			found.add("disk "+string(record.ID), errors.New("it is set aside: "+record.SetAside))
		}
	}
	v.checkBlank(&found)
	for _, name := range v.state.Groups() {
		found.add("volume group "+name, v.group(name).Findings()...)
	}
	for _, d := range v.watched() {
		if d.Failing != "" {
			found.add("disk "+string(d.ID), errors.New("it is failing: "+d.Failing))
		}
	}
	found = slices.Concat(found, v.checkDirectories(), v.checkStateFiles(), v.checkGuards())
	return found, ctx.Err()
}

func (v *View) checkMirror(ctx context.Context) error {
	if v.rebuilt {
		if len(v.state.Volumes)+len(v.state.Disks) == 0 {
			return nil
		}
		if root := v.config.root; root.Arrival == Copied || root.Arrival == Restored {
			return errors.New("this root is a copy or a backup; its next start takes it up, and makes its disks prove themselves")
		}
		return errors.New("it is missing or out of date; the next start rebuilds it")
	}
	want := v.state.Owners()
	if v.core != nil {
		// It is written just after the ledger, so give a change under way its turn.
		v.core.mirroring.Lock()
		defer v.core.mirroring.Unlock()
	}
	switch owners, err := v.config.Mirror.Load(ctx); {
	case errors.Is(err, fs.ErrNotExist):
		return errors.New("it has no mirror")
	case err != nil:
		return fmt.Errorf("its mirror cannot be read: %w", err)
	case owners.Generation > want.Generation:
		return nil
	default:
		for _, d := range want.Disks {
			inUse := d.Owner.UID != "" || v.state.Volumes[d.Owner.Volume].Phase == ledger.Ready
			if inUse && !slices.ContainsFunc(owners.Disks, func(m ledger.Disk) bool { return m.ID == d.ID && m.Owner == d.Owner }) {
				return fmt.Errorf("its mirror does not say that %s holds disk %s", d.Owner, d.ID)
			}
		}
		return nil
	}
}

func (v *View) checkVolume(record ledger.Volume) (problems []error) {
	switch record.Phase {
	case ledger.Reserved:
		return nil
	case ledger.Deleting:
		return []error{errors.New("its deletion is unfinished")}
	}
	path, err := v.backend(record).Locate(record)
	if err != nil {
		return []error{err}
	}
	if record.FSType != "" && !record.Encrypted && path != "" {
		_, err := filesystem.UsedAtRest(record.FSType, path)
		problems = append(problems, err)
	}
	if record.Rebinding {
		problems = append(problems, errors.New("its change of claim is unfinished"))
	}
	problems = append(problems, v.filesystemErrors(record), v.filesystemHeld(record))
	if record.GrowBytes != 0 {
		problems = append(problems, errors.New("its growth is unfinished"))
	}
	if device, err := deviceOf(v.backend(record), record); err == nil {
		problems = append(problems, checkLimits(record, device))
	}
	if record.Kind == placement.LVM {
		problems = append(append(problems, v.risk(record)), v.group(record.LVM.Group).Check(record)...)
	}
	if record.Kind == placement.File {
		problems = append(append(problems, v.checkDiscards(record)), file.Check(record, v.config.unguaranteed(record.Directory) == "")...)
	}
	return problems
}

// PoolFindings says which Pools can give nothing, and which select another's
// disks. It goes by the probes that the View has.
func (v *View) PoolFindings() []model.Finding {
	found := findings{}
	for _, capacity := range v.Capacity().Pools {
		if capacity.Problem != "" {
			found.add("pool "+capacity.Name, errors.New(capacity.Problem))
			continue
		}
		if capacity.Warning != "" {
			found.add("pool "+capacity.Name, errors.New(capacity.Warning))
		}
		if passed := v.passedOver(capacity.Name); passed != "" {
			found.add("pool "+capacity.Name, errors.New(passed))
		}
		for _, d := range v.snapshot.Disks {
			if rival := v.rival(capacity.Name, d); rival != "" {
				found.add("pool "+capacity.Name, fmt.Errorf("it selects %s, but %s", d.Path, rival))
			}
		}
	}
	return found
}
