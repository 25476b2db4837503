package inventory_test

import (
	"context"
	"os"
	"slices"
	"testing"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/testbed/sysfstree"
)

const mib = 1 << 20

type spec = sysfstree.Disk

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// options are for a tree whose disks are all blank.
func options(tree *sysfstree.Tree) inventory.Options {
	return inventory.Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc, Inspect: func(context.Context, inventory.Disk) inventory.Verdict {
		return inventory.Verdict{State: inventory.Free}
	}}
}

func scan(t testing.TB, inv *inventory.Inventory) *inventory.Snapshot {
	t.Helper()
	snapshot, err := inv.Scan()
	must(t, err)
	return snapshot
}

func lookup(t testing.TB, inv *inventory.Inventory, name string) inventory.Disk {
	t.Helper()
	d, err := scan(t, inv).Lookup(name)
	must(t, err)
	return d
}

func wantNames(t testing.TB, disks []inventory.Disk, want ...string) {
	t.Helper()
	var got []string
	for _, d := range disks {
		got = append(got, d.Name)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got disks %v, want %v", got, want)
	}
}

func writeAt(t testing.TB, path string, offset int64, data []byte) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	must(t, err)
	defer file.Close()
	_, err = file.WriteAt(data, offset)
	must(t, err)
	must(t, file.Sync())
}
