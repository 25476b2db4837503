// Package v1alpha1 holds the types of the berth.io API group. It describes
// objects and never acts on them.
//
// +kubebuilder:object:generate=true
// +groupName=berth.io
package v1alpha1

//go:generate go run sigs.k8s.io/controller-tools/cmd/controller-gen@v0.23.0 object crd paths=./... output:crd:dir=../../charts/berth/templates/crds

import (
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion identifies this API.
var GroupVersion = schema.GroupVersion{Group: "berth.io", Version: "v1alpha1"}

// Pool says which storage berth may use, and how it is handed out.
// A StorageClass names one with the parameter "pool".
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,categories=berth
// +kubebuilder:metadata:annotations={"helm.sh/resource-policy=keep","argocd.argoproj.io/sync-options=Prune=false,Delete=false"}
// +kubebuilder:validation:XValidation:rule=`size(self.metadata.name) <= 63 && !self.metadata.name.contains('.')`,message="metadata.name must be at most 63 lower-case letters, digits and '-'"
// +kubebuilder:printcolumn:name=Directory,type=string,JSONPath=`.spec.file.directory`
// +kubebuilder:printcolumn:name=Size,type=string,JSONPath=`.spec.file.size`
// +kubebuilder:printcolumn:name=Disks,type=string,JSONPath=`.spec.disks`
// +kubebuilder:printcolumn:name=Via,type=string,JSONPath=`.spec.whole.via`
// +kubebuilder:printcolumn:name=Nodes,type=string,JSONPath=`.spec.nodeSelector`,priority=1
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=`.metadata.creationTimestamp`
type Pool struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec PoolSpec `json:"spec"`
}

// PoolSpec sets exactly one of File, Whole and LVM.
//
// +kubebuilder:validation:XValidation:rule=`[has(self.file), has(self.whole), has(self.lvm)].exists_one(set, set)`,message="set exactly one of file, whole and lvm"
// +kubebuilder:validation:XValidation:rule=`!has(self.file) || !has(self.disks)`,message="a file pool uses a directory, not disks"
// +kubebuilder:validation:XValidation:rule=`!has(self.whole) || has(self.disks)`,message="select disks by paths, type, minSize, maxSize, model or serial"
// +kubebuilder:validation:XValidation:rule=`!has(self.lvm) || has(self.disks) != has(self.lvm.volumeGroup)`,message="set exactly one of disks and lvm.volumeGroup"
// +kubebuilder:validation:XValidation:rule=`has(self.file) == has(oldSelf.file) && has(self.lvm) == has(oldSelf.lvm)`,message="a Pool cannot change between file, whole and lvm: add another Pool"
type PoolSpec struct {
	// NodeSelector limits the Pool to matching nodes. Unset, it applies to all.
	//
	// +kubebuilder:validation:XValidation:rule=`!has(self.matchExpressions) || self.matchExpressions.all(e, has(e.values) && size(e.values) > 0 ? e.operator in ['In', 'NotIn'] : e.operator in ['Exists', 'DoesNotExist'])`,message="the operators are In and NotIn, with values, and Exists and DoesNotExist, without"
	NodeSelector *metav1.LabelSelector `json:"nodeSelector,omitempty"`
	// Disks selects the disks of a whole or lvm pool.
	Disks *DiskSelector `json:"disks,omitempty"`
	// File allocates volumes out of a directory, as loop-backed files.
	File *FilePool `json:"file,omitempty"`
	// Whole hands out each disk undivided.
	Whole *WholePool `json:"whole,omitempty"`
	// LVM allocates volumes out of the disks, or of an existing volume group.
	LVM *LVMPool `json:"lvm,omitempty"`
}

