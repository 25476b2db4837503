package doctor_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"berth.io/berth/internal/node/doctor"
	"berth.io/berth/internal/testbed"
)

func TestOnlyWhatIsMissingForTheGivenPurposesStopsANode(t *testing.T) {
	checks := []doctor.Check{
		{Name: "user", NeededFor: doctor.Pods, OK: true, Detail: "root"},
		{Name: "crun", NeededFor: doctor.Containerd, Detail: "install crun"},
		{Name: "lvm", NeededFor: doctor.LVM, Detail: "install lvm2"},
		{Name: "iptables", NeededFor: doctor.Bridge, Detail: "install iptables"},
	}
	testbed.Check(t, doctor.Require(checks, doctor.Pods, doctor.XFS))
	testbed.WantError(t, doctor.Require(checks, doctor.Pods, doctor.Containerd, doctor.Bridge), "crun: install crun\niptables: install iptables")
}

func TestAFaultNamesItsFixAndNothingIsMade(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	testbed.Check(t, os.WriteFile(filepath.Join(dir, "crun"), nil, 0o700))
	for _, c := range []struct {
		root, name, detail string
		ok                 bool
	}{
		{dir + "/new/root", "crun", dir + "/crun", true},
		{dir + "/new/root", "catatonit", "install the package catatonit", false},
		{dir + "/crun", "root directory", "not a directory", false},
		{dir + "/line\nbreak", "root directory", "--root", false},
	} {
		checks := doctor.Examine(c.root)
		got := checks[slices.IndexFunc(checks, func(got doctor.Check) bool { return got.Name == c.name })]
		if got.OK != c.ok || !strings.Contains(got.Detail, c.detail) {
			t.Errorf("got %+v, want %q", got, c.detail)
		}
	}
	if entries, err := os.ReadDir(dir); len(entries) != 1 || err != nil {
		t.Errorf("the directory has %v (%v)", entries, err)
	}
}
