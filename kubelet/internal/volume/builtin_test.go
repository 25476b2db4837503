//go:build root

package volume_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
)

func (n *node) bindLocal(name string, mode corev1.PersistentVolumeMode, path string) *corev1.PersistentVolume {
	return n.bindTo(name, mode, once, corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: path}})
}

func grouped(pod *corev1.Pod, group int64) *corev1.Pod {
	pod.Spec.SecurityContext.FSGroup = &group
	return pod
}

func TestLocalDirectoryGetsItsOptionsAndTheFirstPodsGroup(t *testing.T) {
	n, dir := newNode(t), t.TempDir()
	write(t, dir+"/rows", "kept")
	n.bindLocal("data", filesystem, dir).Spec.MountOptions = []string{"noexec,noatime", "discard"}
	path := n.start(grouped(claiming("a", "data"), 7)).HostPath
	equal(t, path, n.PodDir("a")+"/volumes/kubernetes.io~local-volume/pv-data")
	var stat unix.Statfs_t
	must(t, unix.Statfs(path, &stat))
	equal(t, stat.Flags&(unix.ST_NOEXEC|unix.ST_NOATIME|unix.ST_RDONLY), unix.ST_NOEXEC|unix.ST_NOATIME)
	equal(t, access(t, n.start(grouped(claiming("b", "data"), 8)).HostPath+"/rows"), "660:7")

	reader := claiming("c", "data")
	reader.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	refused(t, os.Remove(n.start(reader).HostPath+"/rows"), "read-only")
	equal(t, len(n.Filesystems(reader)), 1)
	n.finish()
	equal(t, read(t, dir+"/rows"), "kept")
}

func TestCleaningNeverDeletesFromALocalVolume(t *testing.T) {
	n := newNode(t)
	dir := filepath.Dir(n.dir) + "/theirs" // On the same shared mount.
	write(t, dir+"/inner/rows", "kept")
	n.bindLocal("data", filesystem, dir)
	path := n.start(claiming("a", "data")).HostPath
	must(t, os.Mkdir(dir+"/later", 0o700))
	must(t, unix.Mount("tmpfs", dir+"/later", "tmpfs", 0, ""))
	write(t, dir+"/later/rows", "kept")
	busy, err := os.Open(path + "/inner/rows")
	must(t, err)
	refused(t, n.TearDown(t.Context(), "a"), "busy")

	// Nor does it without its record.
	must(t, os.RemoveAll(n.PodDir("a")+"/plugins"))
	refused(t, n.TearDown(t.Context(), "a"), "still mounted")
	n.start(claiming("a", "data"))
	write(t, n.PodDir("a")+"/plugins/kubernetes.io~local-volume/pv-data/vol_data.json", "{")
	must(t, busy.Close())
	must(t, n.TearDown(t.Context(), "a"))
	equal(t, read(t, dir+"/inner/rows")+read(t, dir+"/later/rows"), "keptkept")
	must(t, unix.Unmount(dir+"/later", 0))
	n.finish()
}

func TestLocalDeviceIsFormattedOnceAndMountedUntilItsLastPodGoes(t *testing.T) {
	n, disk := newNode(t), testbed.NewDisk(t, 16<<20)
	n.bindLocal("data", filesystem, disk.Link())
	reader := claiming("reader", "data")
	reader.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	refused(t, n.setUp(reader), "only reads")
	must(t, n.TearDown(t.Context(), "reader"))

	write(t, n.start(grouped(claiming("a", "data"), 7)).HostPath+"/rows", "kept")
	b := n.start(claiming("b", "data")).HostPath
	n.restart()
	must(t, n.TearDown(t.Context(), "a"))
	equal(t, read(t, b+"/rows")+" "+access(t, b), "kept 2775:7")
	n.finish()
	equal(t, read(t, n.start(claiming("c", "data")).HostPath+"/rows"), "kept")
	n.finish()
}

