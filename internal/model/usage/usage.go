// Package usage says which container holds what, by joining a kubelet's
// PodResources with the ledger. It does no I/O, and nothing is ever released on its word.
package usage

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
)

// Kind is what sort of thing is held.
type Kind string

// The kinds.
const (
	// Disk is one whole disk, held by limit.
	Disk Kind = "Disk"
	// Claim is a PersistentVolumeClaim's volume, which may be a whole disk.
	Claim Kind = "Claim"
	// Device is all that a container has of one device plugin's resource.
	Device Kind = "Device"
	// ResourceClaim is one disk of a ResourceClaim, or all its other devices.
	ResourceClaim Kind = "ResourceClaim"
	// CPU is the CPUs that a container has to itself, or that a pod has for its other containers.
	CPU Kind = "CPU"
	// FUSE is a filesystem that a container has mounted through the agent.
	FUSE Kind = "FUSE"
)

// Holder is a container. What is not known of it is empty.
type Holder struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	Container string `json:"container"`
}

// Holding is one thing that a container holds, or that the ledger keeps for one.
type Holding struct {
	Holder
	Kind Kind `json:"kind"`
	// Resource is the name of the limit or the claim, or the type of a FUSE filesystem.
	Resource string `json:"resource"`
	// IDs are the kubelet's names for the devices or CPUs, or the volume's name.
	IDs []string `json:"ids"`
	// Disk is the identity of a whole disk, and Path its node while it is attached, or a FUSE mount's place in its container.
	Disk      model.DiskID `json:"disk,omitempty"`
	Path      string       `json:"path,omitempty"`
	Pool      string       `json:"pool,omitempty"`
	SizeBytes int64        `json:"sizeBytes,omitempty"`
	// PodUID is the node's name for the holder of a Disk or a FUSE mount.
	PodUID types.UID `json:"podUID,omitempty"`
	// Daemon and Shared are those of a FUSE mount.
	Daemon Daemon `json:"daemon,omitempty"`
	Shared bool   `json:"shared,omitempty"`
}

// Facts is what is known of one node. Any part may be missing.
type Facts struct {
	Resources []*podresourcesapi.PodResources
	Disks     []model.Disk
	Volumes   []model.Volume
	Pods      []*corev1.Pod
	Mounts    []Mount
	// ResourceClaims name the pods of a disk that Resources leave out.
	ResourceClaims []*resourceapi.ResourceClaim
}

// Join lists the holdings by holder. Every volume and held disk is among them.
func (f Facts) Join() []Holding {
	all := slices.Concat(f.byLimit(), f.byClaim(), f.byMount())
	slices.SortStableFunc(all, func(a, b Holding) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Pod, b.Pod), cmp.Compare(a.Container, b.Container),
			cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Resource, b.Resource), cmp.Compare(a.Disk, b.Disk), cmp.Compare(a.Path, b.Path))
	})
	return all
}

func (f Facts) byLimit() (all []Holding) {
	disks, listed := map[string]model.Disk{}, map[model.DiskID]bool{}
	for _, d := range f.Disks {
		disks[d.ID.Short()] = d
	}
	for _, pod := range f.Resources {
		pooled := pod.GetCpuIds()
		for _, c := range pod.GetContainers() {
			pooled = slices.DeleteFunc(slices.Clone(pooled), func(id int64) bool { return slices.Contains(c.GetCpuIds(), id) })
			holder := Holder{pod.GetNamespace(), pod.GetName(), c.GetName()}
			all = append(append(all, devices(holder, c, disks)...), others(holder, c, disks)...)
		}
		all = append(all, cpus(Holder{Namespace: pod.GetNamespace(), Pod: pod.GetName()}, pooled)...)
	}
	for _, h := range all {
		listed[h.Disk] = true
	}
	// PodResources leaves out init containers, and pods that are on their way out.
	for _, d := range f.Disks {
		if d.Owner.Door == v1alpha1.DoorDRA && !listed[d.ID] {
			all = append(all, f.byResourceClaim(d)...)
		} else if d.Owner.UID != "" && !listed[d.ID] {
			var holder Holder
			if i := slices.IndexFunc(f.Pods, func(pod *corev1.Pod) bool { return pod.UID == d.Owner.UID }); i >= 0 {
				holder = Holder{Namespace: f.Pods[i].Namespace, Pod: f.Pods[i].Name}
			}
			all = append(all, ofDisk(holder, v1alpha1.DiskResourcePrefix+d.Pool, d))
		}
	}
	return all
}

// byResourceClaim returns a disk's holding for each pod of the claim that has it, or one with no pod.
func (f Facts) byResourceClaim(d model.Disk) (all []Holding) {
	namespace, name := d.Tenancy.Namespace, cmp.Or(d.Tenancy.Name, string(d.Owner.UID))
	if i := slices.IndexFunc(f.ResourceClaims, func(c *resourceapi.ResourceClaim) bool { return c.UID == d.Owner.UID }); i >= 0 {
		namespace, name = f.ResourceClaims[i].Namespace, f.ResourceClaims[i].Name
		for _, user := range f.ResourceClaims[i].Status.ReservedFor {
			if user.Resource == "pods" {
				all = append(all, ofClaimedDisk(Holder{Namespace: namespace, Pod: user.Name}, name, d))
			}
		}
	}
	if len(all) == 0 {
		return []Holding{ofClaimedDisk(Holder{Namespace: namespace}, name, d)}
	}
	return all
}

func ofDisk(holder Holder, resource string, d model.Disk) Holding {
	return Holding{
		Holder: holder, Kind: Disk, Resource: resource, IDs: []string{d.ID.Short()},
		Disk: d.ID, Path: d.Path, Pool: d.Pool, SizeBytes: d.SizeBytes, PodUID: d.Owner.UID,
	}
}

