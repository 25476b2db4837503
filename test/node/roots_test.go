package node_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func poolIn(name, directory string) string {
	return fmt.Sprintf(`---
{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: %[1]s}, spec: {file: {directory: %[2]s}}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %[1]s}, provisioner: csi.berth.io, parameters: {pool: %[1]s}}
`, name, directory)
}

func TestACopyOfARunningRootHasItsOwnVolumesAndPods(t *testing.T) {
	b, twin := berthnode.New(t), berthnode.New(t)
	b.Start()
	b.Apply(poolIn("own", b.Root+"/own") + claim("files", "16Mi", "storageClassName: own") + usingClaim("files", "files", idle) +
		claim("raw", "16Mi", "volumeMode: Block") +
		pod("raw", "volumes: [{name: d, persistentVolumeClaim: {claimName: raw}}]", only(idle, "volumeDevices: [{name: d, devicePath: /dev/raw}]")))
	write := func(b *berthnode.Berth, word string) {
		b.Shell("files", "echo "+word+" | dd of=/data/note conv=fsync")
		b.Shell("raw", "echo "+word+" | dd of=/dev/raw conv=fsync")
	}
	want := func(b *berthnode.Berth, word string) {
		t.Helper()
		equal(t, "the file", b.Shell("files", "cat /data/note"), word)
		equal(t, "the device", b.Shell("raw", "head -n 1 /dev/raw"), word)
	}
	write(b, "before")
	was := b.AwaitPod("raw", podspec.Ready).Status.ContainerStatuses[0].ContainerID
	b.Detach()
	archive := filepath.Join(t.TempDir(), "root.tar")
	testbed.Command(t, "tar", "--create", "--file", archive, "--one-file-system", "--exclude", "cni-*", "--warning", "none", "--directory", filepath.Dir(b.Root), "root")
	testbed.Command(t, "tar", "--extract", "--file", archive, "--directory", filepath.Dir(twin.Root))
	b.Start()

	twin.Start()
	for _, name := range []string{"files", "raw"} {
		twin.AwaitPod(name, podspec.Ready)
	}
	want(twin, "before")
	write(twin, "after")
	twin.Apply(poolIn("own", twin.Root+"/own"))
	twin.Must("delete", "pod", "files", "raw")
	twin.Must("delete", "pvc", "files", "raw", "--yes")
	twin.Stop()
	want(b, "before")
	equal(t, "the original's container", b.AwaitPod("raw", podspec.Ready).Status.ContainerStatuses[0].ContainerID, was)
	b.Stop()
}

func TestAMovedRootsPodKeepsItsVolumeAndItsDisk(t *testing.T) {
	disk, b := testbed.NewDisk(t, 16<<20), berthnode.New(t)
	b.Start()
	b.Apply(fmt.Sprintf("{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: raw}, spec: {disks: {paths: [%s]}, whole: {via: [DevicePlugin], afterUse: Wipe}}}\n", disk.Link()) +
		claim("data", "16Mi") + usingClaim("files", "data", idle) + pod("disk", only(idle, "resources: {limits: {disk.berth.io/raw: 1}}")))
	b.Shell("files", "echo kept > /data/note")
	b.Shell("disk", "echo kept | dd of=$BERTH_DISKS conv=fsync")
	b.Stop()

	moved := filepath.Join(filepath.Dir(b.Root), "m")
	check(t, os.Rename(b.Root, moved))
	b.Root = moved
	b.Must("check")
	b.Start()
	b.AwaitPod("files", podspec.Ready)
	b.AwaitPod("disk", podspec.Ready)
	equal(t, "the file", b.Shell("files", "cat /data/note"), "kept")
	equal(t, "the disk", b.Shell("disk", "head -n 1 $BERTH_DISKS"), "kept")
}

func TestClaimsLeaveTheKubeletsMinimumFree(t *testing.T) {
	disk, dir := testbed.NewDisk(t, 512<<20), t.TempDir()
	testbed.Command(t, "mkfs.ext4", "-q", "-m", "0", disk.Path)
	check(t, unix.Mount(disk.Path, dir, "ext4", 0, ""))
	t.Cleanup(func() { testbed.Eventually(t, func() error { return unix.Unmount(dir, 0) }) })
	b := berthnode.New(t)
	b.Root = filepath.Join(dir, "r")
	b.Start("--min-free-disk", "50%")
	b.Apply(claim("small", "64Mi") + usingClaim("small", "small", idle))
	if result := b.Run(claim("large", "256Mi")+usingClaim("large", "large", idle), "apply", "--wait", "--timeout", "5s", "-f", "-"); result.Status == 0 {
		t.Error("a claim has taken the space that the kubelet keeps free")
	}
	images, err := filepath.Glob(b.Root + "/pool/*.img")
	check(t, err)
	equal(t, "the images", len(images), 1)
}