func TestLocalDeviceThatIsNotProvedBlankIsLeftAsItIs(t *testing.T) {
	scribble := func(offset int64) func(*node, string) {
		return func(n *node, path string) {
			device, err := os.OpenFile(path, os.O_WRONLY|os.O_SYNC, 0)
			must(n.t, err)
			defer device.Close()
			_, err = device.WriteAt([]byte("rows"), offset)
			must(n.t, err)
		}
	}
	for want, prepare := range map[string]func(n *node, path string){
		"data at byte 5000":     scribble(5000),
		"data at byte 4194304":  scribble(4 << 20),
		"data at byte 16777000": scribble(16777000),
		"a swap area":           func(n *node, path string) { testbed.Command(n.t, "mkswap", path) },
		"local.fsType is xfs": func(n *node, path string) {
			testbed.Command(n.t, "mkfs.ext4", "-q", path)
			n.volumes["pv-data"].Spec.Local.FSType = new("xfs")
		},
		"exclusive use": func(n *node, path string) {
			device, err := os.OpenFile(path, os.O_RDONLY|os.O_EXCL, 0)
			must(n.t, err)
			n.t.Cleanup(func() { must(n.t, device.Close()) })
		},
		"it is berth's": func(n *node, path string) {
			var stat unix.Stat_t
			must(n.t, unix.Stat(path, &stat))
			n.owned = stat.Rdev
		},
	} {
		t.Run(want, func(t *testing.T) {
			n, disk := newNode(t), testbed.NewDisk(t, 16<<20)
			n.bindLocal("data", filesystem, disk.Path)
			prepare(n, disk.Path)
			before := sha256.Sum256([]byte(read(t, disk.Path)))
			refused(t, n.setUp(claiming("a", "data")), want)
			refused(t, n.mountsError(claiming("a", "data")), "not set up")
			n.finish()
			equal(t, sha256.Sum256([]byte(read(t, disk.Path))), before)
		})
	}
}

func TestRawLocalVolumeIsItsDevice(t *testing.T) {
	n, disk := newNode(t), testbed.NewDisk(t, 8<<20)
	n.bindLocal("raw", corev1.PersistentVolumeBlock, disk.Link())
	pod := claiming("a", "raw")
	must(t, n.setUp(pod))
	_, devices, err := n.Mounts(pod, &corev1.Container{VolumeDevices: []corev1.VolumeDevice{{Name: "v", DevicePath: "/dev/raw"}}}, nil)
	must(t, err)
	must(t, os.WriteFile(devices[0].HostPath, []byte("rows"), 0))
	n.finish()
	equal(t, read(t, disk.Path)[:4], "rows")
}

func TestHostPathClaimIsHandedOverAsItIs(t *testing.T) {
	n, dir := newNode(t), t.TempDir()+"/made"
	n.bindTo("data", filesystem, once, corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: dir, Type: new(corev1.HostPathDirectoryOrCreate)}})
	equal(t, n.start(grouped(claiming("a", "data"), 7)).HostPath, dir)
	equal(t, access(t, dir), "755:0")
	must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	write(t, dir+"/rows", "kept")
	must(t, n.Abandon(t.Context(), "a"))
	n.finish()
	equal(t, read(t, dir+"/rows"), "kept")
	must(t, unix.Unmount(dir, 0))
}

func TestVolumeThatCannotBeMountedSaysWhy(t *testing.T) {
	n, dir := newNode(t), t.TempDir()
	n.join()
	write(t, dir+"/file", "")
	for want, prepare := range map[string]func(){
		"does not match node here": func() {
			term := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "rack", Operator: corev1.NodeSelectorOpExists}}}
			n.bindLocal("data", filesystem, dir).Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{term}}}
		},
		"no such file":        func() { n.bindLocal("data", filesystem, dir+"/missing") },
		"neither a directory": func() { n.bindLocal("data", filesystem, dir+"/file") },
		"not a block device":  func() { n.bindLocal("data", corev1.PersistentVolumeBlock, dir) },
		"must be absolute":    func() { n.bindLocal("data", filesystem, dir+"/../x") },
		"neither a host name": func() {
			n.bindTo("data", filesystem, once, corev1.PersistentVolumeSource{NFS: &corev1.NFSVolumeSource{Server: "-V", Path: "/"}})
		},
		"a kind that is not supported": func() {
			n.bindTo("data", filesystem, once, corev1.PersistentVolumeSource{ISCSI: &corev1.ISCSIPersistentVolumeSource{}})
		},
	} {
		prepare()
		refused(t, n.setUp(claiming("a", "data")), want)
		n.finish()
	}
}

func TestFilesystemThatDoesNotAnswerHoldsUpNeitherStatisticsNorThePodsEnd(t *testing.T) {
	n, pod := newNode(t), claiming("a", "data")
	n.bindLocal("data", filesystem, t.TempDir())
	path := n.start(pod).HostPath
	server, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(server)
	must(t, unix.Mount("stuck", path, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server)))
	equal(t, len(n.Filesystems(pod))+len(n.Filesystems(pod)), 0)
	n.finish()
}
