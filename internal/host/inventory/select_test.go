package inventory_test

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed/sysfstree"
)

func mixedMachine(t *testing.T) *inventory.Snapshot {
	tree := sysfstree.New(t)
	tree.NVMe(spec{Name: "nvme0n1", WWID: "eui.1", Model: "Fast 1/2", Serial: "N1", Bytes: 500 << 30})
	tree.NVMeSubsystem(spec{Name: "nvme9n1", WWID: "uuid.2", Model: "Fast 1/2", Bytes: 500 << 30}, "tcp")
	tree.SAS(spec{Name: "sda", WWID: "naa.50001", Serial: "Z1", Rotational: true, Bytes: 8 << 40})
	tree.Partition("sda", "sda1", 1)
	tree.SAS(spec{Name: "sdb", WWID: "naa.50002", Serial: "Z2"})
	tree.Loop(spec{Name: "loop0"}, "/srv/my disk.img", 0)
	tree.Link("sda", "disk/by-id/wwn-0x50001")
	tree.Link("sda1", "disk/by-id/wwn-0x50001-part1")
	tree.Link("sdb", "disk/by-id/wwn-0x50002")
	must(t, os.Remove(tree.Dev+"/sdb")) // as in a container with a static /dev
	return scan(t, inventory.New(options(tree)))
}

func TestSelectors(t *testing.T) {
	type selector = v1alpha1.DiskSelector
	size := func(text string) *resource.Quantity { return new(resource.MustParse(text)) }
	paths := func(patterns ...string) selector { return selector{Paths: patterns} }
	snapshot := mixedMachine(t)
	for name, c := range map[string]struct {
		selector selector
		want     []string
	}{
		"empty matches nothing":           {selector{AllowUnrecognizedData: true}, nil},
		"only local drives without paths": {selector{MinSize: size("1")}, []string{"nvme0n1", "sda", "sdb"}},
		"type":                            {selector{Type: v1alpha1.DiskHDD}, []string{"sda"}},
		"sizes are inclusive":             {selector{MinSize: size("500Gi"), MaxSize: size("500Gi")}, []string{"nvme0n1"}},
		"a model with a slash":            {selector{Model: "Fast*"}, []string{"nvme0n1"}},
		"serial":                          {selector{Serial: "Z?"}, []string{"sda", "sdb"}},
		"every field must match":          {selector{Paths: []string{"/dev/sd?"}, Type: v1alpha1.DiskSSD}, []string{"sdb"}},
		"fabric and loop by path":         {paths("/dev/nvme9n1", "/dev/loop*"), []string{"nvme9n1", "loop0"}},
		"a disk named twice":              {paths("/dev/sda", "/dev/disk/by-id/wwn-0x50001"), []string{"sda"}},
		"a disk's glob spares partitions": {paths("/dev/disk/by-id/wwn-0x5000*"), []string{"sda", "sdb"}},
		"a partition's own glob":          {paths("/dev/disk/by-id/*-part1"), []string{"sda1"}},
		"a disk with no node":             {paths("/dev/disk/by-id/wwn-0x50002"), []string{"sdb"}},
		"malformed or absent":             {paths("/dev/[", "/dev/sdz", ""), nil},
	} {
		t.Run(name, func(t *testing.T) { wantNames(t, snapshot.Select(c.selector), c.want...) })
	}
}

func TestADiskIsFoundByAnyOfItsNames(t *testing.T) {
	snapshot := mixedMachine(t)
	const id model.DiskID = "wwid:naa.50001"
	for _, name := range []string{"/dev/sda", "/dev/disk/by-id/wwn-0x50001", string(id), id.Short()} {
		if d, err := snapshot.Lookup(name); err != nil || d.ID != id {
			t.Errorf("%s is %q: %v", name, d.ID, err)
		}
	}
	_, err := snapshot.Find("loop:/srv/my%20disk.img")
	must(t, err)
	if _, err := snapshot.Lookup("/dev/sdz"); !errors.Is(err, inventory.ErrNotFound) {
		t.Errorf("got %v", err)
	}
}

func BenchmarkScanAndSelect(b *testing.B) {
	for _, count := range []int{100, 1000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			tree := sysfstree.New(b)
			var selector v1alpha1.DiskSelector
			for i := range count {
				name, link := fmt.Sprint("sd", i), fmt.Sprint("disk/by-id/wwn-", i)
				tree.SAS(spec{Name: name, WWID: fmt.Sprint("naa.5", i), Serial: name, Port: i})
				tree.Link(name, link)
				selector.Paths = append(selector.Paths, "/dev/"+link)
			}
			inv := inventory.New(options(tree))
			for b.Loop() {
				if got := len(scan(b, inv).Select(selector)); got != count {
					b.Fatalf("selected %d disks", got)
				}
			}
		})
	}
}
