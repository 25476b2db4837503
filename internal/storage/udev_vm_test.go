//go:build vm

package storage_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/udev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest/wire"
)

// rawKinds are all the kinds of device that a pod gets as a raw volume.
var rawKinds = []string{"file", "thick", "thin", "whole", "encrypted"}

// stageRaw runs a node with one raw volume, v, and returns its device.
func stageRaw(t *testing.T, kind string) (*node, string) {
	var p v1alpha1.Pool
	switch kind {
	case "file", "encrypted":
		p = filePool("p", t.TempDir(), "")
	case "whole":
		p = wholePool("p", v1alpha1.AfterUseWipe, testbed.NewDisk(t, 48*units.Mi))
	case "thick":
		p = lvmPool("", lvmDisks(t, 64)...)
	case "thin":
		p = lvmPool("thin: {}", lvmDisks(t, 64)...)
	}
	n, d := newNode(t, p), rawDemand("v", 48)
	n.run()
	d.Encrypted = kind == "encrypted"
	must(n.Volumes.Create(t.Context(), d))
	device := n.stageWithKey("v")
	if kind == "whole" {
		awaitType(t, device, "berth_volume")
	}
	return n, device
}

// stageWithKey returns a volume's device. A filesystem is mounted at its name in the node's directory.
func (n *node) stageWithKey(name string) string {
	n.t.Helper()
	lease := must(n.Volumes.Lock(n.t.Context(), name))
	defer lease.Unlock()
	check(n.t, lease.Stage(n.t.Context(), volumes.Staging{Path: filepath.Join(n.dir, name), Key: "key"}))
	return must(lease.Device()).Path
}

func (n *node) unstage(name string) error {
	lease := must(n.Volumes.Lock(n.t.Context(), name))
	defer lease.Unlock()
	if lease.FSType != "" {
		check(n.t, filesystem.Unmount(filepath.Join(n.dir, name)))
	}
	return lease.Detach(n.t.Context())
}

// release unstages and deletes v, and waits until its space is back.
func (n *node) release() {
	n.t.Helper()
	check(n.t, n.unstage("v"))
	check(n.t, n.Volumes.Delete(n.t.Context(), "v"))
	testbed.Eventually(n.t, func() error {
		if capacity := n.capacity(); capacity.Wiping > 0 || capacity.LargestBytes() < 48*units.Mi {
			return fmt.Errorf("the space is %+v", capacity)
		}
		return nil
	})
}

// kubeletLoop attaches a loop device over a raw volume, as upstream's kubelet does.
func kubeletLoop(t *testing.T, device string) (loop string, detach func()) {
	path := filepath.Join(t.TempDir(), "plugins/kubernetes.io/csi/volumeDevices/pv/dev/pod")
	check(t, os.MkdirAll(filepath.Dir(path), 0o700))
	check(t, os.WriteFile(path, nil, 0o600))
	check(t, unix.Mount(device, path, "", unix.MS_BIND, ""))
	loop = testbed.AttachLoop(t, path, 0)
	return loop, func() {
		testbed.Command(t, "losetup", "--detach", loop)
		check(t, unix.Unmount(path, unix.MNT_DETACH))
	}
}

func tenantsLVM(t *testing.T, device, verb string, args ...string) {
	t.Helper()
	testbed.Command(t, "lvm", append([]string{verb, "--devices", device, "--config", "devices/scan_lvs=1 backup/backup=0 backup/archive=0"}, args...)...)
}

// writeGroup makes a volume group on a device, with one inactive volume, lv.
func writeGroup(t *testing.T, device string) (name string) {
	name = "tenant" + rand.Text()[:8]
	tenantsLVM(t, device, "vgcreate", name, device)
	tenantsLVM(t, device, "lvcreate", "-an", "-Zn", "-L4m", "-n", "lv", name)
	return name
}

// replay has udev see the devices as it would at a change and at a boot.
func replay(t *testing.T, devices ...string) {
	t.Helper()
	for _, action := range []string{"change", "add"} {
		for _, device := range devices {
			check(t, os.WriteFile(sysfsOf(device)+"/uevent", []byte(action), 0))
		}
	}
	testbed.Command(t, "udevadm", "settle")
}

func sysfsOf(device string) string {
	number, _ := blockdev.NumberAt(device)
	return "/sys/dev/block/" + number.String()
}

func holdersOf(device string) []string { return must(files.Names(sysfsOf(device) + "/holders")) }

func udevProperty(t *testing.T, device, name string) string {
	return strings.TrimSpace(testbed.Command(t, "udevadm", "info", "--query=property", "--value", "--property", name, device))
}

