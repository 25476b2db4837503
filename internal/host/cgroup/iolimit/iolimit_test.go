package iolimit_test

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/cgroup/iolimit"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

var device, limits = blockdev.Number{Major: 8, Minor: 1}, placement.IOLimits{ReadIOPS: 100, WriteBytesPerSecond: 4096}

// tree makes ordinary files, each with a limit for another device.
func tree(t *testing.T, files ...string) iolimit.Tree {
	dir := t.TempDir()
	for _, file := range files {
		path := filepath.Join(dir, file)
		testbed.Check(t, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte("8:16 rbps=5 wbps=max riops=max wiops=max\n"), 0o600))
	}
	return iolimit.Tree(dir)
}

func TestLimitsAreSetAndLiftedForThePodsOfEveryKubelet(t *testing.T) {
	cgroups := tree(t, "cgroup.controllers", "kubepods.slice/io.max", "kubepods_1a2b/io.max", "system.slice/io.max")
	testbed.Check(t, cgroups.Check(device, placement.IOLimits{}))
	testbed.WantError(t, cgroups.Check(device, limits), "lacks")
	testbed.Check(t, cgroups.Set(device, limits), cgroups.Check(device, limits))
	for group, limited := range map[string]bool{"kubepods.slice": true, "kubepods_1a2b": true, "system.slice": false} {
		text, err := os.ReadFile(filepath.Join(string(cgroups), group, "io.max"))
		if err != nil || (string(text) == "8:1 rbps=max wbps=4096 riops=100 wiops=max") != limited {
			t.Errorf("%s has %q (%v)", group, text, err)
		}
	}
	testbed.WantError(t, cgroups.Check(device, placement.IOLimits{}), "lacks")
	testbed.Check(t, cgroups.Set(device, placement.IOLimits{}), cgroups.Check(device, placement.IOLimits{}))
}

func TestOnlyAVolumeWithLimitsMindsThatNoneCanBeSet(t *testing.T) {
	for want, files := range map[string][]string{
		"is not cgroup v2":             {"blkio/tasks"},
		"has no cgroup of pods":        {"cgroup.controllers"},
		"io controller is not enabled": {"cgroup.controllers", "kubepods/cpu.max"},
	} {
		cgroups := tree(t, files...)
		testbed.WantError(t, cgroups.Set(device, limits), want)
		testbed.Check(t, cgroups.Set(device, placement.IOLimits{}))
	}
}
