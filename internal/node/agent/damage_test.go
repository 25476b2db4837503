//go:build root

package agent_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/testbed"
)

func (n *node) image(v model.Volume) string {
	return must(filepath.Glob(filepath.Join(n.poolDir(), v.Name+".img")))[0]
}

func (n *node) findings() string {
	return fmt.Sprint(must(agent.Check(n.t.Context(), n.config.Root)))
}

func (n *node) wantFinding(parts ...string) {
	n.t.Helper()
	for _, part := range parts {
		if found := n.findings(); !strings.Contains(found, part) {
			n.t.Errorf("check found %s, want it to say %q", found, part)
		}
	}
}

func debugfs(t *testing.T, image, request string) string {
	return strings.TrimSpace(testbed.Command(t, "debugfs", "-w", "-R", request, image))
}

func overwrite(t *testing.T, path string, offset int64, data []byte) {
	f := must(os.OpenFile(path, os.O_WRONLY, 0))
	must(f.WriteAt(data, offset))
	check(t, errors.Join(f.Sync(), f.Close()))
}

// cutPower leaves a mounted volume unmounted, and as it was on its disk.
func (n *node) cutPower(v model.Volume) {
	saved := filepath.Join(n.t.TempDir(), "saved")
	testbed.Command(n.t, "cp", "--sparse=always", n.image(v), saved)
	n.unmount(v)
	testbed.AssertNoLeaks(n.t, n.dir)
	testbed.Command(n.t, "dd", "if="+saved, "of="+n.image(v), "bs=1M", "conv=notrunc,fsync")
}

