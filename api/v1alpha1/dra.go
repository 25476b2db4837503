package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// The names by which DRA objects refer to berth.
const (
	// DRADriverName is the driver in ResourceSlices and opaque configuration.
	DRADriverName = "dra.berth.io"
	// DiskClass is the DeviceClass of whole disks.
	DiskClass = "disk.berth.io"
	// DeviceClass is the DeviceClass of the devices that are configured by path or USB id.
	DeviceClass = "device.berth.io"
	// AllocateAnnotation, with the value AllocateImmediately, has a ResourceClaim
	// allocated before any pod uses it, and until it is deleted.
	AllocateAnnotation  = "dra.berth.io/allocate"
	AllocateImmediately = "immediate"
	// DeviceParametersKind is the kind of DeviceParameters.
	DeviceParametersKind = "DeviceParameters"
)

// DeviceParameters say how a container gets a disk of a ResourceClaim. They are
// the opaque configuration of a claim or its DeviceClass, and never an object.
//
// +kubebuilder:object:generate=false
type DeviceParameters struct {
	metav1.TypeMeta `json:",inline"`

	// ConfigMap names one whose keys are the other parameters. Those that are set
	// here override it.
	ConfigMap ConfigMapReference `json:"configMap,omitzero"`
	// DevicePath is where a raw disk appears. If it ends with a slash, it is the
	// directory in which the disks appear as 0, 1 and so on.
	DevicePath string `json:"devicePath,omitempty"`
	// ReadOnly forbids writing.
	ReadOnly *bool `json:"readOnly,omitempty"`
	// FSType is the filesystem of a mounted disk. The default is ext4.
	FSType string `json:"fsType,omitempty"`
	// MountPath has the disk formatted and mounted there. It too may end with a slash.
	MountPath string `json:"mountPath,omitempty"`
}

// ConfigMapReference names a ConfigMap.
//
// +kubebuilder:object:generate=false
type ConfigMapReference struct {
	Name string `json:"name"`
	// Namespace is required in a DeviceClass. A claim may name only its own.
	Namespace string `json:"namespace,omitempty"`
}