func ofClaimedDisk(holder Holder, claim string, d model.Disk) Holding {
	held := ofDisk(holder, claim, d)
	held.Kind, held.PodUID = ResourceClaim, ""
	return held
}

// devices merges a container's entries: upstream makes one for each device and NUMA node.
func devices(holder Holder, c *podresourcesapi.ContainerResources, disks map[string]model.Disk) (all []Holding) {
	ids := map[string][]string{}
	for _, entry := range c.GetDevices() {
		ids[entry.GetResourceName()] = append(ids[entry.GetResourceName()], entry.GetDeviceIds()...)
	}
	for resource, held := range ids {
		rest := Holding{Holder: holder, Kind: Device, Resource: resource}
		for _, id := range slices.Compact(slices.Sorted(slices.Values(held))) {
			if d, ours := disks[id]; ours {
				all = append(all, ofDisk(holder, resource, d))
			} else {
				rest.IDs = append(rest.IDs, id)
			}
		}
		if len(rest.IDs) > 0 {
			all = append(all, rest)
		}
	}
	return all
}

func cpus(holder Holder, ids []int64) []Holding {
	if len(ids) == 0 {
		return nil
	}
	held := Holding{Holder: holder, Kind: CPU, Resource: string(corev1.ResourceCPU)}
	for _, id := range slices.Sorted(slices.Values(ids)) {
		held.IDs = append(held.IDs, strconv.FormatInt(id, 10))
	}
	return []Holding{held}
}

func others(holder Holder, c *podresourcesapi.ContainerResources, disks map[string]model.Disk) []Holding {
	all := cpus(holder, c.GetCpuIds())
	for _, claim := range c.GetDynamicResources() {
		held := Holding{Holder: holder, Kind: ResourceClaim, Resource: claim.GetClaimName(), IDs: []string{}}
		for _, r := range claim.GetClaimResources() {
			if d, ours := disks[r.GetDeviceName()]; ours && r.GetDriverName() == v1alpha1.DRADriverName {
				all = append(all, ofClaimedDisk(holder, claim.GetClaimName(), d))
			} else {
				held.IDs = append(held.IDs, r.GetDriverName()+"/"+r.GetPoolName()+"/"+r.GetDeviceName())
			}
		}
		if len(held.IDs) > 0 || len(claim.GetClaimResources()) == 0 {
			all = append(all, held)
		}
	}
	return all
}

// Stake is a claim or a pod, or a claim with a pod that uses it, whose data is at risk.
type Stake struct {
	Namespace string
	// Claim names a PersistentVolumeClaim.
	Claim, Pod string
}

// Stakes returns who a risk threatens, each once, in the order of the holdings.
func Stakes(risk model.Risk, holdings []Holding) (stakes []Stake) {
	volumes := map[string]bool{}
	for _, name := range risk.Volumes {
		volumes[name] = true
	}
	isDisk := func(id string) bool { return strings.HasSuffix(id, "/"+risk.Disk.Short()) }
	seen := map[Stake]bool{}
	for _, h := range holdings {
		stake := Stake{Namespace: h.Namespace, Pod: h.Pod}
		switch {
		case h.Kind == Claim && volumes[h.IDs[0]]:
			stake.Claim = h.Resource
		case risk.Disk == "" || h.Kind == Claim:
			continue
		case h.Disk != risk.Disk && (h.Kind != ResourceClaim || !slices.ContainsFunc(h.IDs, isDisk)):
			continue
		}
		if stake.Claim+stake.Pod != "" && !seen[stake] {
			seen[stake], stakes = true, append(stakes, stake)
		}
	}
	return stakes
}

func (f Facts) byClaim() (all []Holding) {
	paths := map[model.DiskID]string{}
	for _, d := range f.Disks {
		paths[d.ID] = d.Path
	}
	users := claimUsers(f.Pods)
	for _, v := range f.Volumes {
		if v.IsSnapshot() || v.Of != "" {
			continue
		}
		holders := users[types.NamespacedName{Namespace: v.ClaimNamespace, Name: v.ClaimName}]
		if len(holders) == 0 {
			holders = []Holder{{Namespace: v.ClaimNamespace}}
		}
		for _, holder := range holders {
			disk := model.DiskID(v.Disk)
			all = append(all, Holding{
				Holder: holder, Kind: Claim, Resource: v.ClaimName, IDs: []string{v.Name},
				Disk: disk, Path: paths[disk], Pool: v.Pool, SizeBytes: v.SizeBytes,
			})
		}
	}
	return all
}

// claimUsers returns the containers that use each claim, of the pods that have not ended.
func claimUsers(pods []*corev1.Pod) map[types.NamespacedName][]Holder {
	users := map[types.NamespacedName][]Holder{}
	for _, pod := range pods {
		if podspec.Ended(pod) {
			continue
		}
		for _, volume := range pod.Spec.Volumes {
			claim := types.NamespacedName{Namespace: pod.Namespace, Name: podspec.ClaimName(pod, volume)}
			if claim.Name == "" {
				continue
			}
			for _, container := range containersWith(pod, volume.Name) {
				if holder := (Holder{pod.Namespace, pod.Name, container}); !slices.Contains(users[claim], holder) {
					users[claim] = append(users[claim], holder)
				}
			}
		}
	}
	return users
}

// containersWith names the containers that have a volume. Init containers count
// only if they are sidecars, and if none is left the pod itself holds it.
func containersWith(pod *corev1.Pod, volume string) (names []string) {
	for _, c := range podspec.LongRunning(pod) {
		if slices.ContainsFunc(c.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume }) ||
			slices.ContainsFunc(c.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == volume }) {
			names = append(names, c.Name)
		}
	}
	if len(names) == 0 {
		return []string{""}
	}
	return names
}
