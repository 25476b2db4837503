package disks_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestTheDisksExampleRunsAndWhoNamesItsThreeDisks(t *testing.T) {
	dir := t.TempDir()
	var paths []string
	for _, name := range []string{"a", "b", "c"} {
		d := testbed.NewDisk(t, 64<<20)
		if err := os.Symlink(d.Link(), filepath.Join(dir, "disk-"+name)); err != nil {
			t.Fatal(err)
		}
		paths = append(paths, d.Path)
	}
	b := berthnode.New(t).Start()
	b.Apply(strings.NewReplacer("/tmp/berth-example", dir, "sleep 20", "sleep 3600").Replace(string(read(t, example("disks.yaml")))))
	log := awaitText(t, func() string { return b.Must("logs", "disks") }, "the claim has seen 1 run(s)")
	if got := strings.Count(log, "has 67108864 bytes"); got != 2 {
		t.Errorf("the pod saw %d disks by limit:\n%s", got, log)
	}

	var named, held []string
	for _, h := range berthnode.Items[usage.Holding](b, "who") {
		named = append(named, h.Path)
		held = append(held, strings.Join([]string{h.Namespace, h.Pod, h.Container, string(h.Kind), h.Resource}, " "))
	}
	slices.Sort(named)
	slices.Sort(paths)
	want := []string{"default disks main Claim lasting", "default disks main Disk disk.berth.io/raw", "default disks main Disk disk.berth.io/raw"}
	if !slices.Equal(named, paths) || !slices.Equal(held, want) {
		t.Errorf("who names %q as %q, want %q as %q", named, held, paths, want)
	}
	table := b.Must("who", "--kubelet-dir", filepath.Join(b.Root, "kubelet"))
	contains(t, table, paths...)
	if others := berthnode.Items[usage.Holding](b, "who", "-n", "elsewhere"); len(others) > 0 {
		t.Errorf("another namespace holds %v", others)
	}

	// A full stop would end this pod, which never restarts, and so free its disks.
	b.Detach()
	defer b.Start()
	result := b.Run("", "who")
	ends(t, result, 1, "not the whole list")
	contains(t, result.Stdout, paths...)
}

func TestTheDeviceExampleReachesItsContainer(t *testing.T) {
	log := berthnode.New(t).Must("run", "--network", "none", "--image-archive", testbed.Built(t, "example.tar"),
		"--config", example("device/devices.yaml"), example("device/pod.yaml"))
	contains(t, log, "1,   9", "/dev/dice", "read 16 bytes")
}

func TestWhoKeepsThousandsOfSharesToOneLine(t *testing.T) {
	b := berthnode.New(t).Start("--domain", "example.com", "--device", `{name: zero, groups: [{paths: [{path: /dev/zero, mountPath: /dev/nought}]}]}`)
	b.Apply(tenant("greedy", "berth.io/fuse: 2000, example.com/zero: 1"))
	if got := b.Shell("greedy", "head -c 5 /dev/nought | wc -c"); got != "5" {
		t.Errorf("the container read %q bytes of its device", got)
	}
	table := b.Must("who")
	contains(t, table, "berth.io/fuse", "2000", "example.com/zero")
	if len(table) > 500 {
		t.Errorf("the table has %d bytes:\n%s", len(table), table)
	}
	if items := berthnode.Items[usage.Holding](b, "who"); len(items) != 2 || len(items[0].IDs) != 2000 {
		t.Errorf("the JSON has %d items, or lacks IDs", len(items))
	}
}

func TestRunWarnsOfAPoolThatSelectsNothing(t *testing.T) {
	away := &testbed.Disk{File: filepath.Join(t.TempDir(), "away")}
	manifests := pool("spare", "Wipe", away) + "---\n" + strings.Replace(string(read(t, example("device/pod.yaml"))), "example.com/random", "example.org/random", 1)
	result := berthnode.New(t).Run(manifests, "run", "--network", "none", "--image-archive", testbed.Built(t, "example.tar"),
		"--config", example("device/devices.yaml"), "--domain", "example.org", "-")
	ends(t, result, 0, "pool spare: it selects no disk")
}
