package inventory

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
)

// device is one entry of /sys/class/block, before paths are merged into disks.
type device struct {
	Disk
	// below names the devices that it is made of.
	below []string
	// manyPorts says that a second device with this ID is a second path.
	manyPorts bool
	// offset is where a loop device starts in its backing file.
	offset int64
}

// reader reads devices for one scan, each once.
type reader struct {
	host   blockdev.Host
	class  string
	buffer []byte
	seen   map[string]*device // nil for what is no disk
}

func (inv *Inventory) newReader() *reader {
	return &reader{
		host:   inv.host,
		class:  filepath.Join(inv.host.Sys, "class/block"),
		buffer: make([]byte, 4096),
		seen:   map[string]*device{},
	}
}

// device returns false for what is no disk, or has gone.
func (r *reader) device(name string) (device, bool) {
	d, ok := r.seen[name]
	if !ok {
		r.seen[name] = nil // ends a cycle
		d = r.read(name)
		r.seen[name] = d
	}
	if d == nil {
		return device{}, false
	}
	return *d, true
}

func (r *reader) read(name string) *device {
	// Memory, optical and floppy drives, and the boot areas of eMMC.
	if slices.ContainsFunc([]string{"ram", "zram", "sr", "fd"}, func(prefix string) bool { return numbered(name, prefix) }) ||
		strings.HasPrefix(name, "mmcblk") && (strings.Contains(name, "boot") || strings.HasSuffix(name, "rpmb")) {
		return nil
	}
	dir := follow(r.class, name)
	if dir == "" {
		return nil
	}
	a := &attributes{buffer: r.buffer}
	size := a.count(dir, "size") * sysfsSector
	if size == 0 && a.err == nil {
		return nil
	}
	number, err := blockdev.ParseNumber(a.text(dir, "dev"))
	if err != nil || a.flag(dir, "hidden") {
		return nil
	}
	d := &device{}
	var ok bool
	if index := a.count(dir, "partition"); index > 0 {
		ok = r.readPartition(a, d, dir, index)
	} else {
		ok = r.readWhole(a, d, dir)
	}
	if !ok {
		return nil
	}
	// The kernel writes "!" for the slash in names such as cciss/c0d0.
	d.Name, d.Path, d.Number = name, filepath.Join(r.host.Dev, strings.ReplaceAll(name, "!", "/")), number
	d.SizeBytes, d.ReadOnly, d.Holders = size, a.flag(dir, "ro"), a.list(dir+"/holders")
	if a.err != nil {
		d.Fault = a.err.Error()
	}
	return d
}

func (r *reader) readPartition(a *attributes, d *device, dir string, index int64) bool {
	parent, ok := r.device(filepath.Base(filepath.Dir(dir)))
	*d = parent
	d.ID = model.DiskID(fmt.Sprintf("part:%d@%d:%s", index, a.count(dir, "start"), parent.ID))
	d.Kind, d.BackingFile, d.below = Partition, "", []string{parent.Name}
	d.Multipath, d.OtherPaths = false, nil
	return ok
}

func (r *reader) readWhole(a *attributes, d *device, dir string) bool {
	seq := a.count(dir, "diskseq")
	d.NUMANode, d.Type, d.Removable = model.NoNUMANode, v1alpha1.DiskSSD, a.flag(dir, "removable")
	if a.flag(dir, "queue/rotational") {
		d.Type = v1alpha1.DiskHDD
	}
	ok := true
	switch name := filepath.Base(dir); {
	case numbered(name, "loop"):
		ok = readLoop(a, d, dir)
	case numbered(name, "dm-"):
		ok = r.readMultipath(a, d, dir)
	case strings.HasPrefix(name, "md"):
		d.Kind, d.below = Array, a.list(dir+"/slaves")
		d.ID, d.Identity = firmwareID("slot:", name), BySlot
		if uuid := a.text(dir, "md/uuid"); meaningful(uuid) {
			d.ID, d.Identity = firmwareID("md:", uuid), ByArrayUUID
		}
	default:
		r.readDrive(a, d, dir)
	}
	if a.text(dir, "queue/zoned") == "host-managed" {
		d.Fault = "it is a host-managed zoned disk, which cannot be written at random"
	}
	d.Seq = uint64(seq)
	d.SectorBytes = cmp.Or(a.count(dir, "queue/logical_block_size"), sysfsSector)
	return ok
}

func readLoop(a *attributes, d *device, dir string) bool {
	file := strings.TrimSuffix(a.raw(dir, "loop/backing_file"), "\n")
	if file == "" {
		return false
	}
	// The ID outlives the file, so that a holder keeps its disk.
	if original, marked := strings.CutSuffix(file, " (deleted)"); marked {
		if _, err := os.Lstat(file); err != nil {
			file, d.Fault = original, "its backing file has been deleted"
		}
	}
	d.Kind, d.Identity, d.BackingFile, d.manyPorts = Loop, ByBackingFile, file, d.Fault == ""
	d.ID, d.offset = model.DiskID("loop:"+escape(file)), a.count(dir, "loop/offset")
	if limit := a.count(dir, "loop/sizelimit"); d.offset != 0 || limit != 0 {
		d.ID = model.DiskID(fmt.Sprintf("loop:%d+%d:%s", d.offset, limit, escape(file)))
	}
	return true
}

// readMultipath gives a map the identity of its paths, so that the disk is the
// same with multipathd and without. No other device-mapper device is a disk.
func (r *reader) readMultipath(a *attributes, d *device, dir string) bool {
	wwid, ok := strings.CutPrefix(a.text(dir, "dm/uuid"), "mpath-")
	if !ok {
		return false
	}
	// multipathd writes the SCSI designator's type as a digit.
	if rest, ok := strings.CutPrefix(wwid, "3"); ok {
		wwid = "naa." + rest
	} else if rest, ok := strings.CutPrefix(wwid, "2"); ok {
		wwid = "eui." + rest
	}
	var paths []device
	for _, name := range a.list(dir + "/slaves") {
		if path, ok := r.device(name); ok {
			paths = append(paths, path)
		}
	}
	d.Kind, d.Identity, d.Fault = Drive, BySlot, "it has no path left"
	if i := slices.IndexFunc(paths, func(path device) bool { return path.Fault == "" }); i >= 0 {
		*d = paths[i]
	}
	// A dead path may report no identity, and then only the map remembers it.
	if d.Identity == BySlot {
		d.ID, d.Identity = firmwareID("wwid:", wwid), ByWWID
	}
	d.Multipath, d.OtherPaths, d.Fabric = true, nil, len(paths) == 0
	for _, path := range paths {
		d.OtherPaths, d.Fabric = append(d.OtherPaths, path.Node), d.Fabric || path.Fabric
		if path.Fault == "" && path.Identity != BySlot && path.ID != d.ID {
			d.Ambiguous, d.Fault = true, "its paths lead to different disks: "+path.Path+" is "+string(path.ID)
		}
	}
	return true
}
