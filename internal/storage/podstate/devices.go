package podstate

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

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
		_, err := os.Lstat(filepath.Join(dir, pod.Name(), "volumes/kubernetes.io~csi", volume))
		return err == nil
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