func awaitType(t *testing.T, device, want string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if got := udevProperty(t, device, "ID_FS_TYPE"); got != want {
			return fmt.Errorf("udev takes %s for %q, want %q", device, got, want)
		}
		return nil
	})
}

func awaitActivation(t *testing.T, device string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if len(holdersOf(device)) == 0 {
			return errors.New("udev has activated nothing")
		}
		return nil
	})
}

func TestUdevActivatesLVMOnADiskThatIsNotBerths(t *testing.T) {
	newNode(t).run()
	disk := testbed.NewDisk(t, 48*units.Mi)
	writeGroup(t, disk.Path)
	defer testbed.Deactivate(t, disk)
	replay(t, disk.Path)
	awaitActivation(t, disk.Path)
}

func TestUdevSeesNeitherLVMNorALabelInAVolume(t *testing.T) {
	for _, kind := range rawKinds {
		t.Run(kind, func(t *testing.T) {
			n, device := stageRaw(t, kind)
			writeGroup(t, device)
			loop, detach := kubeletLoop(t, device)
			wantHidden := func() {
				t.Helper()
				replay(t, device, loop)
				for _, path := range []string{device, loop} {
					info := testbed.Command(t, "udevadm", "info", path)
					if len(holdersOf(path)) > 0 || !strings.Contains(info, "ID_FS_TYPE=berth_volume") ||
						strings.Contains(info, "by-label") || strings.Contains(info, "uuid/") || strings.Contains(info, "SYSTEMD_READY=0") {
						t.Errorf("%s has the holders %v, and udev says:\n%s", path, holdersOf(path), info)
					}
				}
			}
			wantHidden()
			testbed.Command(t, "mkfs.ext4", "-q", "-F", "-L", "root", device)
			wantHidden()
			detach()
			if n.release(); kind == "whole" {
				awaitType(t, device, "")
			}
		})
	}
}

func TestUdevKeepsADisksOwnLinksAndSeesNoLVMOrLabelInItsPartitions(t *testing.T) {
	daemon := udev.Daemon{Dir: udev.RunDir, Sys: "/sys"}
	check(t, daemon.InstallRule())
	for _, path := range []string{wire.NVMeDisk, wire.MultipathDisk, wire.VirtioDisk} {
		number, _ := blockdev.NumberAt(path)
		for _, d := range must(inventory.New(inventory.Options{}).Scan()).Disks {
			if d.Number != number {
				continue
			}
			check(t, daemon.Hide(t.Name(), append(d.OtherPaths, d.Node)))
			awaitType(t, path, "berth_volume")
			testbed.Command(t, "sgdisk", "--new", "1:0:+16M", "--change-name", "1:tenant", path)
			replay(t, path)
			if links := must(filepath.Glob("/dev/disk/by-*label/tenant")); len(links)+len(holdersOf(path)) > 0 {
				t.Errorf("%s has the links %v and the holders %v", path, links, holdersOf(path))
			}
			testbed.Command(t, "sgdisk", "--zap-all", path)
			testbed.Command(t, "mkfs.ext4", "-q", "-F", "-L", "tenant", "-b", "4096", "-E", "nodiscard", path, "4M")
			replay(t, path)
			if files.Exists("/dev/disk/by-label/tenant") {
				t.Errorf("the label in %s has a link", path)
			}
			for _, link := range d.Links {
				if !files.Exists(link) {
					t.Errorf("%s has lost %s", path, link)
				}
			}
			cover(t, path, 0, 4)
			check(t, daemon.Hide(t.Name(), nil))
			awaitType(t, path, "")
		}
	}
}

