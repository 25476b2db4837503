// Package pressure_test runs the berth binary out of disk, on a small filesystem of its
// own, and out of memory, by a /proc/meminfo that only the test bed sees.
package pressure_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const (
	mi = 1 << 20
	// idle is a script that runs until it is told to stop.
	idle    = `trap 'exit 0' TERM; sleep 9999 & wait`
	scratch = "{name: v, emptyDir: {}}"
	// database is a StatefulSet whose pod db-0 has a claim at /data and an emptyDir at /v.
	database = `---
{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {selector: {matchLabels: {app: db}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 64Mi}}}}],
  template: {metadata: {labels: {app: db}}, spec: {volumes: [` + scratch + `], containers: [{name: c, image: "` + berthnode.Image + `",
    command: [sh, -c, "` + idle + `"], volumeMounts: [{name: data, mountPath: /data}, {name: v, mountPath: /v}]}]}}}}
`
)

// pod returns a document for a pod that runs a script with the volume at /v, and those fields in its container.
func pod(name, volume, script string, fields ...string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {volumes: [%s], containers: "+
		"[{name: c, image: %q, command: [sh, -c, %q], volumeMounts: [{name: v, mountPath: /v}], %s}]}}\n", name, volume, berthnode.Image, script, strings.Join(fields, ", "))
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// disk is a small filesystem that holds a berth's root.
type disk struct {
	t   *testing.T
	dir string
}

// onSmallDisk returns a berth that is not running yet. No block is kept back for root.
func onSmallDisk(t *testing.T, size int64) (*berthnode.Berth, disk) {
	device, d := testbed.NewDisk(t, size), disk{t, t.TempDir()}
	testbed.Command(t, "mkfs.ext4", "-q", "-m", "0", "-b", "4096", "-N", "4096", device.Path)
	check(t, unix.Mount(device.Path, d.dir, "ext4", 0, ""))
	// A claim's loop device may be detached late.
	t.Cleanup(func() { testbed.Eventually(t, func() error { return unix.Unmount(d.dir, 0) }) })
	b := berthnode.New(t)
	b.Root = filepath.Join(d.dir, "root")
	return b, d
}

func (d disk) free() int64 {
	var fs unix.Statfs_t
	check(d.t, unix.Statfs(d.dir, &fs))
	return int64(fs.Bavail) * fs.Bsize
}

// leave has a file that is no pod's take all but that much.
func (d disk) leave(free int64) {
	d.t.Helper()
	file, err := os.OpenFile(filepath.Join(d.dir, "others"), os.O_CREATE|os.O_RDWR, 0o600)
	check(d.t, err)
	defer file.Close()
	info, err := file.Stat()
	check(d.t, err)
	size := info.Size() + d.free() - free
	check(d.t, errors.Join(file.Truncate(size), unix.Fallocate(int(file.Fd()), 0, 0, size)))
}

// awaitEviction returns the pod once it has been evicted, with a message that has each of the parts.
func awaitEviction(t *testing.T, b *berthnode.Berth, name string, parts ...string) *corev1.Pod {
	t.Helper()
	pod := b.AwaitPod(name, podspec.Ended)
	for _, part := range parts {
		if !podspec.Evicted(pod) || !strings.Contains(pod.Status.Message, part) {
			t.Errorf("pod %s ended as %s: %q, without %q", name, pod.Status.Reason, pod.Status.Message, part)
		}
	}
	return pod
}

func disrupted(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.DisruptionTarget })
}

// untouched checks that the pod's first container has run all along.
func untouched(t *testing.T, b *berthnode.Berth, was *corev1.Pod) {
	t.Helper()
	now := b.AwaitPod(was.Name, func(*corev1.Pod) bool { return true })
	if !podspec.Ready(now) || now.Status.ContainerStatuses[0].ContainerID != was.Status.ContainerStatuses[0].ContainerID {
		t.Errorf("pod %s has the status %+v", was.Name, now.Status)
	}
}
