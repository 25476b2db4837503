// Package dist_test installs berth in each way that a release offers, always into a
// temporary directory, and runs the quickstart with the checkout out of sight.
package dist_test

import (
	"encoding/json"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/node/doctor"
	"berth.io/berth/internal/testbed"
)

const version = "9.8.7"

func TestMain(m *testing.M) { testbed.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func runMake(t *testing.T, args ...string) {
	t.Helper()
	testbed.Command(t, "make", append([]string{"-C", testbed.Checkout(), "VERSION=" + version}, args...)...)
}

// quickstart uses what is installed under prefix, whose unit must start that command.
func quickstart(t *testing.T, prefix, command string) {
	t.Chdir(t.TempDir())
	// Only the test bed's namespace sees this mount.
	check(t, unix.Mount("tmpfs", testbed.Checkout(), "tmpfs", unix.MS_RDONLY, ""))
	defer func() { check(t, unix.Unmount(testbed.Checkout(), 0)) }()

	berth, share, root := filepath.Join(prefix, "bin", "berth"), filepath.Join(prefix, "share", "berth"), t.TempDir()
	t.Setenv("BERTH_ROOT", root)
	for _, want := range []string{"run 1 at", "run 2 at"} {
		contains(t, testbed.Command(t, berth, "run", "--image-archive", share+"/example.tar", share+"/examples/quickstart.yaml"), "/mnt fuse ", want)
	}
	testbed.Command(t, berth, "check")
	testbed.AssertNoLeaks(t, root)
	contains(t, testbed.Command(t, berth, "version"), "berth "+version+" ")
	contains(t, testbed.Command(t, filepath.Join(prefix, "bin", "kubectl-berth"), "--help"), "kubectl berth")
	contains(t, testbed.Command(t, "cat", prefix+"/lib/systemd/system/berth.service"), "\nExecStart="+command+" node $BERTH_FLAGS\n")
}

func TestMakeInstallRunsTheQuickstartAndUninstallLeavesNoFile(t *testing.T) {
	prefix := filepath.Join(t.TempDir(), "my prefix")
	runMake(t, "install", "PREFIX="+prefix)
	quickstart(t, prefix, `"`+prefix+`/bin/berth"`)

	runMake(t, "uninstall", "PREFIX="+prefix)
	check(t, filepath.WalkDir(prefix, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			t.Errorf("%s is left", path)
		}
		return err
	}))
}

func TestTheArchiveRunsTheQuickstart(t *testing.T) {
	dir := t.TempDir()
	runMake(t, "dist-archive-"+runtime.GOARCH, "DIST="+dir)
	testbed.Command(t, "tar", "-C", dir, "-xf", dir+"/berth-"+version+"-linux-"+runtime.GOARCH+".tar.gz")
	quickstart(t, dir+"/berth-"+version, "/usr/bin/env berth")
}

func TestTheDebRunsTheQuickstart(t *testing.T) {
	dir := t.TempDir()
	runMake(t, "dist-deb-"+runtime.GOARCH, "DIST="+dir)
	deb, tree := dir+"/berth_"+version+"_"+runtime.GOARCH+".deb", dir+"/tree"
	testbed.Command(t, "dpkg-deb", "--raw-extract", deb, tree)
	quickstart(t, tree+"/usr", `"/usr/bin/berth"`)
	contains(t, testbed.Command(t, "dpkg-deb", "--field", deb), "Version: "+version+"\n", "Architecture: "+runtime.GOARCH+"\n")
	t.Run("it names the packages that berth doctor does", func(t *testing.T) { namesItsPackages(t, deb, tree+"/usr/bin/berth") })
	t.Run("only an upgrade restarts it, and only removal stops it", func(t *testing.T) { drivesTheService(t, tree+"/DEBIAN") })
}

func namesItsPackages(t *testing.T, deb, berth string) {
	fields := func(names ...string) []string {
		return strings.FieldsFunc(testbed.Command(t, "dpkg-deb", append([]string{"--field", deb}, names...)...), func(r rune) bool { return strings.ContainsRune(" ,\n", r) })
	}
	required, named := fields("Depends"), fields("Depends", "Recommends", "Suggests")
	// With no programs to find, it names the package of each.
	for _, dir := range []string{"/usr/sbin", "/sbin"} {
		check(t, unix.Mount("tmpfs", dir, "tmpfs", unix.MS_RDONLY, ""))
		defer func() { check(t, unix.Unmount(dir, 0)) }()
	}
	cmd := exec.Command(berth, "doctor", "-o", "json", "--root", t.TempDir())
	cmd.Env = []string{"PATH=/nowhere"}
	output, _ := cmd.Output() // It fails, for lack of them.
	var checks struct{ Items []doctor.Check }
	check(t, json.Unmarshal(output, &checks))
	contains(t, string(output), "package crun", "package e2fsprogs", "package lvm2")
	for _, c := range checks.Items {
		among := named
		if slices.Contains([]doctor.Purpose{doctor.Pods, doctor.Containerd, doctor.Bridge, doctor.Volumes}, c.NeededFor) {
			among = required
		}
		if match := regexp.MustCompile(`install the package (\S+)`).FindStringSubmatch(c.Detail); match != nil && !slices.Contains(among, match[1]) {
			t.Errorf("%s is needed for %s, and is not among %q", match[1], c.NeededFor, among)
		}
	}
}

// drivesTheService runs the package's scripts with a systemctl that only repeats its arguments.
func drivesTheService(t *testing.T, scripts string) {
	dir := t.TempDir()
	check(t, os.WriteFile(dir+"/systemctl", []byte("#!/bin/sh\necho \"$@\"\n"), 0o755))
	t.Setenv("PATH", dir)
	check(t, os.MkdirAll("/run/systemd/system", 0o755)) // The test bed's /run is its own.
	defer os.RemoveAll("/run/systemd")
	for call, want := range map[string]string{
		"postinst configure":       "daemon-reload\n",
		"postinst configure 0.0.1": "daemon-reload\ntry-restart berth.service\n",
		"prerm upgrade 10.0.0":     "",
		"prerm remove":             "disable --now berth.service\n",
	} {
		words := strings.Fields(call)
		if got := testbed.Command(t, filepath.Join(scripts, words[0]), words[1:]...); got != want {
			t.Errorf("%s asked systemctl for %q, want %q", call, got, want)
		}
	}
}