// DiskSelector matches the disks that satisfy every field that is set.
// An empty selector is refused.
//
// +kubebuilder:validation:XValidation:rule=`has(self.paths) && size(self.paths) > 0 || has(self.type) || has(self.minSize) || has(self.maxSize) || self.?model.orValue("") != "" || self.?serial.orValue("") != ""`,message="select disks by paths, type, minSize, maxSize, model or serial"
// +kubebuilder:validation:XValidation:rule=`!has(self.minSize) || !has(self.maxSize) || !quantity(string(self.minSize)).isGreaterThan(quantity(string(self.maxSize)))`,message="maxSize must not be below minSize"
type DiskSelector struct {
	// Paths are globs over device nodes and their links. Loop devices,
	// partitions and fabric-attached disks match only by path. A cloud's or a
	// hypervisor's disks match only by path or serial.
	//
	// +kubebuilder:validation:MaxItems=1024
	// +kubebuilder:validation:items:MaxLength=3072
	// +kubebuilder:validation:items:Pattern=`^([^\\\[]|\\[\s\S]|\[(\^([^\\\]-]|\\[\s\S])|([^\\\]^-]|\\[\s\S]))(-([^\\\]-]|\\[\s\S]))?(([^\\\]-]|\\[\s\S])(-([^\\\]-]|\\[\s\S]))?)*\])*$`
	// +kubebuilder:validation:items:XValidation:rule=`self.startsWith('/')`,message="must be an absolute path"
	// +kubebuilder:validation:items:XValidation:rule=`!self.contains('/../') && !self.endsWith('/..')`,message="must not contain '..'"
	// +kubebuilder:validation:items:XValidation:rule=`!self.contains('\n') && !self.contains('\x00')`,message="must not contain a line break or NUL"
	Paths []string `json:"paths,omitempty"`
	// Type is the kind of medium.
	Type DiskType `json:"type,omitempty"`
	// MinSize is the smallest disk that matches.
	//
	// +kubebuilder:validation:XValidation:rule=`quantity(string(self)).isGreaterThan(quantity('0'))`,message="must be greater than zero"
	MinSize *resource.Quantity `json:"minSize,omitempty"`
	// MaxSize is the largest disk that matches.
	//
	// +kubebuilder:validation:XValidation:rule=`quantity(string(self)).isGreaterThan(quantity('0'))`,message="must be greater than zero"
	MaxSize *resource.Quantity `json:"maxSize,omitempty"`
	// Model is a glob over the model that the disk reports.
	//
	// +kubebuilder:validation:Pattern=`^([^\\\[]|\\[\s\S]|\[(\^([^\\\]-]|\\[\s\S])|([^\\\]^-]|\\[\s\S]))(-([^\\\]-]|\\[\s\S]))?(([^\\\]-]|\\[\s\S])(-([^\\\]-]|\\[\s\S]))?)*\])*$`
	Model string `json:"model,omitempty"`
	// Serial is a glob over the serial number that the disk reports.
	//
	// +kubebuilder:validation:Pattern=`^([^\\\[]|\\[\s\S]|\[(\^([^\\\]-]|\\[\s\S])|([^\\\]^-]|\\[\s\S]))(-([^\\\]-]|\\[\s\S]))?(([^\\\]-]|\\[\s\S])(-([^\\\]-]|\\[\s\S]))?)*\])*$`
	Serial string `json:"serial,omitempty"`
	// AllowUnrecognizedData takes a disk whose first or last MiB is not zeros,
	// as wipefs leaves it. A disk with a known signature is still left alone.
	AllowUnrecognizedData bool `json:"allowUnrecognizedData,omitempty"`
}

// DiskType is a kind of medium.
//
// +kubebuilder:validation:Enum=NVMe;SSD;HDD
type DiskType string

// The kinds of medium that a DiskSelector can ask for.
const (
	DiskNVMe DiskType = "NVMe"
	DiskSSD  DiskType = "SSD"
	DiskHDD  DiskType = "HDD"
)

// FilePool keeps each volume in a preallocated file, so it needs no spare disk.
type FilePool struct {
	// Directory is the absolute path that holds the files.
	//
	// +kubebuilder:validation:MaxLength=3072
	// +kubebuilder:validation:XValidation:rule=`self.startsWith('/')`,message="must be an absolute path"
	// +kubebuilder:validation:XValidation:rule=`!(self + '/').contains('/../')`,message="must not contain '..'"
	// +kubebuilder:validation:XValidation:rule=`!self.matches(r'[\x00\n]')`,message="must not contain a line break or NUL"
	// +kubebuilder:validation:XValidation:rule=`self.split('/').filter(s, s != '' && s != '.') == oldSelf.split('/').filter(s, s != '' && s != '.')`,message="cannot change, because it holds the volumes: add another Pool"
	Directory string `json:"directory"`
	// Size caps the sum of the volumes. Unset, only the free space of the
	// filesystem under Directory does.
	//
	// +kubebuilder:validation:XValidation:rule=`quantity(string(self)).isGreaterThan(quantity('0'))`,message="must be greater than zero"
	Size *resource.Quantity `json:"size,omitempty"`
	// Reserve is how much of that filesystem volumes leave free. Unset, it is the
	// kubelet's eviction threshold on a filesystem that the kubelet watches, and
	// zero on any other.
	//
	// +kubebuilder:validation:XValidation:rule=`!quantity(string(self)).isLessThan(quantity('0'))`,message="must not be negative"
	Reserve *resource.Quantity `json:"reserve,omitempty"`
	// AllowUnguaranteedSpace makes volumes on a filesystem that cannot set space
	// aside for them, such as btrfs or ZFS. Their writes fail if it fills.
	AllowUnguaranteedSpace bool `json:"allowUnguaranteedSpace,omitempty"`
}

// WholePool gives each disk to one owner at a time.
//
// +kubebuilder:validation:XValidation:rule=`has(self.afterUse) || self.via.all(door, door == 'CSI')`,message="afterUse must say whether a disk is erased between pods (Wipe) or not (Keep)"
type WholePool struct {
	// Via lists the APIs through which pods may ask. The default is [CSI].
	//
	// +listType=set
	// +kubebuilder:default={CSI}
	// +kubebuilder:validation:MaxItems=8
	Via []Door `json:"via,omitempty"`
	// AfterUse says what happens to a disk between two pods that asked by
	// resource limit or ResourceClaim. It is required unless Via is just CSI. The
	// disk of a deleted PersistentVolumeClaim is always wiped.
	AfterUse AfterUse `json:"afterUse,omitempty"`
}

// Door is a Kubernetes API through which a pod asks for a disk.
//
// +kubebuilder:validation:Enum=CSI;DevicePlugin;DRA
type Door string

// The doors.
const (
	DoorCSI          Door = "CSI"
	DoorDevicePlugin Door = "DevicePlugin"
	DoorDRA          Door = "DRA"
)

// AfterUse says what the next tenant of a disk finds on it.
//
// +kubebuilder:validation:Enum=Wipe;Keep
type AfterUse string

// The choices for AfterUse.
const (
	AfterUseWipe AfterUse = "Wipe"
	AfterUseKeep AfterUse = "Keep"
)
