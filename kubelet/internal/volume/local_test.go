//go:build root

package volume_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/internal/testbed"
)

func emptyDir(medium corev1.StorageMedium) corev1.VolumeSource {
	return corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: medium}}
}

func TestEmptyDirLastsAsLongAsItsPod(t *testing.T) {
	// As in Kubernetes, one in memory is sticky.
	for medium, modes := range map[corev1.StorageMedium][2]string{"": {"777:0", "2777:7"}, corev1.StorageMediumMemory: {"1777:0", "3777:7"}} {
		n, pod := newNode(t), podWith("a", emptyDir(medium))
		equal(t, access(t, n.start(podWith("plain", emptyDir(medium))).HostPath), modes[0])
		pod.Spec.SecurityContext.FSGroup = new(int64(7))
		mount := n.start(pod)
		equal(t, access(t, mount.HostPath), modes[1])
		equal(t, mount.Readonly, false)
		write(t, mount.HostPath+"/file", "kept")
		n.restart()
		equal(t, read(t, n.start(pod).HostPath+"/file"), "kept")
		n.finish()
	}
}

func TestMemoryEmptyDirIsBoundedByItsOwnOrThePodsLimit(t *testing.T) {
	n, limit := newNode(t), resource.MustParse("1Mi")
	own, pods := podWith("a", emptyDir("Memory")), podWith("b", emptyDir("Memory"))
	own.Spec.Volumes[0].EmptyDir.SizeLimit = &limit
	pods.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"memory": limit}
	for _, pod := range []*corev1.Pod{own, pods} {
		refused(t, os.WriteFile(n.start(pod).HostPath+"/big", make([]byte, 2<<20), 0o600), "no space")
	}
	n.finish()
}

func TestHostPathMustBeOfItsType(t *testing.T) {
	n, dir := newNode(t), t.TempDir()
	write(t, dir+"/file", "kept")
	must(t, unix.Mknod(dir+"/socket", unix.S_IFSOCK, 0))
	paths := map[corev1.HostPathType]string{
		"Directory": dir, "File": dir + "/file", "Socket": dir + "/socket", "CharDevice": os.DevNull, "BlockDevice": testbed.NewDisk(t, 1<<20).Path,
	}
	try := func(kind corev1.HostPathType, path string) error {
		return n.setUp(podWith("a", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path, Type: &kind}}))
	}
	for kind := range paths {
		refused(t, try(kind, dir+"/missing"), "no such file")
		for is, path := range paths {
			if is == kind {
				must(t, try(kind, path))
			} else {
				refused(t, try(kind, path), "is not a "+string(kind))
			}
		}
	}
	must(t, try("", dir+"/missing"))
	refused(t, try("", dir+"/../x"), "'..'")
	refused(t, try("FileOrCreate", dir+"/new/file"), "no such file")
	must(t, try("DirectoryOrCreate", dir+"/new/dir"))
	must(t, try("FileOrCreate", dir+"/new/file"))
	must(t, try("FileOrCreate", dir+"/file"))
	n.finish()
	equal(t, read(t, dir+"/file")+read(t, dir+"/new/file"), "kept")
}

func TestSubPathIsMadeAndReachedThroughLinksInsideItsVolume(t *testing.T) {
	n, pod := newNode(t), podWith("a", emptyDir(""))
	pod.Spec.SecurityContext.FSGroup = new(int64(7))
	root, mount := n.start(pod).HostPath, &pod.Spec.Containers[0].VolumeMounts[0]
	mount.SubPathExpr = "by/$(WHO)"
	refused(t, n.mountsError(pod), "variable WHO is empty")
	write(t, n.start(pod).HostPath+"/file", "mine")
	equal(t, access(t, root+"/by/a"), "2777:7")

	must(t, os.Symlink("by/a/file", root+"/link"))
	mount.SubPathExpr, mount.SubPath = "", "link"
	equal(t, read(t, n.start(pod).HostPath), "mine")
	n.finish()
}

func TestSubPathOutsideItsVolumeIsRefused(t *testing.T) {
	n, pod, outside := newNode(t), podWith("a", emptyDir("")), t.TempDir()
	root := n.start(pod).HostPath
	for link, to := range map[string]string{"absolute": outside, "up": "..", "dangling": outside + "/new", "loop": "loop"} {
		must(t, os.Symlink(to, root+"/"+link))
	}
	for sub, want := range map[string]string{
		"..": "outside", "a/../b": "outside", outside: "outside", "absolute": "outside", "absolute/new": "outside", "up": "outside",
		"dangling": "link to nothing", "dangling/new": "link to nothing", "loop": "too many links",
	} {
		pod.Spec.Containers[0].VolumeMounts[0].SubPath = sub
		refused(t, n.mountsError(pod), want)
	}
	equal(t, missing(outside+"/new"), true)
	n.finish()
}