func TestATenantsLVMAndRAIDAreRemovedWithTheVolumeUnlessInUse(t *testing.T) {
	for _, kind := range rawKinds {
		t.Run(kind+", LVM through a kubelet's loop device", func(t *testing.T) {
			n, device := stageRaw(t, kind)
			loop, detach := kubeletLoop(t, device)
			group := writeGroup(t, loop)
			tenantsLVM(t, loop, "vgchange", "-ay", group)
			user := must(os.Open("/dev/" + group + "/lv"))
			detach()
			if err := n.unstage("v"); (err != nil) != (kind == "encrypted") {
				t.Errorf("unstaging gave %v", err)
			}
			wantError(t, n.Volumes.Delete(t.Context(), "v"), model.ErrInUse)
			must(user.Read(make([]byte, 1)))
			check(t, user.Close())
			if kind != "encrypted" {
				check(t, n.Volumes.Delete(t.Context(), "v")) // No second unstaging comes.
				testbed.Eventually(t, func() error {
					if files.Exists("/sys/block", filepath.Base(loop), "loop") {
						return errors.New("the kubelet's loop device is still there")
					}
					return nil
				})
				return
			}
			n.release()
		})
		t.Run(kind+", RAID", func(t *testing.T) {
			n, device := stageRaw(t, kind)
			testbed.Command(t, "mdadm", "--create", "/dev/md/tenant", "--run", "--level=1", "--raid-devices=2", "--metadata=1.2", device, "missing")
			if n.stageWithKey("v"); len(holdersOf(device)) > 0 {
				t.Errorf("it is staged beneath %v", holdersOf(device))
			}
			testbed.Command(t, "mdadm", "--assemble", "/dev/md/tenant", "--run", device)
			n.release()
			if arrays := files.Text("/proc/mdstat"); strings.Contains(arrays, "active") {
				t.Errorf("an array is left:\n%s", arrays)
			}
		})
	}
}

func TestLVMThatUdevActivatedBeforeBerthStartedIsGoneBeforeAPodGetsTheDisk(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.start("pod", disk)
	n.run()
	awaitType(t, disk.Path, "berth_volume")
	group := writeGroup(t, disk.Path)
	n.pull(disk)
	disk.Attach(t)
	defer testbed.Deactivate(t, disk)
	replay(t, disk.Path)
	awaitActivation(t, disk.Path)

	n.open()
	check(t, n.Pods.Bind(t.Context(), "pod", "p", ids(disk)))
	if holders := holdersOf(disk.Path); len(holders) > 0 {
		t.Fatalf("the pod gets the disk beneath %v", holders)
	}

	tenantsLVM(t, disk.Path, "vgchange", "-ay", group)
	n.close()
	n.open()
	check(t, n.Pods.Bind(t.Context(), "pod", "p", ids(disk)))
	if len(holdersOf(disk.Path)) == 0 {
		t.Error("a restart has removed what the pod itself activated")
	}
}

// wrap puts a command before each run of the programs that talk to device-mapper.
func wrap(t *testing.T, prefix string) {
	dir := t.TempDir()
	for _, name := range []string{"lvm", "dmsetup", "cryptsetup"} {
		check(t, os.WriteFile(filepath.Join(dir, name), fmt.Appendf(nil, "#!/bin/sh\nexec %s %s \"$@\"\n", prefix, must(command.Find(name))), 0o755))
	}
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

func TestAnEncryptedThinLVMVolumeIsTrimmedAndRemovedWhateverUdevDoes(t *testing.T) {
	for name, prepare := range map[string]func(*testing.T){
		"on the host": func(*testing.T) {},
		"in a container": func(t *testing.T) {
			wrap(t, `unshare --ipc --mount sh -c 'mount -t tmpfs tmpfs /run/udev && exec "$@"' sh`)
		},
		"while udev does nothing": func(t *testing.T) {
			testbed.Command(t, "udevadm", "control", "--stop-exec-queue")
			t.Cleanup(func() { testbed.Command(t, "udevadm", "control", "--start-exec-queue") })
		},
	} {
		t.Run(name, func(t *testing.T) {
			prepare(t)
			disks := lvmDisks(t, 72)
			n := newNode(t, lvmPool("thin: {}", disks...))
			must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", Bytes: 64 * units.Mi, FSType: placement.Ext4, Encrypted: true}))
			plain, tool := n.stageWithKey("v"), toolOn(disks)
			group := must(tool.Report(t.Context()))[0]
			lv := logicalVolume(group, "v")
			data := filepath.Join(n.dir, "v", "data")
			cover(t, data, 'a', 16)
			full := must(tool.Fill(group.Name, lv.ThinPool)).Data
			check(t, os.Remove(data))
			unix.Sync()
			testbed.Command(t, "fstrim", filepath.Dir(data))
			testbed.Eventually(t, func() error {
				if now := must(tool.Fill(group.Name, lv.ThinPool)).Data; now > full-20 {
					return fmt.Errorf("the thin pool was %d%% full, and is %d%%", full, now)
				}
				return nil
			})

			// Each device is open for a moment, as it is when udev reads it.
			glance := func(path string) {
				device := must(os.Open(path))
				time.AfterFunc(time.Second/2, func() { _ = device.Close() })
			}
			glance(plain)
			check(t, n.unstage("v"))
			glance(must(tool.Find(group.Name, lv.Name)).Path)
			check(t, n.Volumes.Delete(t.Context(), "v"))
			n.awaitCapacity(64)
		})
	}
}
