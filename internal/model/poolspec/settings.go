package poolspec

import (
	"berth.io/berth/api/v1alpha1"
)

// Doors returns the APIs through which a defaulted Pool gives out whole disks. A nil Pool has none.
func Doors(p *v1alpha1.Pool) []v1alpha1.Door {
	if p == nil || p.Spec.Whole == nil {
		return nil
	}
	return p.Spec.Whole.Via
}

// AfterUse returns what a Pool does with a whole disk between pods, or "" if it does not say.
func AfterUse(p *v1alpha1.Pool) v1alpha1.AfterUse {
	if p == nil || p.Spec.Whole == nil {
		return ""
	}
	return p.Spec.Whole.AfterUse
}
