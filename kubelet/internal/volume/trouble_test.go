//go:build root

package volume_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

func TestRestartKeepsMountsAndTearsDownWithoutObjects(t *testing.T) {
	n, d := withClaim(t)
	pod := claiming("a", "data")
	pod.Spec.Containers[0].VolumeMounts[0].SubPath = "sub"
	write(t, n.start(pod).HostPath+"/rows", "kept")
	n.restart()
	clear(n.claims)
	clear(n.volumes)
	equal(t, read(t, n.start(pod).HostPath+"/rows"), "kept")
	refused(t, n.TearDown(t.Context(), "a"), "waiting for CSI driver csi.test")
	n.register(d)
	n.finish()
	equal(t, d.history(), "stage publish unpublish unstage")
}

func TestPodWaitsForADriverThatRegistersLate(t *testing.T) {
	n, pod := newNode(t), claiming("a", "data")
	n.bind("data", filesystem, once)
	refused(t, n.setUp(pod), `volume "v": waiting for CSI driver csi.test`)
	refused(t, n.mountsError(pod), "not set up")
	n.serve(stages)
	n.start(pod)
	n.finish()
}

func TestHungCallHoldsUpNoOtherPodAndIsUndone(t *testing.T) {
	n, d := withClaim(t)
	d.hangs = n.bind("slow", filesystem, once).Spec.CSI.VolumeHandle
	ctx, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	result := make(chan error, 1)
	go func() { result <- n.SetUp(ctx, claiming("stuck", "slow")) }()
	<-d.hung
	n.start(claiming("a", "data"))
	must(t, n.TearDown(t.Context(), "a"))
	giveUp()
	refused(t, <-result, "NodePublishVolume")
	refused(t, n.mountsError(claiming("stuck", "slow")), "not set up")
	n.finish()
}

func TestBareDirectoryIsNeverHandedOut(t *testing.T) {
	n, d := withClaim(t)
	pod := claiming("a", "data")
	d.lies = "publish"
	refused(t, n.setUp(pod), "nothing is mounted")
	d.lies = ""
	path := n.start(pod).HostPath
	write(t, path+"/rows", "kept")
	must(t, unix.Unmount(path, 0))
	refused(t, n.mountsError(pod), "not set up")
	equal(t, read(t, n.start(pod).HostPath+"/rows"), "kept")
	n.finish()
}

func TestTearDownStopsAtAMountThatTheDriverLeft(t *testing.T) {
	for call, want := range map[string]string{"unpublish": "busy", "unstage": "left"} {
		t.Run(call, func(t *testing.T) {
			n, d := withClaim(t)
			write(t, n.start(claiming("a", "data")).HostPath+"/rows", "kept")
			d.lies = call
			refused(t, n.TearDown(t.Context(), "a"), want)
			d.lies = ""
			n.finish()
			equal(t, read(t, n.start(claiming("b", "data")).HostPath+"/rows"), "kept")
			n.finish()
		})
	}
}

func TestDamagedRecordKeepsItsVolumeMountedUntilItIsRepaired(t *testing.T) {
	n, d := withClaim(t)
	path := n.start(claiming("a", "data")).HostPath
	n.start(claiming("b", "data"))
	write(t, path+"/rows", "kept")
	write(t, filepath.Dir(path)+"/vol_data.json", "{")
	must(t, n.TearDown(t.Context(), "b"))
	equal(t, d.history(), "stage publish stage publish unpublish")
	equal(t, read(t, n.start(claiming("a", "data")).HostPath+"/rows"), "kept")
	n.finish()
}

func TestDamagedRecordKeepsNoPodFromEnding(t *testing.T) {
	n, d := withClaim(t)
	write(t, filepath.Dir(n.start(claiming("a", "data")).HostPath)+"/vol_data.json", "")
	must(t, n.TearDown(t.Context(), "a"))
	equal(t, d.history(), "stage publish unpublish unstage")
	n.finish()
}

