package storage

import (
	"fmt"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// Health returns what is wrong with a volume, or ErrNotFound. It waits for no change that is under way.
func (c *Core) Health(name string) (ailments []model.Ailment, _ error) {
	v := c.ledger.State().Volumes[name]
	if v.Phase != ledger.Ready {
		return nil, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	if _, err := c.backends.of(v).Locate(v); err != nil {
		return []model.Ailment{{Reason: "Missing", Message: err.Error(), Inaccessible: true}}, nil
	}
	view := c.View()
	ailments = view.diskAilments(v)
	if risk := view.risk(v); risk != nil {
		ailments = append(ailments, model.Ailment{Reason: string(model.CauseThinPoolFilling), Message: risk.Error()})
	}
	if err := view.filesystemErrors(v); err != nil {
		ailments = append(ailments, model.Ailment{Reason: "FilesystemErrors", Message: err.Error(), Inaccessible: v.Due.Repair})
	}
	device, err := deviceOf(c.backends.of(v), v)
	if err != nil || !inUseAt(device) {
		return ailments, nil
	}
	if err := checkLimits(v, device); err != nil {
		ailments = append(ailments, model.Ailment{Reason: "LimitsNotEnforced", Message: err.Error()})
	}
	if v.FSType == "" {
		return ailments, nil
	}
	if v.Due.Fill && !v.Rebuilt {
		ailments = append(ailments, model.Ailment{Reason: "FilesystemNotGrown", Message: "its filesystem grows to " + units.Bytes(v.SizeBytes) + " when it is next mounted"})
	}
	return ailments, nil
}