// wrapProgram puts a script in front of a program, which it finds as $real.
func wrapProgram(t *testing.T, name, script string) {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\nreal="+must(command.Find(name))+"\n"+script+"\n"), 0o700))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

func TestExt4IsRepairedBeforeItIsMounted(t *testing.T) {
	for name, mark := range map[string]func(t *testing.T, image string){
		"in the superblock": func(t *testing.T, image string) { debugfs(t, image, "ssv state 3") },
		"only in the journal": func(t *testing.T, image string) {
			start := must(strconv.ParseInt(debugfs(t, image, "bmap <8> 0"), 10, 64)) * 4096
			// Without the feature that has the journal's superblock checksummed.
			overwrite(t, image, start+0x28, make([]byte, 4))
			overwrite(t, image, start+0x20, binary.BigEndian.AppendUint32(nil, 0xfffffffb))
			debugfs(t, image, "feature needs_recovery")
		},
	} {
		for _, by := range []string{"staging", "check --repair"} {
			t.Run(name+" by "+by, func(t *testing.T) {
				n := newNode(t)
				n.filePool("64Mi")
				v := n.create("v", placement.Ext4, 0)
				n.write(v, "precious")
				debugfs(t, n.image(v), "freeb "+debugfs(t, n.image(v), "bmap /data 0"))
				mark(t, n.image(v))
				n.wantFinding("its filesystem has errors")
				if by == "staging" {
					n.wantData(v, "precious")
				} else {
					n.stop()
					must(storage.Repair(t.Context(), storage.Config{Root: n.config.Root, Log: n.config.Log}, nil))
				}
				testbed.Command(t, "e2fsck", "-fn", n.image(v))
			})
		}
	}
}

func TestExt4TakesNoWritesAfterItsFirstError(t *testing.T) {
	n := newNode(t)
	n.filePool("64Mi")
	v := n.create("v", placement.Ext4, 0)
	n.write(v, "precious")
	testbed.Command(t, "tune2fs", "-e", "continue", n.image(v)) // As release 0.1.0 made it.
	target := n.mount(v)
	check(t, os.WriteFile("/sys/fs/ext4/"+filepath.Base(must(n.deviceOf(v)))+"/trigger_fs_error", []byte("test"), 0))
	if err := os.WriteFile(filepath.Join(target, "more"), nil, 0o600); !errors.Is(err, unix.EROFS) {
		t.Errorf("a write after the error gave %v", err)
	}
	testbed.Eventually(t, func() error {
		if found := n.findings(); !strings.Contains(found, "stop all its pods") {
			return fmt.Errorf("check found %s", found)
		}
		return nil
	})
	n.unmount(v)
	n.wantData(v, "precious")
	n.write(v, "writable again")
}

func TestAFilesystemThatNeedsAPersonIsRefusedWithTheCommand(t *testing.T) {
	for fsType, c := range map[string]struct {
		damage        func(t *testing.T, image string)
		advice, extra string
	}{
		placement.Ext4: {func(t *testing.T, image string) {
			debugfs(t, image, "clri /lost+found")
			debugfs(t, image, "sif /data links_count 0")
			debugfs(t, image, "mkdir /a")
			debugfs(t, image, "unlink /a")
			debugfs(t, image, "ssv state 3")
		}, "e2fsck -f", " -y || [ $? = 1 ]"},
		placement.XFS:   {func(t *testing.T, image string) { overwrite(t, image, 300, []byte("garbage")) }, "xfs_repair", ""},
		placement.Btrfs: {func(t *testing.T, image string) { overwrite(t, image, 64<<10+3500, []byte("garbage")) }, "btrfs check", ""},
	} {
		t.Run(fsType, func(t *testing.T) {
			n := newNode(t)
			n.filePool("1Gi")
			v := n.create("v", fsType, 0)
			n.write(v, "precious")
			if err := n.stage(v, "no-such-option"); err == nil || strings.Contains(err.Error(), "damaged") {
				t.Errorf("a bad option gave %v", err)
			}
			image := n.image(v)
			c.damage(t, image)
			command := "flock " + image + " " + c.advice + " " + image
			if err := n.stage(v); err == nil || !strings.Contains(err.Error(), command) {
				t.Errorf("staging gave %v, want it to say %q", err, command)
				check(t, n.unstage(v))
			}
			n.wantFinding(command, "runbooks.md")

			repairing := must(os.Open(image))
			check(t, unix.Flock(int(repairing.Fd()), unix.LOCK_EX))
			if err := n.stage(v); err == nil || !strings.Contains(err.Error(), "a repair has locked") {
				t.Errorf("staging during the repair gave %v", err)
			}
			check(t, repairing.Close())
			if fsType == placement.Btrfs {
				command = "btrfs rescue super-recover -y " + image + " || [ $? = 2 ]"
			}
			testbed.Command(t, "sh", "-c", command+c.extra)
			n.write(v, "mended")
		})
	}
}

func TestAGrowthThatFailsKeepsNobodyFromTheirData(t *testing.T) {
	n := newNode(t)
	n.filePool("128Mi")
	v := n.create("v", placement.Ext4, 0)
	n.write(v, "precious")
	must(n.Volumes.Expand(t.Context(), v.Name, 64*units.Mi, 0))
	path := os.Getenv("PATH")
	wrapProgram(t, "resize2fs", `debugfs -w -R "ssv state 3" "$1"; exit 1`)
	n.wantData(v, "precious")

	target := n.mount(v)
	_, err := n.NodeExpandVolume(t.Context(), &spec.NodeExpandVolumeRequest{VolumeId: v.Name, VolumePath: target})
	wantCode(t, err, codes.FailedPrecondition)
	n.unmount(v)

	t.Setenv("PATH", path)
	if got := totalBytes(n.mount(v)); got < 48*units.Mi {
		t.Errorf("at the next try it has %d bytes", got)
	}
	n.unmount(v)
}

func TestACheckThatCannotRunKeepsNobodyFromASoundFilesystem(t *testing.T) {
	n := newNode(t)
	n.filePool("128Mi")
	v := n.create("v", placement.Ext4, 0)
	n.write(v, "precious")
	must(n.Volumes.Expand(t.Context(), v.Name, 64*units.Mi, 0))
	wrapProgram(t, "e2fsck", "exit 8")
	n.wantData(v, "precious")
}

func TestXFSKeepsTimesPast2038(t *testing.T) {
	n := newNode(t)
	n.filePool("1Gi")
	v := n.create("v", placement.XFS, 0)
	n.write(v, "precious")
	want := time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC)
	check(t, os.Chtimes(dataPath(v, n.mount(v)), want, want))
	n.unmount(v)
	if got := must(os.Stat(dataPath(v, n.mount(v)))).ModTime(); !got.Equal(want) {
		t.Errorf("the file's time is %v", got)
	}
	n.unmount(v)
}

func TestACloneOfBtrfsKeepsWhatOnlyItsLogHas(t *testing.T) {
	n := newNode(t)
	n.filePool("2Gi")
	source := n.create("source", placement.Btrfs, 0)
	for _, name := range []string{"clone", "clone-of-clone"} {
		target := n.mount(source)
		check(t, os.WriteFile(dataPath(source, target), nil, 0o600))
		testbed.Command(t, "sync", "-f", target)
		overwrite(t, dataPath(source, target), 0, []byte(name))
		n.cutPower(source)
		if super := testbed.Command(t, "btrfs", "inspect-internal", "dump-super", n.image(source)); strings.Contains(super, "log_root\t\t0\n") {
			t.Fatal("the source has no log to replay")
		}
		clone := must(n.copyOf(source, name, placement.Btrfs, 0))
		n.mount(source)
		n.wantData(clone, name)
		n.unmount(source)
		testbed.Command(t, "btrfs", "check", n.image(clone))
		uuid := func(v model.Volume) string {
			return testbed.Command(t, "blkid", "-p", "-sUUID", "-ovalue", n.image(v))
		}
		if uuid(clone) == uuid(source) {
			t.Errorf("%s has its source's UUID", name)
		}
		source = clone
	}
}
