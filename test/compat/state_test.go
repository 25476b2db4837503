package compat_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

var stateToWrite = flag.String("write-state", "", "write the state of this `release` to testdata")

// place is where every fixture was written, since a state holds absolute paths. The test bed's /run is its own.
const place = "/run/berth-state"

// stored holds the files and devices of the pod db-0, with what each has been given.
func stored() map[string]string {
	return map[string]string{
		"/file/note":    "in a file volume",
		"/dev/raw":      "in a raw file volume",
		"/whole/note":   "on a whole disk",
		"$BERTH_DISKS":  "on a disk by limit",
		"/scratch/note": "on a disk by ResourceClaim",
		"/empty/note":   "in an emptyDir",
	}
}

func disks() []string { return []string{"a", "b", "c"} }

// machine makes place an empty directory until the test ends.
func machine(t *testing.T) {
	check(t, os.MkdirAll(place, 0o700))
	check(t, unix.Mount(t.TempDir(), place, "", unix.MS_BIND, ""))
	t.Cleanup(func() { check(t, unix.Unmount(place, unix.MNT_DETACH)) })
}

// boot attaches the disks that lie in place, and returns the berth of its root.
func boot(t *testing.T, order ...string) *berthnode.Berth {
	for _, name := range order {
		device := testbed.AttachLoop(t, filepath.Join(place, name+".img"), 0)
		t.Cleanup(func() { testbed.Command(t, "losetup", "--detach", device) })
		check(t, os.Symlink(device, filepath.Join(place, "disk-"+name)))
	}
	b := berthnode.New(t)
	b.Root = filepath.Join(place, "root")
	return b
}

func start(b *berthnode.Berth) { b.Start("--node-name", "fixture") }

// write is what make state-fixture runs.
func write(t *testing.T, archive string) {
	machine(t)
	for _, name := range disks() {
		testbed.Command(t, "truncate", "--size", "16M", filepath.Join(place, name+".img"))
	}
	b := boot(t, disks()...)
	start(b)
	b.Must("apply", "--wait", "--timeout", "2m", "-f", "testdata/state.yaml")
	for path, text := range stored() {
		b.Shell("db-0", fmt.Sprintf("echo %q | dd of=%s conv=fsync", text, path))
	}
	b.Apply("{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: nightly}, spec: {source: {persistentVolumeClaimName: file}}}")
	b.Shell("db-0", "echo after the snapshot > /file/later")
	pod := b.AwaitPod("db-0", podspec.Ready)
	check(t, os.WriteFile(filepath.Join(place, "pod-uid"), []byte(pod.UID), 0o600))
	b.Stop()
	// The images are loaded again at each start.
	testbed.Command(t, "tar", "--create", "--use-compress-program", "gzip -9", "--file", archive, "--sparse", "--sort", "name", "--numeric-owner",
		"--exclude", "./root/containerd", "--exclude", "./disk-?", "--directory", place, ".")
}

func TestTheStateOfEveryReleaseIsRead(t *testing.T) {
	if *stateToWrite != "" {
		t.Run("write", func(t *testing.T) { write(t, "testdata/state-"+*stateToWrite+".tar.gz") })
	}
	archives := must(filepath.Glob("testdata/state-*.tar.gz"))
	if len(archives) == 0 {
		t.Fatal("there is no fixture: run make state-fixture")
	}
	for _, archive := range archives {
		// Without the ledger, the labels and the mirror must say as much.
		for name, lost := range map[string][]string{"whole": nil, "without its ledger": {"--exclude", "ledger.db"}} {
			t.Run(filepath.Base(archive)+" "+name, func(t *testing.T) {
				machine(t)
				testbed.Command(t, "tar", append(lost, "--extract", "--file", archive, "--directory", place)...)
				b := boot(t, "c", "a", "b")
				start(b)
				readBack(t, b)
			})
		}
	}
}

func readBack(t *testing.T, b *berthnode.Berth) {
	if pod, uid := b.AwaitPod("db-0", podspec.Ready), string(must(os.ReadFile(filepath.Join(place, "pod-uid")))); string(pod.UID) != uid {
		t.Errorf("the pod is %s, and was %s", pod.UID, uid)
	}
	want := stored()
	want["/secret/word"], want["/settings/word"], want["/file/later"] = "in a Secret", "in a ConfigMap", "after the snapshot"
	for path, text := range want {
		if got := b.Shell("db-0", "head -n 1 "+path); got != text {
			t.Errorf("%s holds %.80q, want %q", path, got, text)
		}
	}
	if volumes, held := berthnode.Items[model.Volume](b, "volumes"), berthnode.Items[usage.Holding](b, "who"); len(volumes) != 4 || len(held) != 6 {
		t.Errorf("the volumes are %+v, and the pod holds %+v", volumes, held)
	}

	b.Must("apply", "--wait", "--timeout", "2m", "-f", "testdata/restore.yaml")
	b.AwaitPod("restore", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodSucceeded })
	if got := b.Must("logs", "restore"); got != want["/file/note"]+"\n" {
		t.Errorf("the snapshot holds %q", got)
	}

	// What a release stored can move too, with its snapshot.
	b.Apply("{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: later}, spec: {file: {directory: " + place + "/later, reserve: 0}}}")
	b.Must("volume", "move", "file", "--pool", "later")
	b.AwaitPod("db-0", podspec.Ready)
	if got, moved := b.Shell("db-0", "cat /file/note"), must(filepath.Glob(place+"/later/*.img")); got != want["/file/note"] || len(moved) != 2 {
		t.Errorf("after a move, the volume holds %q, and the pool %q", got, moved)
	}

	for _, args := range [][]string{
		{"check"}, {"disks", place + "/disk-a"}, {"doctor"}, {"pods"}, {"version"}, {"volumes"}, {"who"}, {"why", "db-0"},
		{"run", "--dry-run", "testdata/restore.yaml"},
	} {
		printsItsType(t, b, args...)
	}
}
