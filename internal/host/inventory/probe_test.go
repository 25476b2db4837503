//go:build root

package inventory_test

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/testbed"
)

const diskBytes = 32 * mib

// preparation puts something on a device.
type preparation func(t *testing.T, device string)

func run(name string, args ...string) preparation {
	return func(t *testing.T, device string) { testbed.Command(t, name, append(args, device)...) }
}

func put(offset int64, data string) preparation {
	return func(t *testing.T, device string) { writeAt(t, device, offset, []byte(data)) }
}

func both(first, second preparation) preparation {
	return func(t *testing.T, device string) {
		first(t, device)
		second(t, device)
	}
}

func physicalVolume(t *testing.T, device string) {
	testbed.Command(t, "pvcreate", "--driverloaded", "n", "--devices", device, device)
}

func luks(t *testing.T, device string) {
	key := filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(key, []byte("secret"), 0o600))
	testbed.Command(t, "cryptsetup", "luksFormat", "-q", "--type=luks2", "--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000",
		"--luks2-metadata-size=2m", "--luks2-keyslots-size=1m", "--key-file", key, device)
}

// raidMember writes a version 1 md superblock, since mdadm makes one only
// through the kernel's md driver. mdadm vouches for the result.
func raidMember(offset int64) preparation {
	return func(t *testing.T, device string) {
		block, sum := make([]byte, 256), uint64(0)
		for at, value := range map[int]uint32{0: 0xa92b4efc, 4: 1, 16: 7, 72: 1, 92: 2, 144: uint32(offset / 512)} {
			binary.LittleEndian.PutUint32(block[at:], value)
			sum += uint64(value)
		}
		binary.LittleEndian.PutUint32(block[216:], uint32(sum+sum>>32))
		writeAt(t, device, offset, block)
		if out := testbed.Command(t, "mdadm", "--examine", device); !strings.Contains(out, "- correct") {
			t.Fatalf("mdadm rejects the superblock:\n%s", out)
		}
	}
}

