package v1alpha1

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
	// FuseResource is the resource limit that gives a container /dev/fuse.
	FuseResource = "berth.io/fuse"
	// DiskResourcePrefix, followed by a Pool's name, is the resource limit that
	// gives a container whole disks of that Pool.
	DiskResourcePrefix = "disk.berth.io/"
)
