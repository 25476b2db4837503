package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

const (
	creationFactor = 1.25
	rawFactor      = 0.98
	fileFactor     = 0.8
	crowd          = 500
	groupBytes     = 10 * units.Gi
)

func file(r *rig) {
	r.open(v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: filepath.Join(r.dir, "pool")}})
	r.creation("file", creationFactor, func() string {
		image := r.newPath()
		r.run("fallocate", "--length", fmt.Sprint(volumeBytes), image)
		return r.attach(image)
	})
	r.speed("file", fileFactor, filepath.Join(r.volume(placement.Ext4), "data"), r.newPath())
}

// wholePool gives berth a Pool of new disks, and returns a source of as many others.
func wholePool(r *rig) (next func() string) {
	var disks []string
	for range 2*rounds + 1 {
		disks = append(disks, r.newDisk(volumeBytes))
	}
	r.open(v1alpha1.PoolSpec{Disks: &v1alpha1.DiskSelector{Paths: disks[rounds:]}, Whole: &v1alpha1.WholePool{}})
	return func() (disk string) {
		disk, disks = disks[0], disks[1:]
		return disk
	}
}

func whole(r *rig) {
	r.creation("whole", creationFactor, wholePool(r))
	volume := r.volume("")
	r.speed("whole", rawFactor, volume, r.twin(volume, 0))
}

// wholeProbed's recipe by hand first makes sure that the disk is blank, as berth does.
func wholeProbed(r *rig) {
	next := wholePool(r)
	r.creation("whole, probed by hand too", creationFactor, func() string {
		disk := next()
		r.run("wipefs", "--no-act", disk)
		for _, offset := range []int64{0, volumeBytes - units.Mi} {
			r.run("cmp", fmt.Sprint("--bytes=", units.Mi), fmt.Sprintf("--ignore-initial=%d:0", offset), disk, "/dev/zero")
		}
		return disk
	})
}

// group is a volume group that berth has made, and in which volumes are also made by hand.
type group struct {
	*rig
	spec       v1alpha1.PoolSpec
	disk, name string
}

func newGroup(r *rig, spec v1alpha1.LVMPool) group {
	g := group{rig: r, disk: r.newDisk(groupBytes)}
	g.spec = v1alpha1.PoolSpec{Disks: &v1alpha1.DiskSelector{Paths: []string{g.disk}}, LVM: &spec}
	r.open(g.spec)
	g.name = r.run(g.lvm("vgs", "--noheadings", "--options", "vg_name")...)
	r.later(g.lvm("vgchange", "--activate", "n")...)
	return g
}

// lvm is told no more than that the guest runs neither udev nor dmeventd.
func (g group) lvm(command string, args ...string) []string {
	return slices.Concat([]string{"lvm", command, "--devices", g.disk, "--config", "activation { udev_sync=0 udev_rules=0 monitoring=0 }"}, args)
}

func (g group) lvcreate(args ...string) string {
	name := filepath.Base(g.newPath())
	g.run(g.lvm("lvcreate", append(args, "--yes", "--name", name, g.name)...)...)
	return filepath.Join("/dev", g.name, name)
}

// offset returns where on the disk a linear volume begins.
func (g group) offset(volume string) int64 {
	var length, sector int64
	var disk string
	if table := g.run("dmsetup", "table", volume); g.err == nil {
		_, g.err = fmt.Sscanf(table, "0 %d linear %s %d", &length, &disk, &sector)
	}
	return sector * 512
}

func thick(r *rig) {
	g := newGroup(r, v1alpha1.LVMPool{})
	byHand := func() string { return g.lvcreate("--size", fmt.Sprint(volumeBytes, "b")) }
	r.creation("thick", creationFactor, byHand)
	volume := r.volume("")
	r.speed("thick", rawFactor, volume, r.twin(g.disk, g.offset(volume)))
	g.populate()
	r.creation(fmt.Sprintf("thick beside %d", crowd), 1, byHand)
}

func thin(r *rig) {
	g := newGroup(r, v1alpha1.LVMPool{Thin: &v1alpha1.ThinProvisioning{}})
	g.lvcreate("--type", "thin-pool", "--size", "2g")
	pool := fmt.Sprint("v", r.serial)
	r.volume("") // Each side has its thin pool before it is timed.
	r.creation("thin", creationFactor, func() string { return g.lvcreate("--virtualsize", fmt.Sprint(volumeBytes, "b"), "--thinpool", pool) })
}

// populate writes a crowd of inactive volumes into the group's metadata, which
// takes one run of lvm and not hundreds. berth then finds them by their tags.
func (g group) populate() {
	backup := g.newPath()
	g.run(g.lvm("vgcfgbackup", "--file", backup, g.name)...)
	text, err := os.ReadFile(backup)
	const section = "logical_volumes {\n"
	var volumes strings.Builder
	for i := range crowd {
		fmt.Fprintf(&volumes, `berth-pvc-%036[1]d {
			id = "%032[1]d" status = ["READ", "WRITE", "VISIBLE"] segment_count = 1
			tags = ["berth.volume=pvc-%036[1]d", "berth.pool=p", "berth.class=fast", "berth.namespace=default", "berth.claim=data-%[1]d"]
			segment1 { start_extent = 0 extent_count = 1 type = "striped" stripe_count = 1 stripes = ["pv0", %[2]d] }
		}
		`, i, 2000+i)
	}
	g.err = errors.Join(g.err, err, os.WriteFile(backup, []byte(strings.Replace(string(text), section, section+volumes.String(), 1)), 0o600))
	g.run(g.lvm("vgcfgrestore", "--yes", "--file", backup, g.name)...)
	if g.open(g.spec); g.err == nil && len(g.core.View().VolumeNames()) < crowd {
		g.err = errors.New("berth has not found the crowd")
	}
}
