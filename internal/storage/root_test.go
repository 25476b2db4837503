//go:build root

package storage_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// at returns a node that is not open yet, whose root is a new path.
func at(t *testing.T) *node {
	n := &node{t: t, dir: t.TempDir()}
	n.config = configIn(n.dir)
	t.Cleanup(n.close)
	return n
}

// holding returns a closed node whose Pool has one raw volume, v, with data.
// A relative directory is under its root.
func holding(t *testing.T, directory string) *node {
	n := at(t)
	if !filepath.IsAbs(directory) {
		directory = filepath.Join(n.config.Root, directory)
	}
	n.open()
	n.setPools(filePool("p", directory, ""))
	must(n.Volumes.Create(t.Context(), claimFor("v", "first")))
	scribble(t, filepath.Join(directory, "v.img"))
	n.close()
	return n
}

func claimFor(name, claim string) placement.Demand {
	return placement.Demand{Name: name, Pool: "p", Bytes: diskBytes, ClaimNamespace: claim, ClaimName: claim}
}

func (n *node) copyRoot() *node {
	twin := at(n.t)
	testbed.Command(n.t, "cp", "-a", n.config.Root, twin.config.Root)
	return twin
}

func (n *node) moveRoot() *node {
	moved := at(n.t)
	check(n.t, os.Rename(n.config.Root, moved.config.Root))
	return moved
}

// dropIdentity leaves a root and a pool's directory with only the files that release 0.1.0 wrote.
func (n *node) dropIdentity(directory string) {
	for _, path := range []string{n.config.Root + "/storage/root.json", n.config.Root + "/storage/directories.json", directory + "/.berth-pool"} {
		check(n.t, os.RemoveAll(path))
	}
}

// eachAge runs a test on a root that has an identity, and on one that has none.
func eachAge(t *testing.T, directory func(*testing.T) string, test func(t *testing.T, n *node, directory string)) {
	for _, age := range []string{"identified", "unidentified"} {
		t.Run(age, func(t *testing.T) {
			dir := directory(t)
			n := holding(t, dir)
			if !filepath.IsAbs(dir) {
				dir = filepath.Join(n.config.Root, dir)
			}
			if age == "unidentified" {
				n.dropIdentity(dir)
			}
			test(t, n, dir)
		})
	}
}

func underRoot(*testing.T) string { return "pool" }

func (n *node) stageRaw() error {
	lease := must(n.Volumes.Lock(n.t.Context(), "v"))
	defer lease.Unlock()
	return lease.Stage(n.t.Context(), volumes.Staging{})
}

func (n *node) unstageRaw() {
	lease := must(n.Volumes.Lock(n.t.Context(), "v"))
	defer lease.Unlock()
	check(n.t, lease.Detach(n.t.Context()))
}

// wantReadable reads v through its block device.
func (n *node) wantReadable() {
	n.t.Helper()
	check(n.t, n.stageRaw())
	defer n.unstageRaw()
	lease := must(n.Volumes.Lock(n.t.Context(), "v"))
	defer lease.Unlock()
	wantData(n.t, must(lease.Device()).Path)
}

// wantUnusable expects that nothing can be done with v, nor made beside it.
func (n *node) wantUnusable() {
	n.t.Helper()
	wantError(n.t, n.stageRaw(), model.ErrMissing)
	if _, err := n.Volumes.Expand(n.t.Context(), "v", 2*diskBytes, 0); err == nil {
		n.t.Error("the volume has grown")
	}
	if _, err := n.Volumes.Snapshot(n.t.Context(), model.SnapshotRequest{Name: "copy", Source: "v"}); err == nil {
		n.t.Error("the volume was copied")
	}
}

func TestACopiedRootUsesItsOwnVolumes(t *testing.T) {
	eachAge(t, underRoot, func(t *testing.T, n *node, directory string) {
		twin := n.copyRoot()
		check(t, os.Remove(twin.config.Root+"/pool/v.json"))
		twin.wantFinding(twin.config.Root + "/pool/v.json")
		must(storage.Repair(t.Context(), twin.config, nil))
		twin.wantSound()
		twin.open()
		twin.wantReadable()
		check(t, twin.Volumes.Delete(t.Context(), "v"))
		must(twin.Volumes.Create(t.Context(), claimFor("new", "second")))
		if ours, theirs := filesIn(twin.config.Root+"/pool"), filesIn(directory); len(ours) != 2 || len(theirs) != 2 {
			t.Errorf("the copy has %v, and the original %v", ours, theirs)
		}
		n.open()
		n.wantReadable()
		n.wantSound()
	})
}

func TestAMovedRootKeepsItsVolumes(t *testing.T) {
	for name, directory := range map[string]func(*testing.T) string{"under it": underRoot, "outside it": (*testing.T).TempDir} {
		t.Run(name, func(t *testing.T) {
			eachAge(t, directory, func(t *testing.T, n *node, _ string) {
				moved := n.moveRoot()
				moved.wantSound()
				for range 2 {
					moved.open()
					moved.wantReadable()
					moved.close()
				}
				moved.wantSound()
				if _, err := os.Stat(n.config.Root); err == nil {
					t.Error("something was made at the old path")
				}
			})
		})
	}
}

func TestACopyLeavesAnOutsideDirectoryToItsOriginal(t *testing.T) {
	eachAge(t, (*testing.T).TempDir, func(t *testing.T, n *node, directory string) {
		twin := n.copyRoot()
		twin.wantFinding("not this root's")
		twin.open()
		twin.wantUnusable()
		_, err := twin.Volumes.Create(t.Context(), claimFor("new", "second"))
		wantMisfit(t, err)

		n.open()
		check(t, n.stageRaw())
		twin.unstageRaw()
		if loops := testbed.LoopsUnder(directory); len(loops) != 1 {
			t.Errorf("the original is left with the devices %v", loops)
		}
		n.unstageRaw()
		n.close()

		// The original only seems lost.
		moved := n.moveRoot()
		twin.setPools(twin.Pools()...)
		check(t, twin.Volumes.Delete(t.Context(), "v"))
		moved.open()
		moved.wantReadable()
		moved.wantSound()
	})
}

