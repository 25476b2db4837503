package node_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestProtectiveMountOptionsHoldInContainers(t *testing.T) {
	b, host := berthnode.New(t).Start(), t.TempDir()
	check(t, unix.Mount("tmpfs", host, "tmpfs", unix.MS_NOEXEC|unix.MS_NOSUID|unix.MS_NODEV, ""))
	defer func() { check(t, unix.Unmount(host, unix.MNT_DETACH)) }()
	b.Stop()
	b.Start() // So that containerd's namespace has that mount.
	const class = `{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: strict}, provisioner: csi.berth.io,
  parameters: {pool: default}, mountOptions: [noexec, nosuid, nodev]}` + "\n"
	b.Apply(class + claim("strict", "16Mi", "storageClassName: strict") + claim("plain", "16Mi") + pod("p",
		"volumes: [{name: s, persistentVolumeClaim: {claimName: strict}}, {name: p, persistentVolumeClaim: {claimName: plain}}, {name: h, hostPath: {path: "+host+"}}]",
		only(idle, "securityContext: {capabilities: {add: [SYS_ADMIN]}}", `volumeMounts: [{name: s, mountPath: /whole}, {name: s, mountPath: /ro, readOnly: true},
  {name: s, mountPath: /sub, subPath: sub}, {name: h, mountPath: /host}, {name: p, mountPath: /plain}]`)))
	for _, path := range []string{"/whole", "/ro", "/sub", "/host"} {
		contains(t, b.Shell("p", "grep ' "+path+" ' /proc/mounts"), "noexec", "nosuid", "nodev")
	}
	b.Shell("p", "cp /bin/busybox /plain/true; /plain/true; cp /bin/busybox /whole/true; mount -o remount,bind,exec /whole || true")
	fails(t, b.Run("", "exec", "p", "--", "sh", "-c", "/whole/true"), 126, "Permission denied")
	contains(t, b.Shell("p", "grep ' /ro ' /proc/mounts"), " ro,")
}

// imageWithNodes writes the example image with a node for a device at /disk, and at /declared/disk in a volume that it declares.
func imageWithNodes(t *testing.T, tag string, device uint64) string {
	var layer bytes.Buffer
	files := tar.NewWriter(&layer)
	check(t, files.WriteHeader(&tar.Header{Name: "declared/", Typeflag: tar.TypeDir, Mode: 0o755}))
	for _, path := range []string{"disk", "declared/disk"} {
		check(t, files.WriteHeader(&tar.Header{Name: path, Typeflag: tar.TypeBlock, Mode: 0o666, Devmajor: int64(unix.Major(device)), Devminor: int64(unix.Minor(device))}))
	}
	check(t, files.Close())
	image, err := tarball.ImageFromPath(testbed.Built(t, "example.tar"), nil)
	check(t, err)
	image, err = mutate.AppendLayers(image, static.NewLayer(layer.Bytes(), types.DockerUncompressedLayer))
	check(t, err)
	image, err = mutate.Config(image, v1.Config{Env: []string{"PATH=/bin:/usr/bin"}, Volumes: map[string]struct{}{"/declared": {}}})
	check(t, err)
	reference, err := name.NewTag(tag)
	check(t, err)
	archive := filepath.Join(t.TempDir(), "image.tar")
	check(t, tarball.WriteToFile(archive, reference, image))
	return archive
}

func TestADeviceNodeThatAPodWasNotGivenOpensNothing(t *testing.T) {
	b, disk := berthnode.New(t), testbed.NewDisk(t, 16<<20)
	check(t, os.WriteFile(disk.Path, []byte("SECRET"), 0))
	var node unix.Stat_t
	check(t, unix.Stat(disk.Path, &node))
	const image = "localhost/nodes:1"
	b.Start("--no-cgroups", "--image-archive", imageWithNodes(t, image, node.Rdev))

	const mounts = "volumeMounts: [{name: c, mountPath: /claim}, {name: e, mountPath: /empty}]"
	plant := fmt.Sprintf("for dir in /claim /empty; do mknod -m 666 $dir/disk b %d %d; done", unix.Major(node.Rdev), unix.Minor(node.Rdev))
	b.Apply(claim("c", "16Mi") + claim("raw", "16Mi", "volumeMode: Block") + strings.ReplaceAll(pod("p",
		"volumes: [{name: c, persistentVolumeClaim: {claimName: c}}, {name: e}, {name: raw, persistentVolumeClaim: {claimName: raw}}]",
		"initContainers: ["+container("plant", plant, mounts, "securityContext: {privileged: true}")+"]",
		"containers: ["+container("plain", idle, mounts)+", "+
			container("sealed", idle, mounts, "volumeDevices: [{name: raw, devicePath: /given}]", "securityContext: {readOnlyRootFilesystem: true, runAsUser: 7}")+", "+
			container("privileged", idle, "securityContext: {privileged: true}")+"]"), berthnode.Image, image))
	in := func(container, script string) berthnode.Result {
		return b.Run("", "exec", "p", "-c", container, "--", "sh", "-ec", script)
	}
	for _, container := range []string{"plain", "sealed"} {
		for _, path := range []string{"/disk", "/declared/disk", "/claim/disk", "/empty/disk"} {
			fails(t, in(container, "head -c 6 "+path), 1, path, "Permission denied")
		}
	}
	fails(t, in("plain", "touch /written"), 0)
	contains(t, in("sealed", "grep ' / ' /proc/mounts").Stdout, " ro,")
	equal(t, "a device that was given", in("sealed", "printf mine >/given; head -c 4 /given").Stdout, "mine")
	equal(t, "what a privileged container reads", in("privileged", "head -c 6 /disk").Stdout, "SECRET")
}

func TestARuntimeThatLeavesDevicesOpenIsRefused(t *testing.T) {
	b := berthnode.New(t).Start("--no-cgroups")
	wrapper := filepath.Join(b.Root, "containerd", "bin", "crun")
	script, err := os.ReadFile(wrapper)
	check(t, err)
	write(t, wrapper, strings.ReplaceAll(string(script), "nodev", "dev"))
	b.MustWith(pod("p", only(idle)), "apply", "-f", "-")
	eventuallyPrints(t, b, []string{"pods"}, "would open any disk")
}
