package generic

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/fswatch"
	"berth.io/berth/internal/host/blockdev"
)

// guard finds the bundles through which a container could reach a Pool's disk.
type guard struct {
	host
	// owned says whether a Pool owns a block device.
	owned func(blockdev.Number) bool
	// hold is Options.Hold.
	hold func(ctx context.Context, pod types.UID, numbers []blockdev.Number, check func() error) error
}

func (g guard) check(b bundle) error {
	if g.owned == nil {
		return nil
	}
	for _, f := range b.files {
		for _, node := range g.nodes(f) {
			if number, ok := blockdev.NumberAt(node); ok && g.IsGuard(number) {
				return fmt.Errorf("%s is a loop device with which berth guards another device's number", node)
			}
			if slices.ContainsFunc(g.reach(node), g.owned) {
				return fmt.Errorf("%s leads to a disk that a Pool owns", node)
			}
		}
	}
	return nil
}

// nodes lists the paths that may be devices. Given a directory as a Device, a
// runtime hands over every node beneath it. Of a Mount, only /dev is searched.
func (g guard) nodes(f File) []string {
	root, err := filepath.EvalSymlinks(f.HostPath)
	if err != nil {
		return nil
	}
	if f.Mount && files.Within(g.Dev, root) {
		root = g.Dev
	} else if f.Mount && !files.Within(root, g.Dev) {
		return []string{root}
	}
	var nodes []string
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type()&(fs.ModeDevice|fs.ModeSymlink) != 0 {
			nodes = append(nodes, path)
		}
		return nil
	})
	return nodes
}

// reach returns the block devices that share bytes with the node at path: those
// that it opens, their partitions, whatever they are made of, and whatever is made of them.
func (g guard) reach(path string) []blockdev.Number {
	beneath, above := map[blockdev.Number]bool{}, map[blockdev.Number]bool{}
	for _, number := range g.opened(path) {
		g.descend(number, beneath)
		g.ascend(number, above)
	}
	return slices.AppendSeq(slices.Collect(maps.Keys(beneath)), maps.Keys(above))
}

// opened returns the block device at path, or those that a character device there commands.
func (g guard) opened(path string) []blockdev.Number {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return nil
	}
	number := blockdev.Number{Major: unix.Major(stat.Rdev), Minor: unix.Minor(stat.Rdev)}
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFBLK:
		return []blockdev.Number{number}
	case unix.S_IFCHR:
		return g.behind(number)
	}
	return nil
}

// ascend adds a block device, its partitions, and all that is stacked on them.
func (g guard) ascend(number blockdev.Number, found map[blockdev.Number]bool) {
	dir, err := filepath.EvalSymlinks(filepath.Join(g.Sys, "dev/block", number.String()))
	if err != nil || found[number] {
		return
	}
	found[number] = true
	above := append(numbersIn(fswatch.Literal(dir)+"/*"), numbersIn(fswatch.Literal(dir)+"/holders/*")...)
	loops, _ := g.LoopsOver(map[blockdev.Number]bool{number: true})
	for _, loop := range loops {
		above = append(above, numbersIn(fswatch.Literal(filepath.Join(g.Sys, "class/block", loop)))...)
	}
	for _, other := range above {
		g.ascend(other, found)
	}
}

// descend adds a block device, and all that it is made of.
func (g guard) descend(number blockdev.Number, found map[blockdev.Number]bool) {
	if found[number] {
		return
	}
	found[number] = true
	dir, err := filepath.EvalSymlinks(filepath.Join(g.Sys, "dev/block", number.String()))
	if err != nil {
		return
	}
	beneath := numbersIn(fswatch.Literal(dir) + "/slaves/*")
	if attribute(dir, "partition") != "" {
		beneath = append(beneath, numbersIn(fswatch.Literal(filepath.Dir(dir)))...)
	}
	if backing, isDevice := g.BackingDevice(filepath.Base(dir)); isDevice {
		beneath = append(beneath, backing)
	}
	for _, other := range beneath {
		g.descend(other, found)
	}
}

// behind returns the disks that a character device commands: an NVMe
// controller's, a USB device's, or that of a SCSI or NVMe pass-through node.
func (g guard) behind(number blockdev.Number) []blockdev.Number {
	dir, err := filepath.EvalSymlinks(filepath.Join(g.Sys, "dev/char", number.String()))
	if err != nil {
		return nil
	}
	switch subsystem, _ := os.Readlink(filepath.Join(dir, "subsystem")); filepath.Base(subsystem) {
	case "usb":
	case "nvme":
		// With native multipathing, the namespaces hang off the controller's subsystem.
		shared, _ := filepath.Glob(fswatch.Literal(g.Sys) + "/class/nvme-subsystem/*/" + fswatch.Literal(filepath.Base(dir)))
		for _, link := range shared {
			if parent, err := filepath.EvalSymlinks(filepath.Dir(link)); err == nil {
				return append(g.disksUnder(dir), g.disksUnder(parent)...)
			}
		}
	case "scsi_generic", "bsg", "nvme-generic":
		if dir, err = filepath.EvalSymlinks(filepath.Join(dir, "device")); err != nil {
			return nil
		}
	default:
		return nil
	}
	return g.disksUnder(dir)
}

func (g guard) disksUnder(dir string) []blockdev.Number {
	links, _ := filepath.Glob(fswatch.Literal(g.Sys) + "/dev/block/*")
	var numbers []blockdev.Number
	for _, link := range links {
		if target, err := filepath.EvalSymlinks(link); err == nil && files.Within(target, dir) {
			numbers = append(numbers, numbersIn(fswatch.Literal(target))...)
		}
	}
	return numbers
}

// numbersIn returns the numbers of the sysfs directories that match a glob and are devices.
func numbersIn(glob string) []blockdev.Number {
	dirs, _ := filepath.Glob(glob)
	var numbers []blockdev.Number
	for _, dir := range dirs {
		// Only block devices have a size; a disk's "device" link may lead to another kind.
		if number, err := blockdev.ParseNumber(attribute(dir, "dev")); err == nil && attribute(dir, "size") != "" {
			numbers = append(numbers, number)
		}
	}
	return numbers
}
