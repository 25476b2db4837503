package inventory

import (
	"regexp"
	"slices"
	"strings"
)

var (
	// networkModels matches the lower-case models of the disks that clouds and
	// hypervisors attach on demand. Local NVMe disks have others: "Amazon EC2 NVMe
	// Instance Storage", Google's "nvme_card" and "Microsoft NVMe Direct Disk".
	networkModels = regexp.MustCompile(strings.Join([]string{
		`elastic block stor`,            // Amazon EBS, Alibaba
		`^persistentdisk|^nvme_card-pd`, // Google Persistent Disk and Hyperdisk
		`^msft nvme accelerator`,        // Azure
		`^virtual[ _]disk|^vmware`,      // Azure, Hyper-V, vSphere
		`^qemu`,                         // Cinder, Proxmox, KubeVirt, oVirt
		`^(block ?)?volume$`,            // Oracle, DigitalOcean, Hetzner, Linode
		`^vdisk$|^vdasd$|^spdk bdev`,    // Nutanix, PowerVM, SPDK targets
	}, "|"))
	// networkVendors are lower-case SCSI vendors that have no local disks.
	networkVendors = []string{"vmware", "msft", "qemu", "nutanix", "scw", "lio-org"}
)

// googleLocalSSD is the model of the one local disk that is known to come by virtio-scsi.
const googleLocalSSD = "ephemeraldisk"

// networkDisk says whether a cloud or a hypervisor provides the drive. Nothing
// tells where the storage behind a virtio or Xen disk is, so each counts as one.
func networkDisk(name, vendor, model string, route []string) bool {
	model = strings.ToLower(model)
	paravirtual := strings.HasPrefix(name, "xvd") || slices.ContainsFunc(route, func(step string) bool { return numbered(step, "virtio") })
	return paravirtual && model != googleLocalSSD || networkModels.MatchString(model) || slices.Contains(networkVendors, strings.ToLower(vendor))
}
