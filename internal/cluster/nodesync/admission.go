package nodesync

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// groupPatience is how long a Volume waits for the rest of its group, which a
// controller that died may never write.
const groupPatience = 15 * time.Second

var (
	errIncomplete = errors.New("the other volumes of its pod have not been asked for yet")
	errAbandoned  = errors.New("the other volumes of its pod were not admitted with it")
)

// admission makes the decisions to reserve, one at a time.
type admission struct {
	sync.Mutex
	// refused outranks the cache, which may not show a refusal yet. Its object may
	// be gone by then, and space reserved for it would never be given back.
	refused sync.Map // types.UID to error
	// waiting holds the time at which each Volume first found its group incomplete.
	waiting sync.Map // types.UID to time.Time
}

func (ad *admission) refusal(uid types.UID) error {
	stored, _ := ad.refused.Load(uid)
	err, _ := stored.(error)
	return err
}

// refuse keeps later admissions from reserving space for a Volume, and returns the first reason that was given.
// An admission that is under way ends first.
func (ad *admission) refuse(uid types.UID, why error) error {
	ad.Lock()
	defer ad.Unlock()
	first, _ := ad.refused.LoadOrStore(uid, why)
	return first.(error)
}

func groupOf(v *v1alpha1.Volume) []string {
	if v.Spec.Group == nil {
		return nil
	}
	return []string{v.Spec.Group.ID}
}

// admit reserves space for a Volume and the rest of its group, in one transaction.
// If it leaves a refusal for the Volume, the ledger holds nothing for it.
func (a *adapter) admit(ctx context.Context, v *v1alpha1.Volume) error {
	a.admission.Lock()
	defer a.admission.Unlock()
	if err := a.admission.refusal(v.UID); err != nil || a.recorded(v) {
		return err
	}
	if now := a.volumes.Get(v.Name); now == nil || now.UID != v.UID {
		return errIncomplete
	}
	members, err := a.members(v)
	if err == nil {
		var demands []placement.Demand
		for _, member := range members {
			demands = append(demands, model.Admission(member))
		}
		_, err = a.core.Volumes.Reserve(ctx, demands)
	}
	if lacksCapacity(err) || errors.Is(err, model.ErrInvalid) || errors.Is(err, model.ErrConflict) || errors.Is(err, model.ErrNotFound) {
		for _, member := range members {
			if !a.recorded(member) {
				a.admission.refused.Store(member.UID, err)
			}
		}
	}
	return err
}

func (a *adapter) recorded(v *v1alpha1.Volume) bool {
	_, err := a.core.Volumes.Get(v.Name)
	return err == nil
}

// members returns the Volumes that are admitted with v, v among them.
func (a *adapter) members(v *v1alpha1.Volume) ([]*v1alpha1.Volume, error) {
	alone := []*v1alpha1.Volume{v}
	if v.Spec.Group == nil {
		return alone, nil
	}
	members := a.volumes.Indexed(v.Spec.Group.ID)
	for _, member := range members {
		// A member that was ever ready must not be made afresh.
		if !nodecapacity.Holds(member) || a.admission.refusal(member.UID) != nil || wasReady(member) && !a.recorded(member) {
			return alone, errAbandoned
		}
	}
	if len(members) >= v.Spec.Group.Size {
		return members, nil
	}
	since, _ := a.admission.waiting.LoadOrStore(v.UID, time.Now())
	if time.Since(since.(time.Time)) > groupPatience {
		return alone, fmt.Errorf("%w within %v", errAbandoned, groupPatience)
	}
	return alone, errIncomplete
}

// lacksCapacity says whether err is a refusal that another node, or another try, might not give.
func lacksCapacity(err error) bool {
	_, misfit := errors.AsType[*placement.Misfit](err)
	return misfit || errors.Is(err, errAbandoned)
}
