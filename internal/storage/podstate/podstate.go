// Package podstate reads a kubelet's directory to tell which pods exist, and which device
// numbers they have. It only reads, and in doubt says that a pod may still be there.
package podstate

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/rootdir"
)

// Kubelet is where a kubelet keeps its pods.
type Kubelet struct {
	// Dir is empty if storage serves no kubelet. PluginDir has its device checkpoint.
	Dir, PluginDir string
	// LikelyDir is Dir, or for a command that is told of no kubelet, that of berth's own.
	LikelyDir string
	Host      blockdev.Host
}

// ErrOtherDirectory means that a pod's absence proves nothing. A kubelet whose filesystem failed to
// mount makes a new, empty pods directory, so a pod is known to be gone only from the one that it was in.
var ErrOtherDirectory = errors.New("the kubelet's pods directory is not the one that it was last seen in; " +
	"if the kubelet's filesystem is not mounted, mount it, and if the pod has gone, use berth disk wipe")

// Absent says whether a pod's directory is absent, which Left needs for proof. If the one
// above it is missing too, the kubelet's directory may only be unmounted.
func Absent(podDirectory string) bool {
	if _, err := os.Lstat(podDirectory); podDirectory == "" || !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	_, err := os.Stat(filepath.Dir(podDirectory))
	return err == nil
}

// Gone is Absent for a pod's UID.
func (k Kubelet) Gone(uid string) bool {
	return k.Dir != "" && Absent(filepath.Join(k.Dir, "pods", uid))
}

// Directory returns where a pod's own directory is.
func (k Kubelet) Directory(pod types.UID) (string, error) {
	if k.Dir == "" {
		return "", errors.New("the kubelet's directory is not known")
	}
	if !ledger.ValidName.MatchString(string(pod)) {
		return "", fmt.Errorf("%w UID", model.ErrInvalid)
	}
	return filepath.Join(k.Dir, "pods", string(pod)), nil
}

// Stamp returns the stamp of the directory that a pod's is in, or zero if the pod's is not there.
func Stamp(podDirectory string) durable.Stamp {
	before := rootdir.StampOf(filepath.Dir(podDirectory))
	if _, err := os.Lstat(podDirectory); err != nil || before != rootdir.StampOf(filepath.Dir(podDirectory)) {
		return durable.Stamp{}
	}
	return before
}

// PodsOf returns the UIDs of the pods that a disk was given to.
func PodsOf(record ledger.Disk) []string {
	if record.Owner.Door == v1alpha1.DoorDRA {
		return strings.Fields(record.Tenancy.Pods)
	}
	return []string{string(record.Owner.UID)}
}

// Directories returns those whose going lets a disk be released.
func (k Kubelet) Directories(record ledger.Disk) (directories []string) {
	if record.PodDirectory != "" {
		return []string{record.PodDirectory}
	}
	if record.Tenancy.Phase == model.Ended && k.Dir != "" {
		for _, pod := range PodsOf(record) {
			directories = append(directories, filepath.Join(k.Dir, "pods", pod))
		}
	}
	return directories
}

// Left says whether a disk's pods are provably gone. If they are only absent from
// another directory than theirs, the error says so.
func (k Kubelet) Left(record ledger.Disk) (bool, error) {
	directories := k.Directories(record)
	if len(directories) == 0 {
		return false, nil
	}
	pods := filepath.Dir(directories[0])
	before := rootdir.StampOf(pods) // A filesystem may be mounted at any moment.
	if slices.ContainsFunc(directories, func(directory string) bool { return !Absent(directory) }) {
		return false, nil
	}
	stamped := record.PodsStamp != durable.Stamp{}
	// A claim that has ended has the kubelet's word for it.
	if stamped && before == record.PodsStamp && before == rootdir.StampOf(pods) || !stamped && record.Owner.Door == v1alpha1.DoorDRA {
		return true, nil
	}
	return false, fmt.Errorf("pod %s may still exist: %w", filepath.Base(directories[0]), ErrOtherDirectory)
}

// OwnerLeft says whether the pod that has a disk by limit is provably gone.
func (k Kubelet) OwnerLeft(record ledger.Disk) bool {
	left, _ := k.Left(record)
	return left && record.PodDirectory != ""
}

// Strayed says why a disk is set aside, if its pods are absent and not provably gone.
func (k Kubelet) Strayed(record ledger.Disk) error {
	_, err := k.Left(record)
	return err
}

// GivenRaw says whether a container may have, or be about to get, a disk's number by limit or by DRA.
func (k Kubelet) GivenRaw(record ledger.Disk) bool {
	switch {
	case record.Owner.UID == "" || record.Tenancy.FSType != "":
		return false
	case record.Owner.Door != v1alpha1.DoorDRA:
		return !Absent(record.PodDirectory)
	}
	return record.Tenancy.Phase == model.Prepared || slices.ContainsFunc(PodsOf(record), func(pod string) bool { return !k.Gone(pod) })
}

// InPod says whether a pod's directory names the volume. berth's kubelet publishes a
// volume afresh when its disk has a new number, and the pod's other containers keep the old one.
func (k Kubelet) InPod(volume string) bool {
	dir := filepath.Join(k.LikelyDir, "pods")
	pods, _ := os.ReadDir(dir)
	return volume != "" && slices.ContainsFunc(pods, func(pod fs.DirEntry) bool {
		return files.Exists(dir, pod.Name(), "volumes/kubernetes.io~csi", volume)
	})
}

// Published returns, by volume, the number at each path where a kubelet has had
// a raw volume published. A path with nothing bound over it has the zero Number.
func (k Kubelet) Published() map[string][]blockdev.Number {
	dir := filepath.Join(k.LikelyDir, "plugins/kubernetes.io/csi/volumeDevices/publish")
	numbers := map[string][]blockdev.Number{}
	volumes, _ := os.ReadDir(dir)
	for _, volume := range volumes {
		pods, _ := os.ReadDir(filepath.Join(dir, volume.Name()))
		for _, pod := range pods {
			var number blockdev.Number
			if mounted, _ := filesystem.At(filepath.Join(dir, volume.Name(), pod.Name())); mounted != nil && mounted.Block {
				number = mounted.Device
			}
			numbers[volume.Name()] = append(numbers[volume.Name()], number)
		}
	}
	return numbers
}

// Running is blockdev's, less the pods of other kubelets.
func (k Kubelet) Running() map[string][]string {
	pods := k.Host.RunningPods()
	for pod := range pods {
		if _, err := os.Lstat(filepath.Join(k.Dir, "pods", pod)); k.Dir != "" && errors.Is(err, fs.ErrNotExist) {
			delete(pods, pod)
		}
	}
	return pods
}
