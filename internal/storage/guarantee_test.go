//go:build root

package storage_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/coreos/go-systemd/v22/unit"
	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

func TestAPoolWaitsForAFilesystemThatAMountUnitNames(t *testing.T) {
	m, n := newMountable(t, "ext4"), at(t)
	m.unmount(m.point + "/berth")
	n.config.HostRoot = t.TempDir()
	path := filepath.Join(n.config.HostRoot, "etc/systemd/system", unit.UnitNamePathEscape(m.point)+".mount")
	check(t, os.MkdirAll(n.config.HostRoot+m.point, 0o755))
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, []byte("[Mount]\nWhere="+m.point+"\n"), 0o600))
	n.open()
	n.setPools(filePool("p", m.point+"/berth", ""))
	_, err := n.Volumes.Create(t.Context(), claimFor("v", "first"))
	wantMisfit(t, err)

	check(t, os.Remove(path))
	check(t, os.Symlink(os.DevNull, path)) // This masks it.
	must(n.Volumes.Create(t.Context(), claimFor("v", "first")))
}

func TestAPoolOnAFilesystemThatAServerKeepsMustOptIn(t *testing.T) {
	dir := t.TempDir()
	testbed.Command(t, "bindfs", t.TempDir(), dir)
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	p := filePool("p", dir+"/pool", "")
	n := newNode(t, p)
	if problem := n.Capacity().Pools[0].Problem; !strings.Contains(problem, "network") {
		t.Errorf("the pool has the problem %q", problem)
	}
	p.Spec.File.AllowUnguaranteedSpace = true
	n.setPools(p)
	if problem := n.Capacity().Pools[0].Problem; problem != "" {
		t.Error(problem)
	}
}

func TestStagingGivesAnImageThatWasCopiedByReflinkItsOwnBlocks(t *testing.T) {
	m := mountable{t, testbed.NewDisk(t, 512*units.Mi).Path, t.TempDir(), "xfs"}
	testbed.Command(t, "mkfs.xfs", "-q", m.device)
	m.mount()
	t.Cleanup(func() { m.unmount(m.point) })
	n := holding(t, m.point+"/pool")
	n.open()
	testbed.Command(t, "cp", "--reflink=always", m.point+"/pool/v.img", m.point+"/backup")
	shared := func() bool {
		return strings.Contains(testbed.Command(t, "filefrag", "-v", m.point+"/pool/v.img"), "shared")
	}
	if !shared() {
		t.Fatal("the copy shares nothing")
	}
	if n.wantReadable(); shared() {
		t.Error("the image still shares blocks")
	}
}

func TestSpreadClaimsDoNotFitTwoFilesystemsOfOneDisk(t *testing.T) {
	disk := testbed.NewDisk(t, 256*units.Mi)
	pools := []v1alpha1.Pool{filePool("other", newMountable(t, "ext4").point+"/pool", "")}
	for name, offset := range map[string]string{"first": "0", "second": "128M"} {
		half := strings.TrimSpace(testbed.Command(t, "losetup", "--find", "--show", "--offset", offset, "--sizelimit", "128M", disk.Path))
		t.Cleanup(func() { testbed.Command(t, "losetup", "--detach", half) })
		m := mountable{t, half, t.TempDir(), "ext4"}
		testbed.Command(t, "mkfs.ext4", "-q", half)
		m.mount()
		t.Cleanup(func() { m.unmount(m.point) })
		pools = append(pools, filePool(name, m.point+"/pool", ""))
	}
	n := newNode(t, pools...)
	for pool, fits := range map[string]bool{"second": false, "other": true} {
		apart := []placement.Apart{{Group: "g", ClaimName: "data", Pool: "first"}, {Group: "g", ClaimName: "wal", Pool: pool}}
		claims := []placement.Demand{{Name: "data", Pool: "first"}, {Name: "wal", Pool: pool}}
		if _, err := placement.Fit(n.Capacity(), placement.Request{Claims: claims, Apart: apart}); (err == nil) != fits {
			t.Errorf("claims in first and %s give %v", pool, err)
		}
	}
}
