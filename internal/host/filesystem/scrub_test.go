//go:build root

package filesystem_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

// mounted calls do while an image is mounted. Nothing is discarded, as on a disk that cannot.
func mounted(t *testing.T, fsType, path string, do func(dir string)) {
	t.Helper()
	image, err := os.OpenFile(path, os.O_RDWR, 0)
	testbed.Check(t, err)
	defer image.Close()
	loop, err := blockdev.Machine.AttachLoop(&unix.LoopConfig{Fd: uint32(image.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}})
	testbed.Check(t, err)
	defer loop.Close()
	dir := t.TempDir()
	testbed.Check(t, filesystem.Mount(loop.Name(), dir, fsType, map[string][]string{placement.Ext4: {"noinit_itable"}}[fsType]))
	defer func() { testbed.Check(t, unix.Unmount(dir, 0)) }()
	do(dir)
}

func TestScrubLeavesTheFilesAndNothingOfWhatTheDiskHad(t *testing.T) {
	const old, deleted = "what the disk had", "a deleted file"
	for fsType, programs := range map[string][2][]string{
		placement.Ext4: {{"mkfs.ext4", "-q", "-b", "4096", "-g", "8192", "-E", "nodiscard,lazy_itable_init=1"}, {"e2fsck", "-fn"}},
		placement.XFS:  {{"mkfs.xfs", "-q", "-K", "-s", "size=4096"}, {"xfs_repair", "-n", "-f"}},
	} {
		t.Run(fsType, func(t *testing.T) {
			path, copied, data := filepath.Join(t.TempDir(), "image"), filepath.Join(t.TempDir(), "copy"), make([]byte, 3*units.Mi+5)
			size := placement.Demand{FSType: fsType, Bytes: 128 * units.Mi}.Size()
			stain := bytes.Repeat([]byte(old), int(size+units.Mi)/len(old))
			testbed.Check(t, os.WriteFile(path, stain[:size], 0o600))
			testbed.Command(t, programs[0][0], append(programs[0][1:], path)...)
			grown, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
			testbed.Check(t, err)
			_, err = grown.Write(stain[:units.Mi])
			testbed.Check(t, errors.Join(err, grown.Close()))
			_, _ = rand.Read(data) // It never fails.
			mounted(t, fsType, path, func(dir string) {
				testbed.Check(t, os.WriteFile(filepath.Join(dir, "gone"), bytes.Repeat([]byte(deleted), 1<<16), 0o600))
				testbed.Command(t, "sync", "-f", dir)
				testbed.Check(t, os.Remove(filepath.Join(dir, "gone")))
				f, err := os.Create(filepath.Join(dir, "data"))
				testbed.Check(t, err)
				testbed.Check(t, unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, 8*units.Mi))
				testbed.Command(t, "sync", "-f", dir)
				_, err = f.Write(data)
				testbed.Check(t, errors.Join(err, f.Sync(), f.Close()))
				// The copy is as after a power cut, so only its journal knows of the file's data.
				testbed.Command(t, "cp", path, copied)
			})
			testbed.Check(t, filesystem.Scrub(t.Context(), fsType, copied))
			image, err := os.ReadFile(copied)
			testbed.Check(t, err)
			for _, text := range []string{old, deleted} {
				if at := bytes.Index(image, []byte(text)); at >= 0 {
					t.Errorf("%s is left %d times, first at byte %d", text, bytes.Count(image, []byte(text)), at)
				}
			}
			testbed.Command(t, programs[1][0], append(programs[1][1:], copied)...)
			mounted(t, fsType, copied, func(dir string) {
				if got, err := os.ReadFile(filepath.Join(dir, "data")); err != nil || !bytes.Equal(got, data) {
					t.Errorf("the file has %d other bytes (%v)", len(got), err)
				}
			})
		})
	}
}

func TestScrubRefusesAFilesystemThatHasHadErrors(t *testing.T) {
	path := filepath.Join(t.TempDir(), "image")
	testbed.Check(t, os.WriteFile(path, make([]byte, 16*units.Mi), 0o600))
	testbed.Check(t, filesystem.Format(t.Context(), placement.Ext4, path))
	testbed.Command(t, "debugfs", "-w", "-R", "ssv error_count 1", path)
	testbed.WantError(t, filesystem.Scrub(t.Context(), placement.Ext4, path), "errors")
}