func TestACopyLeavesAloneADirectoryThatItsRootLinksTo(t *testing.T) {
	n, directory := holding(t, "pool"), filepath.Join(t.TempDir(), "pool")
	check(t, os.Rename(n.config.Root+"/pool", directory))
	check(t, os.Symlink(directory, n.config.Root+"/pool"))
	twin := n.copyRoot()
	twin.open()
	twin.wantUnusable()
	check(t, twin.Volumes.Delete(t.Context(), "v"))
	n.open()
	n.wantReadable()
}

func TestTwoRootsNeverShareADirectory(t *testing.T) {
	directory := t.TempDir()
	first, second := holding(t, directory), at(t)
	pools := []v1alpha1.Pool{filePool("p", directory, "")}
	second.open()
	second.setPools(pools...)
	_, err := second.Volumes.Create(t.Context(), claimFor("new", "second"))
	if wantMisfit(t, err); len(second.View().VolumeNames()) > 0 {
		t.Errorf("the second root has %v", second.View().VolumeNames())
	}
	second.wantFinding(first.config.Root)

	first.open()
	check(t, first.Volumes.Delete(t.Context(), "v"))
	first.setPools()
	second.setPools(pools...)
	must(second.Volumes.Create(t.Context(), claimFor("new", "second")))
	second.wantSound()
}

func TestALostRootsDirectoryPassesToTheNextUnlessAnotherNodeHasIt(t *testing.T) {
	directory := t.TempDir()
	n := holding(t, directory)
	n.config.NodeID = "a"
	n.open()
	n.close()
	check(t, os.RemoveAll(n.config.Root))

	// It sees no other node's root, as in a container.
	other := at(t)
	other.config.NodeID = "b"
	other.open()
	other.setPools(filePool("p", directory, ""))
	_, err := other.Volumes.Get("v")
	wantError(t, err, model.ErrNotFound)

	next := at(t)
	next.config.NodeID = "a"
	next.open()
	next.setPools(filePool("p", directory, ""))
	next.wantReadable()
	next.wantSound()
}

// restoreRoot puts a closed backup in the place of the node's root, and opens that.
func (n *node) restoreRoot(backup *node) {
	n.close()
	check(n.t, os.RemoveAll(n.config.Root))
	check(n.t, os.Rename(backup.config.Root, n.config.Root))
	n.open()
}

func TestAnOlderRootLeavesAloneAnotherVolumeOfTheSameName(t *testing.T) {
	for _, claim := range []string{"first", "second"} {
		t.Run(claim, func(t *testing.T) {
			directory := t.TempDir()
			n := holding(t, directory)
			backup := n.copyRoot()
			n.open()
			check(t, n.Volumes.Delete(t.Context(), "v"))
			must(n.Volumes.Create(t.Context(), claimFor("v", claim)))
			scribble(t, directory+"/v.img")
			n.restoreRoot(backup)

			n.wantUnusable()
			n.wantFinding("another volume or claim")
			check(t, n.Volumes.Delete(t.Context(), "v"))
			n.setPools(n.Pools()...)
			n.wantReadable()
			if v := must(n.Volumes.Get("v")); v.ClaimName != claim {
				t.Errorf("the volume is %+v", v)
			}
			n.wantSound()
		})
	}
}

func TestAnOlderRootLearnsThatAVolumeHasGrown(t *testing.T) {
	n := holding(t, t.TempDir())
	backup := n.copyRoot()
	n.open()
	must(n.Volumes.Expand(t.Context(), "v", 2*diskBytes, 0))
	n.restoreRoot(backup)
	if v := must(n.Volumes.Get("v")); v.SizeBytes != 2*diskBytes {
		t.Errorf("the volume is %+v", v)
	}
	n.wantReadable()
	n.wantSound()
}

func TestADamagedFileIsReportedAndRepairedAndKeepsNobodyFromAVolume(t *testing.T) {
	damages := map[string]func([]byte) []byte{
		"emptied":   func([]byte) []byte { return nil },
		"cut short": func(text []byte) []byte { return text[:len(text)/2] },
		"garbled":   func(text []byte) []byte { slices.Reverse(text); return text },
	}
	for _, name := range []string{"pool/v.json", "pool/.berth-pool", "storage/pools.json", "storage/failing.json", "storage/root.json", "storage/directories.json"} {
		for how, damage := range damages {
			t.Run(filepath.Base(name)+" "+how, func(t *testing.T) {
				n := holding(t, "pool")
				check(t, os.WriteFile(n.config.Root+"/storage/failing.json", []byte(`{"wwid:naa.5": {"smart": "it is worn out"}}`), 0o600))
				path := filepath.Join(n.config.Root, name)
				damaged := damage(must(os.ReadFile(path)))
				check(t, os.WriteFile(path, damaged, 0o600))
				n.wantFinding(path)
				pools := []v1alpha1.Pool{filePool("p", n.config.Root+"/pool", "")}
				if repairs := must(storage.Repair(t.Context(), n.config, pools)); len(repairs) == 0 {
					t.Error("the repair says nothing")
				}
				n.wantSound()

				check(t, os.WriteFile(path, damaged, 0o600))
				n.open()
				n.wantReadable()
				n.setPools(pools...)
				n.wantSound()

				check(t, os.WriteFile(path, damaged, 0o600))
				n.wantReadable()
				n.run()
				n.awaitSound()
			})
		}
	}
}
