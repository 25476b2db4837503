package disks_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.etcd.io/bbolt"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/stubkubelet"
)

const rawResource = v1alpha1.DiskResourcePrefix + "raw"

func TestAnAgentNeedsNoAPIServerAndWaitsForItsKubelet(t *testing.T) {
	plugins := t.TempDir()
	b := startAgent(berthnode.New(t), t.TempDir(), "--plugin-directory", plugins, "--fuse", "3", "--config", example("device/devices.yaml"))
	kubelet := stubkubelet.Start(t, plugins)
	kubelet.Await(v1alpha1.FuseResource, 3, 0)
	kubelet.Await("example.com/random", 10, 0)

	ends(t, b.Run("", "agent", "--kubelet-dir", t.TempDir()), 1, "another berth runs there")
	ends(t, b.Run("", "node", "--network", "none"), 1, "another berth runs there")
	contains(t, b.Run("", "who").Stderr, "not the whole list")
	kubelet.Await(v1alpha1.FuseResource, 3, 0)
}

func TestAnAgentFollowsItsPoolsAndKeepsThemThroughABadEdit(t *testing.T) {
	for name, watched := range map[string]string{"a file": "raw.yaml", "a directory": ""} {
		t.Run(name, func(t *testing.T) {
			one, two := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
			dir, pools := t.TempDir(), t.TempDir()
			file := write(t, filepath.Join(pools, "raw.yaml"), pool("raw", "Wipe", one))
			b := startAgent(berthnode.New(t), dir, "--pools", filepath.Join(pools, watched), "--node-labels", "tier=fast")
			kubelet := stubkubelet.Start(t, kubeletdir.Dir(dir).DevicePlugins())
			kubelet.Await(rawResource, 1, 0)

			write(t, file, pool("raw", "Shred", one, two))
			awaitText(t, b.Log, "Shred")
			if offered := kubelet.Healthy(rawResource); len(offered) != 1 {
				t.Errorf("after a bad edit the Pool offers %v", offered)
			}

			onTier := func(tier string) string {
				return strings.Replace(pool("raw", "Wipe", one, two), "spec:", "spec:\n  nodeSelector: {matchLabels: {tier: "+tier+"}}", 1)
			}
			if err := os.Rename(write(t, filepath.Join(pools, ".draft"), onTier("fast")), file); err != nil {
				t.Fatal(err)
			}
			kubelet.Await(rawResource, 2, 0)

			write(t, file, onTier("slow"))
			kubelet.AwaitGone(rawResource)
		})
	}
}

func TestARecordThatCannotBeTrustedStopsTheAgent(t *testing.T) {
	disk, dir := formatted(t), t.TempDir()
	before, b := read(t, disk.Path), berthnode.New(t)
	startAgent(b, dir, "--pools", write(t, filepath.Join(t.TempDir(), "pool.yaml"), pool("raw", "Wipe", disk))).Stop()
	ledger := filepath.Join(b.Root, "storage", "ledger.db")
	sound := read(t, ledger)
	for want, damage := range map[string]func(){
		"is corrupt":               func() { write(t, ledger, string(sound[:len(sound)/5])) },
		"written by a newer berth": func() { postdate(t, ledger) },
	} {
		damage()
		damaged := read(t, ledger)
		ends(t, b.Run("", "agent", "--kubelet-dir", dir), 1, ledger, want)
		ends(t, b.Run("", "disk", "wipe", disk.Path, "--yes"), 1, ledger, want)
		if !bytes.Equal(damaged, read(t, ledger)) || !bytes.Equal(before, read(t, disk.Path)) {
			t.Errorf("something was written, though the ledger %s", want)
		}
		write(t, ledger, string(sound))
	}
}

// postdate marks a ledger as the work of a later version.
func postdate(t *testing.T, path string) {
	t.Helper()
	db, err := bbolt.Open(path, 0o600, nil)
	if err != nil {
		t.Fatal(err)
	}
	err = db.Update(func(tx *bbolt.Tx) error {
		return tx.Bucket([]byte("meta")).Put([]byte("header"), []byte(`{"version": 99}`))
	})
	if err = errors.Join(err, db.Close()); err != nil {
		t.Fatal(err)
	}
}
