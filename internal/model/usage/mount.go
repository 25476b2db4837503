package usage

import (
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
)

// Daemon is the state of the program that serves a FUSE mount.
type Daemon string

// The states.
const (
	DaemonAnswering Daemon = "Answering"
	// DaemonHung has not answered in time.
	DaemonHung Daemon = "Hung"
	// DaemonDead has ended, and left its mount.
	DaemonDead Daemon = "Dead"
	// DaemonUnknown could not be asked.
	DaemonUnknown Daemon = "Unknown"
)

// Mount is a FUSE filesystem that the agent has mounted for a container.
type Mount struct {
	PodUID    types.UID
	Container string
	// Shares are the container's device IDs of berth.io/fuse.
	Shares []string
	// Path is the container's, and Type the filesystem's.
	Path, Type string
	// Shared says that it is in a volume, where the pod's other containers see it.
	Shared bool
	Daemon Daemon
}

func (f Facts) byMount() (all []Holding) {
	for _, m := range f.Mounts {
		holder := f.podOf(m)
		holder.Container = m.Container
		all = append(all, Holding{Holder: holder, Kind: FUSE, Resource: m.Type, IDs: []string{}, Path: m.Path, PodUID: m.PodUID, Daemon: m.Daemon, Shared: m.Shared})
	}
	return all
}

// podOf can do with PodResources alone, which has no UIDs.
func (f Facts) podOf(m Mount) Holder {
	for _, pod := range f.Pods {
		if pod.UID == m.PodUID {
			return Holder{Namespace: pod.Namespace, Pod: pod.Name}
		}
	}
	for _, pod := range f.Resources {
		for _, c := range pod.GetContainers() {
			for _, devices := range c.GetDevices() {
				if devices.GetResourceName() == v1alpha1.FuseResource && slices.ContainsFunc(devices.GetDeviceIds(), func(id string) bool { return slices.Contains(m.Shares, id) }) {
					return Holder{Namespace: pod.GetNamespace(), Pod: pod.GetName()}
				}
			}
		}
	}
	return Holder{}
}
