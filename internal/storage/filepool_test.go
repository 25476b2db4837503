//go:build root

package storage_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
)

// mountable is a filesystem of a test's own, which is mounted to begin with.
type mountable struct {
	t                     *testing.T
	device, point, fsType string
}

func newMountable(t *testing.T, fsType string) mountable {
	m := mountable{t, testbed.NewDisk(t, 256*units.Mi).Path, t.TempDir(), fsType}
	testbed.Command(t, "mkfs."+fsType, "-q", m.device)
	m.mount()
	t.Cleanup(func() { _ = unix.Unmount(m.point, 0) }) // The test may have left it unmounted.
	return m
}

func (m mountable) mount() { check(m.t, unix.Mount(m.device, m.point, m.fsType, 0, "")) }

// unmount leaves an empty directory where the pool's was, as a hostPath of the type DirectoryOrCreate does.
func (m mountable) unmount(directory string) {
	testbed.Eventually(m.t, func() error { return unix.Unmount(m.point, 0) })
	check(m.t, os.MkdirAll(directory, 0o755))
}

func (n *node) awaitSound() {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if found := n.findings(); len(found) > 0 {
			return fmt.Errorf("check finds %v", found)
		}
		return nil
	})
}

func TestNothingIsMadeUnderAMountPoint(t *testing.T) {
	for _, below := range []string{"", "berth"} {
		for _, empty := range []bool{false, true} {
			t.Run(fmt.Sprintf("below=%s,empty=%t", below, empty), func(t *testing.T) {
				m := newMountable(t, "ext4")
				directory := filepath.Join(m.point, below)
				n := holding(t, directory)
				if n.open(); empty {
					check(t, n.Volumes.Delete(t.Context(), "v"))
				}
				n.close()
				m.unmount(directory)
				n.open()
				n.setPools(n.Pools()...)
				_, err := n.Volumes.Create(t.Context(), claimFor("new", "second"))
				wantMisfit(t, err)
				if made := must(os.ReadDir(directory)); len(made) > 0 {
					t.Fatalf("%v were made under the mount point", made)
				}
				n.wantFinding("mount its filesystem")

				m.mount()
				must(n.Volumes.Create(t.Context(), claimFor("new", "second")))
				n.wantSound()
			})
		}
	}
}

func TestAPoolWhoseFilesystemIsGoneForGoodStartsAgainWhenTold(t *testing.T) {
	m := newMountable(t, "ext4")
	n := holding(t, m.point)
	m.unmount(m.point)
	n.open()
	wantError(t, n.Volumes.Delete(t.Context(), "v"), model.ErrMissing)
	n.wantFinding(m.point + "/.berth-adopt")
	check(t, os.WriteFile(m.point+"/.berth-adopt", nil, 0o600))
	must(n.Volumes.Create(t.Context(), claimFor("new", "second")))
	wantError(t, n.stageRaw(), model.ErrMissing)
	check(t, n.Volumes.Delete(t.Context(), "v"))
	n.wantSound()
}

func TestAVolumeWhoseDeletionWasInterruptedDoesNotReturnWithItsFilesystem(t *testing.T) {
	m := newMountable(t, "ext4")
	n := holding(t, m.point)
	n.open()
	n.crash(failpoint.DeleteRecorded, "delete")
	m.unmount(m.point)
	n.open()
	n.wantFinding("deletion is unfinished")
	m.mount()
	n.run()
	n.awaitSound()
	if files, volumes := filesIn(m.point), n.View().VolumeNames(); len(files)+len(volumes) > 0 {
		t.Errorf("there are still %v and %v", files, volumes)
	}
}

func TestAPoolRefusesAFilesystemThatCannotSetSpaceAside(t *testing.T) {
	// ext2 has no extents, and so no fallocate.
	for _, fsType := range []string{"btrfs", "ext2"} {
		t.Run(fsType, func(t *testing.T) {
			m, n := newMountable(t, fsType), at(t)
			p := filePool("p", m.point+"/pool", "")
			n.open()
			n.setPools(p)
			_, err := n.Volumes.Create(t.Context(), claimFor("v", "first"))
			wantMisfit(t, err)

			p.Spec.File.AllowUnguaranteedSpace = true
			n.setPools(p)
			must(n.Volumes.Create(t.Context(), claimFor("v", "first")))
			scribble(t, m.point+"/pool/v.img")
			n.wantSound()

			p.Spec.File.AllowUnguaranteedSpace = false
			n.setPools(p)
			n.wantReadable()
			n.wantFinding("allowUnguaranteedSpace")
			check(t, n.Volumes.Delete(t.Context(), "v"))
		})
	}
}
