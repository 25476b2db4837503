package file

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// filling is the Fill at which a file pool's volumes are at risk.
const filling = 0.9

func (v reader) Check(record ledger.Volume) (problems []error) {
	if device, err := v.Device(record); err == nil && blockdev.Machine.Discards(device.Name) {
		problems = append(problems, fmt.Errorf("%s accepts discards, which free its space for a moment; berth turns them off if it runs and can write to /sys", device.Path))
	}
	if err := checkLabel(record); err != nil {
		problems = append(problems, fmt.Errorf("its label is unusable: %w", err))
	}
	if holes := holesIn(record); holes > 0 && v.dirs.unguaranteed(record.Directory) == "" {
		problems = append(problems, fmt.Errorf("%d bytes of its backing file are not allocated", holes))
	}
	return problems
}

// Findings returns what is wrong with the file pools' directories, but for what their volumes report.
func (v reader) Findings() (found model.Findings) {
	directories := directoriesOf(v.Pools, v.State)
	for _, directory := range slices.Sorted(maps.Keys(directories)) {
		subject := "pool " + directories[directory]
		holds := slices.ContainsFunc(v.State.SortedVolumes(), func(r ledger.Volume) bool { return r.Directory == directory && r.Phase == ledger.Ready })
		if err := v.dirs.checkDirectory(directory, v.State.Volumes); err != nil {
			if !holds {
				found.Add(subject, err)
			}
			continue
		}
		record, _ := v.dirs.directoryRecord(directory)
		if _, err := readMarker(directory); errors.Is(err, ledger.ErrCorrupt) || err != nil && record.ID != "" && holds {
			found.Add(subject, fmt.Errorf("its marker is unusable: %w", err))
		}
		if p := v.Pool(directories[directory]); holds && p != nil && p.Spec.File != nil {
			found.Add(subject, v.dirs.checkGuarantee(*p.Spec.File))
		}
		_, strays, err := Discover(directory, v.State.Volumes)
		found.Add(subject, append(strays, err)...)
	}
	return found
}

func (v reader) Risks() (risks []model.Risk) {
	for _, p := range v.Pools {
		if fill, spareBytes, measured := v.fill(p); measured && fill >= filling {
			risks = append(risks, model.Risk{
				Cause: model.CauseFilesystemFilling, Pool: p.Name, Volumes: v.State.ReadyVolumes(func(record ledger.Volume) bool { return record.Pool == p.Name }),
				Message: fmt.Sprintf("the filesystem under pool %q is %.0f%% full, with %s to spare", p.Name, 100*fill, units.Bytes(spareBytes)),
			})
		}
	}
	return risks
}

func (v reader) Fill(p v1alpha1.Pool) (float64, bool) {
	fill, _, measured := v.fill(p)
	return fill, measured
}

func (v reader) fill(p v1alpha1.Pool) (fill float64, spareBytes int64, measured bool) {
	if p.Spec.File == nil || v.dirs.checkDirectory(filepath.Clean(p.Spec.File.Directory), v.State.Volumes) != nil {
		return 0, 0, false
	}
	capacity := v.dirs.measure(p, v.State.Volumes, func(int64) int64 { return 0 }, v.lacks)
	bytes, _, err := filesystem.Usage(p.Spec.File.Directory)
	if err != nil || bytes.Total <= 0 || capacity.Filesystem == "" {
		return 0, 0, false
	}
	return 1 - float64(capacity.FilesystemBytes)/float64(bytes.Total), capacity.FilesystemBytes, true
}
