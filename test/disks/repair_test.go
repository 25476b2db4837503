package disks_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// keeper has one claim on a whole disk of the Pool raw, and one in the default file pool.
var keeper = claimant + `---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: logs}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 8Mi}}}
` + tenant("db", "") + `      volumeMounts: [{name: data, mountPath: /data}, {name: logs, mountPath: /logs}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: logs, persistentVolumeClaim: {claimName: logs}}]
`

func repair(t *testing.T, b *berthnode.Berth, status int, said ...string) {
	t.Helper()
	result := b.Run("", "check", "--repair")
	ends(t, result, status)
	contains(t, result.Stdout+result.Stderr, said...)
}

func TestRepairFindsEveryVolumeAgainAndDeletesNothing(t *testing.T) {
	disk, b := testbed.NewDisk(t, diskBytes), berthnode.New(t).Start()
	manifests := pool("raw", "Wipe", disk) + keeper
	b.Apply(manifests)
	b.Shell("db", "echo rows >/data/f; echo lines >/logs/f; sync")
	repair(t, b, 1, "stop it first")
	b.Stop()
	repair(t, b, 0, "agree")
	state, ledger := filepath.Join(b.Root, "storage"), filepath.Join(b.Root, "storage", "ledger.db")
	found := []string{"ledger: rebuilt", `found again in pool "raw", for default/data`, `found again in pool "default", for default/logs`, "kept for volume"}

	sound := read(t, ledger)
	postdate(t, ledger)
	repair(t, b, 1, "nothing was changed", "newer berth")

	torn := sound[:len(sound)/5]
	write(t, ledger, string(torn))
	stray := write(t, filepath.Join(b.Root, "pool", "unknown.img"), "someone's")
	ends(t, b.Run("", "check"), 1, "is corrupt", "berth check --repair")
	repair(t, b, 1, append(found, "is kept as "+ledger+".corrupt-", stray+" is left alone")...)
	if kept, _ := filepath.Glob(ledger + ".corrupt-*"); len(kept) != 1 || !bytes.Equal(read(t, kept[0]), torn) || string(read(t, stray)) != "someone's" {
		t.Errorf("the corrupt ledger is kept as %v", kept)
	}

	if err := errors.Join(os.Remove(stray), os.RemoveAll(state)); err != nil {
		t.Fatal(err)
	}
	repair(t, b, 0, append(found, "put the stored Pools in force again", "agree")...)

	if err := errors.Join(os.Remove(ledger), os.Remove(filepath.Join(b.Root, "objects.db"))); err != nil {
		t.Fatal(err)
	}
	repair(t, b, 0, found...)
	b.Start().Apply(manifests)
	if got := strings.Fields(b.Shell("db", "cat /data/f /logs/f")); strings.Join(got, " ") != "rows lines" {
		t.Errorf("the volumes hold %q", got)
	}
}

func TestRepairSetsAsideADiskWhoseOwnerNothingProves(t *testing.T) {
	disk, b := testbed.NewDisk(t, diskBytes), berthnode.New(t)
	startAgent(b, t.TempDir(), "--pools", write(t, filepath.Join(t.TempDir(), "pool.yaml"), pool("raw", "Wipe", disk))).Stop()
	mirror := write(t, filepath.Join(b.Root, "owners.json"), "{")
	write(t, filepath.Join(b.Root, "storage", "ledger.db"), "rubbish")
	repair(t, b, 1, "is kept as "+mirror+".corrupt-", "set aside, untouched")
	if d := describe(b, disk); d.State != model.DiskSetAside {
		t.Errorf("the disk is %+v", d)
	}
	b.Must("disk", "wipe", disk.Path, "--yes")
	ends(t, b.Run("", "check", "--repair", "--root", filepath.Join(b.Root, "typo")), 2, "no root to repair")
}
