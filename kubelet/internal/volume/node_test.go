//go:build root

package volume_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/csiclient"
	"berth.io/berth/kubelet/internal/volume"
)

func TestMain(m *testing.M) { testbed.Main(m) }

type store[T any] map[string]*T

func (s store[T]) get(name string) (*T, error) {
	if object := s[name]; object != nil {
		return object, nil
	}
	return nil, apierrors.NewNotFound(corev1.Resource("objects"), name)
}

// node is a Manager, with the objects that it reads.
type node struct {
	*volume.Manager
	t       *testing.T
	dir     string
	drivers *csiclient.Drivers
	log     bytes.Buffer
	// plane is nil unless the node has joined.
	plane volume.ControlPlane
	// owned is the number of a device that is refused.
	owned  uint64
	events []string

	configMaps store[corev1.ConfigMap]
	secrets    store[corev1.Secret]
	claims     store[corev1.PersistentVolumeClaim]
	volumes    store[corev1.PersistentVolume]
	csiDrivers store[storagev1.CSIDriver]
}

func (n *node) ConfigMap(_ context.Context, _, name string) (*corev1.ConfigMap, error) {
	return n.configMaps.get(name)
}

func (n *node) Secret(_ context.Context, _, name string) (*corev1.Secret, error) {
	return n.secrets.get(name)
}

func (n *node) PersistentVolumeClaim(_ context.Context, _, name string) (*corev1.PersistentVolumeClaim, error) {
	return n.claims.get(name)
}

func (n *node) PersistentVolume(_ context.Context, name string) (*corev1.PersistentVolume, error) {
	return n.volumes.get(name)
}

func (n *node) CSIDriver(_ context.Context, name string) (*storagev1.CSIDriver, error) {
	return n.csiDrivers.get(name)
}

// newNode makes its directory a shared mount, as on a real node.
func newNode(t *testing.T) *node {
	top := t.TempDir()
	must(t, unix.Mount(top, top, "", unix.MS_BIND, ""))
	must(t, unix.Mount("", top, "", unix.MS_SHARED, ""))
	t.Cleanup(func() { must(t, unix.Unmount(top, unix.MNT_DETACH)) })
	n := &node{
		t: t, dir: filepath.Join(top, "kubelet dir"),
		configMaps: store[corev1.ConfigMap]{}, secrets: store[corev1.Secret]{}, csiDrivers: store[storagev1.CSIDriver]{},
		claims: store[corev1.PersistentVolumeClaim]{}, volumes: store[corev1.PersistentVolume]{},
	}
	n.restart()
	return n
}

// restart forgets all that is not on disk, registered drivers included.
func (n *node) restart() {
	n.drivers = csiclient.NewDrivers(func() {})
	n.Manager = volume.New(volume.Config{
		KubeletDir: n.dir, Objects: n, Drivers: n.drivers, ControlPlane: n.plane, Log: slog.New(slog.NewTextHandler(&n.log, nil)),
		Event: func(_ *corev1.Pod, _, reason, _ string) { n.events = append(n.events, reason) },
		ReserveDevice: func(_ context.Context, _ types.UID, number uint64) error {
			if number == n.owned {
				return errors.New("it is berth's")
			}
			return nil
		},
	})
}

// podWith returns a pod whose one container mounts source.
func podWith(name string, source corev1.VolumeSource) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: "default", UID: types.UID(name)},
		Spec: corev1.PodSpec{
			SecurityContext: &corev1.PodSecurityContext{},
			Volumes:         []corev1.Volume{{Name: "v", VolumeSource: source}},
			Containers:      []corev1.Container{{Name: "c", VolumeMounts: []corev1.VolumeMount{{Name: "v", MountPath: "/v"}}}},
		},
	}
}

func (n *node) setUp(pod *corev1.Pod) error { return n.SetUp(n.t.Context(), pod) }

func (n *node) mountsError(pod *corev1.Pod) error {
	_, _, err := n.Mounts(pod, &pod.Spec.Containers[0], nil)
	return err
}

func (n *node) start(pod *corev1.Pod) *runtimeapi.Mount {
	n.t.Helper()
	must(n.t, n.setUp(pod))
	mounts, _, err := n.Mounts(pod, &pod.Spec.Containers[0], map[string]string{"WHO": pod.Name})
	must(n.t, err)
	return mounts[0]
}

// finish tears down every pod, and checks that nothing is left.
func (n *node) finish() {
	n.t.Helper()
	uids, err := n.Pods()
	must(n.t, err)
	for _, uid := range uids {
		must(n.t, n.TearDown(n.t.Context(), uid))
	}
	uids, err = n.Pods()
	must(n.t, err)
	equal(n.t, len(uids), 0)
	if table := read(n.t, "/proc/self/mountinfo"); strings.Contains(table, filepath.Dir(n.dir)+"/") {
		n.t.Errorf("mounts are left under %s:\n%s", n.dir, table)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got error %v, want one with %q", err, want)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

func write(t *testing.T, path, text string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(t, os.WriteFile(path, []byte(text), 0o600))
}

// access gives a file's mode and group, as in "2770:1000".
func access(t *testing.T, path string) string {
	t.Helper()
	var stat unix.Stat_t
	must(t, unix.Stat(path, &stat))
	return fmt.Sprintf("%o:%d", stat.Mode&0o7777, stat.Gid)
}

func missing(path string) bool {
	_, err := os.Lstat(path)
	return os.IsNotExist(err)
}
