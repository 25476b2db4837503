//go:build root

package storage_test

import (
	"context"
	"strings"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed/sysfstree"
)

func TestAPoolSaysWhyItPassesOverANetworkDiskAndItsHolderKeepsIt(t *testing.T) {
	tree := sysfstree.New(t)
	tree.NVMe(sysfstree.Disk{Name: "nvme1n1", Model: "Amazon Elastic Block Store", Serial: "vol1", Slot: 1})
	n := &node{t: t, dir: t.TempDir()}
	n.config = configIn(n.dir)
	n.config.Inventory = inventory.New(inventory.Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc, Inspect: func(context.Context, inventory.Disk) inventory.Verdict {
		return inventory.Verdict{State: inventory.Free}
	}})
	n.open()
	defer n.close()
	pool := wholePool("p", v1alpha1.AfterUseWipe)
	pool.Spec.Disks.Type = v1alpha1.DiskNVMe
	n.setPools(pool)
	disk := must(n.View().Disks(t.Context()))[0]
	warnings := strings.Join(n.View().PoolWarnings("p"), "\n")
	if disk.State != model.DiskFree || !strings.Contains(disk.Reason, `Pool "p" passes over it`) || !strings.Contains(warnings, "passes over "+disk.Path) {
		t.Fatalf("the disk is %s (%s), and the Pool warns %q", disk.State, disk.Reason, warnings)
	}

	pool.Spec.Disks.Serial = "vol1"
	n.setPools(pool)
	id := []model.DiskID{disk.ID}
	check(t, n.Pods.Reserve(t.Context(), plugin, "p", id))
	pool.Spec.Disks.Serial = ""
	n.setPools(pool)
	if offers := n.View().Offers(plugin); len(offers) != 1 || offers[0].Owner.Door != plugin {
		t.Errorf("the disk has left its door: %+v", offers)
	}
}
