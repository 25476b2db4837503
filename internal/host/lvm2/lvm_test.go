//go:build root

package lvm2

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestAReportDescribesOnlyTheGivenDevices(t *testing.T) {
	a, b := testbed.NewDisk(t, 32*units.Mi+HeaderBytes).Path, testbed.NewDisk(t, 32*units.Mi+HeaderBytes).Path
	tool, ctx := Tool{Devices: []string{a, b}, NoDriver: true}, t.Context()
	check(t, tool.CreateGroup(ctx, "g", a, []string{"berth.pool=p"}))
	check(t, tool.AddDisk(ctx, "g", b))
	check(t, tool.Create(ctx, "g", "v", Space{Bytes: 12 * units.Mi, From: []Range{{a, 2, 2}, {b, 0, 1}}}, []string{"x=#2C", "y"}))

	tool.Devices = []string{a}
	groups, err := tool.Report(ctx)
	check(t, err)
	g := groups[0]
	here := g.Disks[slices.IndexFunc(g.Disks, func(d Disk) bool { return d.Path == a })]
	away := g.Disks[slices.IndexFunc(g.Disks, func(d Disk) bool { return d.Path == "" })]
	if here.Missing || !away.Missing || here.SizeBytes != 32*units.Mi || !slices.Equal(here.Free, []Range{{a, 0, 2}, {a, 4, 4}}) {
		t.Errorf("the disks are %+v", g.Disks)
	}
	if v := g.Volumes["v"]; !maps.Equal(v.Extents, map[string]int64{here.UUID: 8 * units.Mi, away.UUID: 4 * units.Mi}) || !slices.Equal(v.Tags, []string{"x=#2C", "y"}) {
		t.Errorf("the volume is %+v", v)
	}
}

func TestADiskKeepsThePathThatItWasGivenByWhateverTheHostsLVMPrefersOrFilters(t *testing.T) {
	disk, etc := testbed.NewDisk(t, 32*units.Mi).Path, t.TempDir()
	alias := "/dev/berth-test-" + filepath.Base(disk)
	check(t, os.Symlink(disk, alias))
	defer os.Remove(alias)
	conf := `devices { preferred_names=["^/dev/berth-test-"] global_filter=["r|.*|"] filter=["r|.*|"] use_devicesfile=1 scan=["/dev/disk"] }`
	check(t, os.WriteFile(filepath.Join(etc, "lvm.conf"), []byte(conf), 0o600))
	t.Setenv("LVM_SYSTEM_DIR", etc)

	tool, ctx := Tool{Devices: []string{disk}, NoDriver: true}, t.Context()
	check(t, tool.CreateGroup(ctx, "g", disk, nil))
	groups, err := tool.Report(ctx)
	check(t, err)
	if d := groups[0].Disks[0]; d.Path != disk || d.Missing || d.Free[0].Path != disk {
		t.Errorf("%s is reported as %+v", disk, d)
	}
}

func TestAChangeEmptiesEachDrivesCacheAndADiskLeavesOnlyOnceTheOthersHave(t *testing.T) {
	a, b := testbed.NewDisk(t, 32*units.Mi).Path, testbed.NewDisk(t, 32*units.Mi).Path
	tool, ctx := Tool{Devices: []string{a, b}, NoDriver: true}, t.Context()
	check(t, tool.CreateGroup(ctx, "g", a, nil))
	check(t, tool.AddDisk(ctx, "g", b))
	flushes := func(path string) string {
		stat, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(path), "stat"))
		check(t, err)
		return strings.Fields(string(stat))[15]
	}
	onA, onB := flushes(a), flushes(b)
	check(t, tool.Create(ctx, "g", "v", Space{Bytes: ExtentBytes, From: []Range{{Path: a}}}, nil))
	if flushes(a) == onA || flushes(b) == onB {
		t.Errorf("the disks had %s and %s flushes, and have %s and %s", onA, onB, flushes(a), flushes(b))
	}

	tool.Devices = append(tool.Devices, filepath.Join(t.TempDir(), "gone"))
	if err := tool.RemoveDisk(ctx, "g", b); err == nil || !strings.Contains(err.Error(), "durable") {
		t.Errorf("beside a disk that cannot be flushed, got %v", err)
	}
	check(t, tool.Retag(ctx, "g", "v", []string{"x"}, nil))
}

func TestACommandThatWaitsForALockEndsAtItsDeadline(t *testing.T) {
	disk := testbed.NewDisk(t, 32*units.Mi).Path
	tool, ctx := Tool{Devices: []string{disk}, NoDriver: true}, t.Context()
	check(t, tool.CreateGroup(ctx, "locked", disk, nil))
	lock, err := durable.Lock("/run/lock/lvm/V_locked")
	check(t, err)
	defer lock.Close()
	tool.Deadline = 200 * time.Millisecond
	_, unread := tool.Report(ctx)
	for _, err := range []error{unread, tool.RemoveGroup(ctx, "locked")} {
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	}
}

func TestADiskWithAFilesystemIsNeverOverwritten(t *testing.T) {
	disk := testbed.NewDisk(t, 32*units.Mi).Path
	testbed.Command(t, "mkfs.ext4", "-q", disk)
	if err := (Tool{Devices: []string{disk}, NoDriver: true}).CreateGroup(t.Context(), "g", disk, nil); err == nil || strings.Contains(err.Error(), "\n") {
		t.Errorf("got %q, want a refusal on one line", err)
	}
	testbed.Command(t, "e2fsck", "-fn", disk)
}

func TestTextNeverBecomesAnOptionATagOrAList(t *testing.T) {
	disk := testbed.NewDisk(t, 32*units.Mi).Path
	tool, ctx := Tool{Devices: []string{disk}, NoDriver: true}, t.Context()
	for _, text := range []string{"", "--force", "@tag", "a b", "a,b", ".."} {
		for _, err := range []error{
			tool.Remove(ctx, "g", text), tool.RemoveGroup(ctx, text), tool.Retag(ctx, "g", "v", []string{text}, nil),
			tool.AddDisk(ctx, "g", text), Tool{Devices: []string{disk, text}}.RemoveGroup(ctx, "g"),
		} {
			if err == nil || !strings.Contains(err.Error(), "does not take") {
				t.Errorf("%q gave %v", text, err)
			}
		}
	}
}
