// Package sysfstree builds directories that look like /sys and /dev on machines
// with disks that a test cannot have. Its device nodes are empty regular files,
// so nothing in a tree leads to a real device unless [Tree.Back] is told to.
package sysfstree

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Tree is one machine. Its methods fail the test on error, and take kernel
// names such as "sda". A scan that runs meanwhile never sees half a device.
type Tree struct {
	// Sys, Dev and Proc stand for /sys, /dev and /proc.
	Sys, Dev, Proc string

	t       testing.TB
	counter int
	dirs    map[string]string
}

// files maps paths to their contents, without the final newline.
type files map[string]string

// New returns a machine with no disks.
func New(t testing.TB) *Tree {
	root := t.TempDir()
	tree := &Tree{Sys: root + "/sys", Dev: root + "/dev", Proc: root + "/proc", t: t, dirs: map[string]string{}}
	for _, dir := range []string{tree.Sys + "/class/block", tree.Dev, tree.Proc} {
		tree.must(os.MkdirAll(dir, 0o755))
	}
	return tree
}

// Attribute returns the path of a device's file, such as "size" or "device/wwid".
func (tree *Tree) Attribute(name, attribute string) string {
	return filepath.Join(tree.dirs[name], attribute)
}

// Set replaces one of a device's files.
func (tree *Tree) Set(name, attribute, value string) {
	path := tree.Attribute(name, attribute)
	tree.write(filepath.Dir(path), files{".new": value})
	tree.must(os.Rename(filepath.Dir(path)+"/.new", path))
}

// Link makes one of udev's links, such as "disk/by-id/wwn-0x5000c500a1b2c3d4".
func (tree *Tree) Link(name, link string) {
	tree.link(filepath.Join(tree.Dev, link), filepath.Join(tree.Dev, name))
}

// Back puts a real block device behind a disk of the tree.
func (tree *Tree) Back(name, device string) {
	for _, attribute := range []string{"dev", "diskseq", "size"} {
		value, err := os.ReadFile(filepath.Join("/sys/class/block", filepath.Base(device), attribute))
		tree.must(err)
		tree.Set(name, attribute, strings.TrimSpace(string(value)))
	}
	tree.must(os.Remove(filepath.Join(tree.Dev, name)))
	tree.must(os.Symlink(device, filepath.Join(tree.Dev, name)))
}

// Multipathd makes it look as if that daemon runs.
func (tree *Tree) Multipathd() { tree.write(tree.Proc+"/1/root/run", files{"multipathd.pid": "2"}) }

// Udev gives a device the entry of one that udev first saw that long ago, with properties such as "A=1".
func (tree *Tree) Udev(name string, age time.Duration, properties ...string) {
	number, err := os.ReadFile(tree.Attribute(name, "dev"))
	tree.must(err)
	var now unix.Timespec
	tree.must(unix.ClockGettime(unix.CLOCK_MONOTONIC, &now))
	entry := append([]string{fmt.Sprint("I:", (time.Duration(now.Nano()) - age).Microseconds())}, properties...)
	tree.write(tree.Proc+"/1/root/run/udev/data", files{"b" + strings.TrimSpace(string(number)): strings.Join(entry, "\nE:")})
}

// Remove unplugs a device that nothing is stacked on.
func (tree *Tree) Remove(name string) {
	tree.must(os.Remove(filepath.Join(tree.Sys, "class/block", name)))
	tree.must(os.Remove(filepath.Join(tree.Dev, name)))
	tree.must(os.RemoveAll(tree.dirs[name]))
	delete(tree.dirs, name)
}

// Partition adds a partition of 1 MiB, which starts that many MiB into the disk.
func (tree *Tree) Partition(disk, name string, number int) {
	tree.publish(tree.Attribute(disk, name), files{
		"partition": strconv.Itoa(number), "start": strconv.Itoa(number * 2048), "size": "2048",
	})
}

// Mapper stacks a device-mapper device on others, with the size of the first.
// The uuid of a multipath map starts with "mpath-", and LVM's with "LVM-".
func (tree *Tree) Mapper(name, mapName, uuid string, slaves ...string) {
	tree.stack(name, files{"dm/name": mapName, "dm/uuid": uuid}, slaves)
	tree.Link(name, "mapper/"+mapName)
}

// Array stacks an md mirror on other devices.
func (tree *Tree) Array(name, uuid string, slaves ...string) {
	tree.stack(name, files{"md/uuid": uuid}, slaves)
}

// Virtual adds a device that has no hardware, such as "nbd0" or "zram0".
func (tree *Tree) Virtual(d Disk) { tree.disk(tree.virtualDir(d.Name), "", d, nil) }

// Loop adds a loop device that starts at an offset in its file.
func (tree *Tree) Loop(d Disk, file string, offset int) {
	tree.disk(tree.virtualDir(d.Name), "", d, files{"loop/backing_file": file, "loop/offset": strconv.Itoa(offset), "loop/sizelimit": "0"})
}

func (tree *Tree) virtualDir(name string) string { return tree.Sys + "/devices/virtual/block/" + name }

func (tree *Tree) stack(name string, own files, slaves []string) {
	dir := tree.virtualDir(name)
	for i, slave := range slaves {
		tree.link(dir+"/slaves/"+slave, tree.dirs[slave])
		tree.link(tree.Attribute(slave, "holders/"+name), dir)
		if i == 0 {
			size, err := os.ReadFile(tree.Attribute(slave, "size"))
			tree.must(err)
			own["size"] = string(size[:len(size)-1])
		}
	}
	tree.disk(dir, "", Disk{Name: name}, own)
}

// publish adds the files that every block device has, and then shows it.
func (tree *Tree) publish(dir string, own files) {
	const experimentalMajor = 240
	name := filepath.Base(dir)
	tree.write(dir, files{"dev": fmt.Sprintf("%d:%d", experimentalMajor, tree.next()), "ro": "0", "stat": "0 0 0 0 0 0 0 0 0 0 0"})
	tree.write(dir, own)
	tree.must(os.MkdirAll(dir+"/holders", 0o755))
	tree.must(os.WriteFile(filepath.Join(tree.Dev, name), nil, 0o600))
	tree.dirs[name] = dir
	tree.link(filepath.Join(tree.Sys, "class/block", name), dir)
}

// next returns a number that the kernel would give out in order of discovery.
func (tree *Tree) next() int {
	tree.counter++
	return tree.counter
}

func (tree *Tree) write(dir string, contents files) {
	for name, text := range contents {
		path := filepath.Join(dir, name)
		tree.must(os.MkdirAll(filepath.Dir(path), 0o755))
		tree.must(os.WriteFile(path, []byte(text+"\n"), 0o644))
	}
}

// link is relative, as the kernel's and udev's are.
func (tree *Tree) link(path, target string) {
	relative, err := filepath.Rel(filepath.Dir(path), target)
	tree.must(err)
	tree.must(os.MkdirAll(filepath.Dir(path), 0o755))
	tree.must(os.Symlink(relative, path))
}

func (tree *Tree) must(err error) {
	tree.t.Helper()
	if err != nil {
		tree.t.Fatal(err)
	}
}
