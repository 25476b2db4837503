// Package volume readies a pod's volumes under the kubelet's directory, in
// upstream kubelet's layout, and takes them down again. All that it knows is on
// disk or in the mount table, so a restart loses nothing. It never deletes
// through a mount, and never hands out a bare directory in place of one.
package volume

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/kubelet/internal/csiclient"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/mounts"
)

// Objects reads what volumes refer to. A missing object is a NotFound error.
type Objects interface {
	ConfigMap(ctx context.Context, namespace, name string) (*corev1.ConfigMap, error)
	Secret(ctx context.Context, namespace, name string) (*corev1.Secret, error)
	PersistentVolumeClaim(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, error)
	PersistentVolume(ctx context.Context, name string) (*corev1.PersistentVolume, error)
	CSIDriver(ctx context.Context, name string) (*storagev1.CSIDriver, error)
}

// Config is what a Manager works with.
type Config struct {
	// KubeletDir is an absolute path.
	KubeletDir string
	Objects    Objects
	Drivers    *csiclient.Drivers
	// Token, if set, returns a current token of the pod's service account.
	Token func(context.Context, *corev1.Pod, *corev1.ServiceAccountTokenProjection) (string, error)
	// ControlPlane is nil unless the node has joined a cluster. Nothing is attached or expanded without it.
	ControlPlane ControlPlane
	// Event records one on a pod. It is needed if Refresh is called, or there is a ControlPlane.
	Event func(pod *corev1.Pod, kind, reason, message string)
	// ReserveDevice, if set, is asked before the block device of a local volume is opened for a pod, and may refuse.
	ReserveDevice func(ctx context.Context, pod types.UID, number uint64) error
	// Allocatable stands in for the limits that a pod does not set.
	Allocatable corev1.ResourceList
	Log         *slog.Logger
}

// Manager owns the pods' directories. Calls for one pod take turns, and those
// for different pods run together.
type Manager struct {
	config  Config
	bootID  func() ([]byte, error)
	pods    keylock.Locks[types.UID]
	volumes keylock.Locks[volumeID]
	asking  keylock.Locks[question]
	// refreshes has what cancels each Refresh that is running, by its pod's UID.
	refreshes sync.Map

	mu sync.Mutex
	// stale says why each volume is not up to date, as that was reported.
	stale map[podVolume]string
}

// New returns a Manager. It touches nothing until it is used.
func New(config Config) *Manager {
	return &Manager{
		config: config,
		stale:  map[podVolume]string{},
		bootID: sync.OnceValues(func() ([]byte, error) { return os.ReadFile("/proc/sys/kernel/random/boot_id") }),
	}
}

// SetUp makes the pod's directory, readies each volume that a container uses,
// and refreshes the files that come from objects. It is meant to be repeated,
// after an error too. A claim that is already mounted needs neither its objects
// nor its driver.
func (m *Manager) SetUp(ctx context.Context, pod *corev1.Pod) error {
	unlock, err := m.lockPod(ctx, pod.UID)
	if err != nil {
		return err
	}
	defer unlock()
	if err := os.MkdirAll(m.PodDir(pod.UID), 0o750); err != nil {
		return err
	}
	var failures []error
	used := usedVolumes(pod)
	for i := range pod.Spec.Volumes {
		if v := &pod.Spec.Volumes[i]; used[v.Name] {
			if err := m.setUp(ctx, pod, v); err != nil {
				failures = append(failures, fmt.Errorf("volume %q: %w", v.Name, err))
			}
		}
	}
	return errors.Join(failures...)
}

var errUnsupported = errors.New("its kind is not supported: use emptyDir, hostPath, configMap, secret, downwardAPI, projected, persistentVolumeClaim, ephemeral, nfs or csi")

func (m *Manager) setUp(ctx context.Context, pod *corev1.Pod, v *corev1.Volume) error {
	if v.HostPath != nil {
		return m.setUpHostPath(pod.UID, v.HostPath)
	}
	if claim := claimName(pod, v); claim != "" {
		return m.setUpClaim(ctx, pod, v, claim)
	}
	dir, err := m.localDir(pod, v)
	if err != nil {
		return err
	}
	if dir.projected {
		return m.project(ctx, pod, v, dir)
	}
	return m.makeDir(pod, dir)
}

func usedVolumes(pod *corev1.Pod) map[string]bool {
	used := map[string]bool{}
	for _, c := range lifecycle.AllContainers(pod) {
		for _, mount := range c.VolumeMounts {
			used[mount.Name] = true
		}
		for _, device := range c.VolumeDevices {
			used[device.Name] = true
		}
	}
	return used
}

// Unmount releases the pod's claims and unmounts everything in its directory,
// which stays. The pod's containers must have stopped.
func (m *Manager) Unmount(ctx context.Context, uid types.UID) error {
	unlock, err := m.lockPod(ctx, uid)
	if err != nil {
		return err
	}
	defer unlock()
	return m.unmount(ctx, uid)
}

// TearDown is Unmount, and then removes the pod's directory. After an error the
// directory is still there, and the call is to be repeated.
func (m *Manager) TearDown(ctx context.Context, uid types.UID) error {
	unlock, err := m.lockPod(ctx, uid)
	if err != nil {
		return err
	}
	defer unlock()
	if err := m.unmount(ctx, uid); err != nil {
		return err
	}
	return mounts.RemoveAll(m.PodDir(uid))
}

func (m *Manager) unmount(ctx context.Context, uid types.UID) error {
	m.stopRefresh(uid)
	m.forgetStale(uid)
	// Sub-paths hold their volume's filesystem, so they go before the claims.
	if err := teardown.UnmountBelow(filepath.Join(m.PodDir(uid), subPathsDir)); err != nil {
		return err
	}
	// The rest ends with the pod or stays on its server, so nothing that still uses it need be waited for.
	if err := teardown.DetachBelow(m.PodDir(uid), claimsDir, filepath.Join(volumesDir, pluginName(localDriver))); err != nil {
		return err
	}
	// Removing a mount point also frees its copies in other mount namespaces.
	if err := mounts.RemoveAll(filepath.Join(m.PodDir(uid), subPathsDir)); err != nil {
		return err
	}
	return m.releaseClaims(ctx, uid)
}

// Pods lists the pods that have a directory.
func (m *Manager) Pods() ([]types.UID, error) {
	names, err := subdirectories(filepath.Join(m.config.KubeletDir, podsDir))
	var uids []types.UID
	for _, name := range names {
		uids = append(uids, types.UID(name))
	}
	return uids, err
}

// PodDir returns the pod's directory.
func (m *Manager) PodDir(uid types.UID) string {
	return filepath.Join(m.config.KubeletDir, podsDir, string(uid))
}

func (m *Manager) lockPod(ctx context.Context, uid types.UID) (unlock func(), err error) {
	if err := checkName("pod UID", string(uid)); err != nil {
		return nil, err
	}
	return m.pods.Lock(ctx, uid)
}
