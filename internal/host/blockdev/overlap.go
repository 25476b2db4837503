package blockdev

import (
	"path/filepath"
	"slices"

	"berth.io/berth/internal/base/files"
)

// Overlapping returns the numbers of the other devices that share bytes with one: its
// partitions and what is stacked on it, and all that it rests on, however indirectly.
func (h Host) Overlapping(number Number) ([]Number, error) {
	name := h.Name(number)
	above, err := h.stackOn([]Node{{Name: name, Path: filepath.Join(h.Dev, name), Number: number}})
	if err != nil {
		return nil, err
	}
	var found []Number
	for other := range above.numbers {
		found = append(found, other)
	}
	for queue := h.directlyBeneath(name); len(queue) > 0; queue = queue[1:] {
		lower, err := ParseNumber(files.Text(h.sysDir(queue[0]), "dev"))
		if err != nil {
			return nil, err
		}
		if !slices.Contains(found, lower) {
			found, queue = append(found, lower), append(queue, h.directlyBeneath(queue[0])...)
		}
	}
	return slices.DeleteFunc(found, func(n Number) bool { return n == number }), nil
}

func (h Host) directlyBeneath(name string) []string {
	dir := h.sysDir(name)
	names, _ := files.Names(filepath.Join(dir, "slaves")) // A partition has no such directory.
	if resolved, err := filepath.EvalSymlinks(dir); err == nil && files.Exists(dir, "partition") {
		names = append(names, filepath.Base(filepath.Dir(resolved)))
	}
	if files.Exists(dir, "loop") {
		if backing, overDevice := h.BackingDevice(name); overDevice {
			names = append(names, h.Name(backing))
		}
	}
	return names
}
