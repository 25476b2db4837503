package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// The resources of this API, as URLs and RBAC rules name them. None is namespaced.
const (
	PoolResource        = "pools"
	NodeStorageResource = "nodestorages"
	VolumeResource      = "volumes"
	VolumeMoveResource  = "volumemoves"
)

// AddToScheme registers this API's kinds.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &Pool{}, &PoolList{}, &NodeStorage{}, &NodeStorageList{}, &Volume{}, &VolumeList{}, &VolumeMove{}, &VolumeMoveList{})
	scheme.AddKnownTypes(GroupVersion, &SnapshotPolicy{}, &SnapshotPolicyList{}, &BackupPolicy{}, &BackupPolicyList{}, &Backup{}, &BackupList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}

// PoolList is a list of Pools.
//
// +kubebuilder:object:root=true
type PoolList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Pool `json:"items"`
}

// NodeStorageList is a list of NodeStorages.
//
// +kubebuilder:object:root=true
type NodeStorageList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []NodeStorage `json:"items"`
}

// VolumeList is a list of Volumes.
//
// +kubebuilder:object:root=true
type VolumeList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Volume `json:"items"`
}

// The names by which manifests refer to berth.
const (
	// CSIDriverName is the provisioner of berth's StorageClasses.
	CSIDriverName = "csi.berth.io"
	// PoolParameter is the StorageClass parameter that names a Pool.
	PoolParameter = "pool"
	// TopologyKey is the node label that pins a volume to its node.
	TopologyKey = "berth.io/node-id"
	// SpreadAnnotation, with one value on several claims of a pod, asks for a different disk for each.
	SpreadAnnotation = "berth.io/spread"
	// FuseResource is the resource limit that lets a container mount FUSE filesystems.
	FuseResource = "berth.io/fuse"
	// FuseDriverName is the CSI driver of the inline volumes through which a pod's containers share FUSE mounts.
	FuseDriverName = "fuse.berth.io"
	// DiskResourcePrefix, followed by a Pool's name, is the resource limit that
	// gives a container whole disks of that Pool.
	DiskResourcePrefix = "disk.berth.io/"
)