func TestCleaningNeverDeletesThroughALiveMount(t *testing.T) {
	n := newNode(t)
	// A neighbour on the same shared mount, with a mount of its own inside.
	theirs := filepath.Dir(n.dir) + "/theirs"
	write(t, theirs+"/rows", "kept")
	must(t, os.Mkdir(theirs+"/inner", 0o700))
	must(t, unix.Mount("tmpfs", theirs+"/inner", "tmpfs", 0, ""))
	write(t, theirs+"/inner/rows", "kept")

	inside := n.start(podWith("a", emptyDir(""))).HostPath + "/inside"
	must(t, os.Mkdir(inside, 0o700))
	must(t, os.Symlink(theirs, inside+"-link"))
	must(t, unix.Mount(theirs, inside, "", unix.MS_BIND|unix.MS_REC, ""))
	busy, err := os.Open(inside + "/rows")
	must(t, err)
	must(t, n.TearDown(t.Context(), "a"))
	must(t, busy.Close())
	equal(t, read(t, theirs+"/rows")+read(t, theirs+"/inner/rows"), "keptkept")
	must(t, unix.Unmount(theirs+"/inner", 0))
	n.finish()
}

func TestStuckFUSEMountsDoNotStopTearDown(t *testing.T) {
	n, _ := withClaim(t)
	whole, part, local := claiming("a", "data"), claiming("b", "data"), podWith("c", emptyDir(""))
	part.Spec.Containers[0].VolumeMounts[0].SubPath = "part"
	for _, pod := range []*corev1.Pod{whole, part, local} {
		inside := n.start(pod).HostPath + "/" + string(pod.UID)
		must(t, os.MkdirAll(inside+"/beneath", 0o700))
		must(t, unix.Mount("tmpfs", inside+"/beneath", "tmpfs", 0, ""))
		server, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
		must(t, err)
		must(t, unix.Mount("stuck", inside, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server)))
		defer unix.Close(server)
	}
	n.finish()
}

func TestNamesThatWouldLeaveThePodsDirectoryAreRefused(t *testing.T) {
	n := newNode(t)
	refused(t, n.TearDown(t.Context(), ""), "cannot name a directory")
	refused(t, n.setUp(podWith("..", emptyDir(""))), "cannot name a directory")
	pod := podWith("a", emptyDir(""))
	pod.Spec.Volumes[0].Name, pod.Spec.Containers[0].VolumeMounts[0].Name = "../v", "../v"
	refused(t, n.setUp(pod), "cannot name a directory")
	n.finish()
}

func TestDeadFUSEMountDoesNotStopTearDown(t *testing.T) {
	n := newNode(t)
	inside := n.start(podWith("a", emptyDir(""))).HostPath + "/inside"
	must(t, os.Mkdir(inside, 0o700))
	server, err := os.OpenFile("/dev/fuse", os.O_RDWR, 0)
	must(t, err)
	must(t, unix.Mount("dead", inside, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", server.Fd())))
	must(t, server.Close())
	n.finish()
}

func TestClaimFromAnEarlierBootIsPublishedAgain(t *testing.T) {
	n, d := withClaim(t)
	pod := claiming("a", "data")
	write(t, filepath.Dir(n.start(pod).HostPath)+"/published", "an earlier boot's ID")
	refused(t, n.mountsError(pod), "not set up")
	n.start(pod)
	equal(t, d.history(), "stage publish stage publish")
	n.finish()
}

func TestPodsComeAndGoTogetherOnOneClaim(t *testing.T) {
	n, _ := withClaim(t)
	var pods errgroup.Group
	for i := range 8 {
		pods.Go(func() (err error) {
			pod := claiming(fmt.Sprint("pod-", i), "data")
			for range 5 {
				err = errors.Join(err, n.setUp(pod), os.Chmod(n.PodDir(pod.UID)+"/volumes/kubernetes.io~csi/pv-data/mount/lost+found", 0o700))
				err = errors.Join(err, n.TearDown(t.Context(), pod.UID))
			}
			return err
		})
	}
	must(t, pods.Wait())
	n.finish()
}