func mount(t *testing.T, device, fstype string) string {
	dir := t.TempDir()
	must(t, unix.Mount(device, dir, fstype, 0, ""))
	t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func holdExclusively(t *testing.T, device string) {
	file, err := os.OpenFile(device, os.O_RDONLY|unix.O_EXCL, 0)
	must(t, err)
	t.Cleanup(func() { must(t, file.Close()) })
}

func checksum(t *testing.T, path string) uint32 {
	file, err := os.Open(path)
	must(t, err)
	defer file.Close()
	sum := crc32.NewIEEE()
	_, err = io.Copy(sum, file)
	must(t, err)
	return sum.Sum32()
}

func TestAProbeNamesWhatADiskHoldsAndChangesNothing(t *testing.T) {
	const signature, unrecognized = inventory.Signature, inventory.UnrecognizedData
	ext4, gpt, clearHead := run("mkfs.ext4", "-q", "-L", "photos"), run("sgdisk", "--clear"), put(0, string(make([]byte, mib)))
	for name, c := range map[string]struct {
		size    int64
		prepare preparation
		cause   inventory.Cause
		reason  string
	}{
		"blank":                    {diskBytes, put(0, ""), "", "blank"},
		"blank and tiny":           {4096, put(0, ""), "", "blank"},
		"a byte in a sample":       {diskBytes, put(5*mib, "x"), unrecognized, "data at byte 5242880"},
		"bytes that no sample has": {diskBytes, both(put(mib+mib/2, "x"), put(diskBytes-mib-1, "x")), "", "blank"},
		"ext4":                     {diskBytes, ext4, signature, `a filesystem (ext4) labelled "photos"`},
		"XFS":                      {300 * mib, run("mkfs.xfs", "-q"), signature, "a filesystem (xfs)"},
		"btrfs":                    {128 * mib, run("mkfs.btrfs", "-q"), signature, "a filesystem (btrfs)"},
		"LVM":                      {diskBytes, physicalVolume, signature, "an LVM physical volume"},
		"RAID 1.2":                 {diskBytes, raidMember(4096), signature, "a RAID member"},
		"RAID 1.0, at the end":     {diskBytes, raidMember(diskBytes - 8192), signature, "a RAID member"},
		"LUKS":                     {diskBytes, luks, signature, "a LUKS encrypted volume"},
		"LUKS behind a blank MiB":  {diskBytes, both(luks, clearHead), signature, "a LUKS encrypted volume"},
		"swap":                     {diskBytes, run("mkswap"), signature, "a swap area"},
		"MBR":                      {diskBytes, both(run("sgdisk", "--new=1:0:0"), run("sgdisk", "--gpttombr=1")), signature, "a partition table (dos)"},
		"GPT":                      {diskBytes, gpt, signature, "a partition table (gpt)"},
		"a lone backup GPT":        {diskBytes, both(gpt, clearHead), signature, "a partition table (gpt)"},
		"cleared with wipefs":      {diskBytes, both(ext4, run("wipefs", "--all")), unrecognized, "first MiB"},
		"the first byte":           {diskBytes, put(0, "x"), unrecognized, "first MiB"},
		"the first MiB's last":     {diskBytes, put(mib-1, "x"), unrecognized, "first MiB"},
		"the last MiB's first":     {diskBytes, put(diskBytes-mib, "x"), unrecognized, "last MiB"},
		"the last of an odd size":  {diskBytes + 512, put(diskBytes+511, "x"), unrecognized, "last MiB"},
		"open exclusively":         {diskBytes, holdExclusively, inventory.InUse, "exclusive use"},
	} {
		t.Run(name, func(t *testing.T) {
			disk, inv := testbed.NewDisk(t, c.size), inventory.New(inventory.Options{})
			c.prepare(t, disk.Path)
			writeAt(t, disk.Path, 0, nil) // flushes what the preparation wrote
			d, before := lookup(t, inv, disk.Path), checksum(t, disk.File)
			v := inv.Probe(t.Context(), d)
			if v.Cause != c.cause || v.State == inventory.Unknown || !strings.Contains(v.Reason, c.reason) {
				t.Errorf("got %+v, want %q: %s", v, c.cause, c.reason)
			}
			if v.Takeable(false) != (c.cause == "") || v.Takeable(true) != (c.cause == "" || c.cause == unrecognized) {
				t.Errorf("%+v is takeable: %v, or with unrecognized data allowed: %v", v, v.Takeable(false), v.Takeable(true))
			}
			disk.Detach(t)
			if checksum(t, disk.File) != before {
				t.Error("the probe changed the disk")
			}
		})
	}
}

func TestAMountedDiskIsInUse(t *testing.T) {
	for _, fstype := range []string{"ext4", "btrfs"} {
		disk, inv := testbed.NewDisk(t, 128*mib), inventory.New(inventory.Options{})
		run("mkfs."+fstype, "-q")(t, disk.Path)
		d, dir := lookup(t, inv, disk.Path), mount(t, disk.Path, fstype)
		if v := inv.Probe(t.Context(), d); v.Cause != inventory.InUse || !strings.Contains(v.Reason, "mounted at "+dir) {
			t.Errorf("%s: got %+v", fstype, v)
		}
		blind := inventory.New(inventory.Options{Proc: t.TempDir()})
		if v := blind.Probe(t.Context(), d); v.Cause != inventory.InUse {
			t.Errorf("%s, with the mount out of sight: got %+v", fstype, v)
		}
	}
}

func TestActiveSwapIsInUse(t *testing.T) {
	disk, proc := testbed.NewDisk(t, mib), t.TempDir()
	must(t, os.WriteFile(proc+"/swaps", []byte("Filename\tType\n"+disk.Path+"   partition\t1020\t0\t-2\n"), 0o600))
	inv := inventory.New(inventory.Options{Proc: proc})
	if v := inv.Probe(t.Context(), lookup(t, inv, disk.Path)); v.Cause != inventory.InUse || !strings.Contains(v.Reason, "swap") {
		t.Errorf("got %+v", v)
	}
}

func TestAPartitionMadeAfterTheScanCounts(t *testing.T) {
	disk, inv := testbed.NewDisk(t, diskBytes), inventory.New(inventory.Options{})
	disk.Unplug(t)
	disk.Path = testbed.AttachLoop(t, disk.File, unix.LO_FLAGS_PARTSCAN)
	d := lookup(t, inv, disk.Path)
	testbed.AddPartition(t, disk.Path, 1, 2<<20, 4<<20)
	if v := inv.Probe(t.Context(), d); v.Takeable(true) || !strings.Contains(v.Reason, d.Name+"p1") {
		t.Errorf("the disk is %+v", v)
	}
	partition := lookup(t, inv, disk.Path+"p1")
	if v := inv.Probe(t.Context(), partition); v.State != inventory.Free || partition.ID != "part:1@4096:"+d.ID {
		t.Errorf("%s is %+v", partition.ID, v)
	}
}

func TestMain(m *testing.M) { testbed.Main(m) }
