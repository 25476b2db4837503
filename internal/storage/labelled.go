package storage

import (
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/pool/file"
)

// LabelBinding returns whom a file volume's label names, if it has one that can be read.
func (v *View) LabelBinding(name string) (model.Binding, bool) {
	if record := v.state.Volumes[name]; record.Kind == placement.File {
		if namespace, claim, class, err := file.LabelledClaim(record); err == nil {
			return model.Binding{Namespace: namespace, Name: claim, Class: class}, true
		}
	}
	return model.Binding{}, false
}
