package inventory

import (
	"cmp"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"berth.io/berth/api/v1alpha1"
)

// readDrive reads a device that a driver provides: NVMe, SCSI, virtio and the rest.
func (r *reader) readDrive(a *attributes, d *device, dir string) {
	name, hardware := filepath.Base(dir), follow(dir, "device")
	d.Kind = Drive
	d.Fabric = slices.ContainsFunc([]string{"nbd", "rbd", "drbd", "rnbd", "etherd"}, func(prefix string) bool {
		return strings.HasPrefix(name, prefix)
	})
	if hardware == "" {
		d.Kind, d.below = Virtual, a.list(dir+"/slaves")
		d.ID, d.Identity = firmwareID("slot:", name), BySlot
		return
	}
	d.Model = a.text(hardware, "model")
	vendor := a.text(hardware, "vendor")
	var wwid, unit string // unit tells apart disks that share a controller's serial
	switch {
	case strings.HasPrefix(name, "nvme"):
		wwid, unit = a.text(dir, "wwid"), ":"+a.text(dir, "nsid")
		d.Type, d.Serial = v1alpha1.DiskNVMe, a.text(hardware, "serial")
		hardware = readControllers(a, d, hardware)
	case strings.HasPrefix(name, "sd"):
		wwid, d.Serial = a.text(hardware, "wwid"), serialPage(a.raw(hardware, "vpd_pg80"))
		if state := a.text(hardware, "state"); state != "" && state != "running" {
			d.Fault = "the kernel reports it " + state
		}
		if !meaningful(d.Serial) {
			d.Serial, unit = r.usbSerial(a, hardware)
		}
	default:
		d.Serial = cmp.Or(a.text(dir, "serial"), a.text(hardware, "serial"))
	}
	route := strings.Split(strings.TrimPrefix(hardware, filepath.Join(r.host.Sys, "devices")+"/"), "/")
	singlePort := r.readRoute(a, d, route)
	d.Network = networkDisk(name, vendor, d.Model, route)
	switch {
	case meaningful(wwid):
		d.ID, d.Identity = firmwareID("wwid:", wwid), ByWWID
		d.manyPorts = !singlePort && registered(wwid)
	// The serial of a card reader stays when the card changes.
	case meaningful(d.Serial) && !d.Removable:
		d.ID, d.Identity = firmwareID("serial:", strings.TrimPrefix(d.Model+":", ":")+d.Serial+unit), BySerial
	default:
		d.ID, d.Identity = firmwareID("slot:", slot(route)+unit), BySlot
	}
}

// registered says whether a WWID has a form that is unique in the world. The others
// are made of model and serial, and are as easily repeated: all of GCE's local SSDs have one.
func registered(wwid string) bool {
	form, _, _ := strings.Cut(wwid, ".")
	return form == "naa" || form == "eui" || form == "uuid"
}

// Worldwide says whether the disk's ID would mean the same disk on another machine. Where
// several machines may reach a disk, a lesser ID counts too: that can only withhold it.
func (d Disk) Worldwide() bool {
	// The serial of an EBS volume is the volume's ID.
	shared := d.Fabric || d.Model == "Amazon Elastic Block Store"
	_, wwid, _ := strings.Cut(string(d.ID), "wwid:") // A partition's ID ends in its disk's.
	return d.Identity == ByWWID && (shared || registered(wwid)) || d.Identity == BySerial && shared
}

// readControllers returns a controller of an NVMe namespace, whose device is
// either that or, with native multipathing, a subsystem that links to several.
func readControllers(a *attributes, d *device, hardware string) string {
	controllers := []string{hardware}
	if numbered(filepath.Base(hardware), "nvme-subsys") {
		controllers = nil
		for _, entry := range a.list(hardware) {
			if numbered(entry, "nvme") {
				controllers = append(controllers, follow(hardware, entry))
			}
		}
	}
	if len(controllers) == 0 {
		d.Fabric, d.Fault = true, "it has no path left"
		return hardware
	}
	for _, controller := range controllers {
		d.Fabric = d.Fabric || slices.Contains([]string{"tcp", "rdma", "fc", "loop"}, a.text(controller, "transport"))
	}
	return controllers[0]
}

// serialPage decodes SCSI's Unit Serial Number page.
func serialPage(page string) string {
	if len(page) < 4 || page[1] != 0x80 {
		return ""
	}
	length := int(page[2])<<8 | int(page[3])
	return tidy(page[4:min(len(page), 4+length)])
}

// usbSerial returns the serial of the USB device above a SCSI device, and the
// logical unit. It never goes on to a hub's.
func (r *reader) usbSerial(a *attributes, hardware string) (serial, unit string) {
	for dir := hardware; strings.Contains(strings.TrimPrefix(dir, r.host.Sys), "/usb"); dir = filepath.Dir(dir) {
		if a.text(dir, "idVendor") != "" {
			return a.text(dir, "serial"), ":" + hardware[strings.LastIndexByte(hardware, ':')+1:]
		}
	}
	return "", ""
}

// readRoute learns what the buses between the machine and the disk tell, and
// says whether one of them rules out a second path.
func (r *reader) readRoute(a *attributes, d *device, route []string) (singlePort bool) {
	dir, function := filepath.Join(r.host.Sys, "devices"), ""
	for _, step := range route {
		dir += "/" + step
		switch {
		case strings.HasPrefix(step, "pci") && strings.Contains(step, ":"):
			d.PCIeRoot = cmp.Or(d.PCIeRoot, step)
		case d.PCIeRoot != "" && len(step) >= len("0000:00:00.0") && strings.Count(step, ":") == 2 && step[len(step)-2] == '.':
			function = dir
		case numbered(step, "session"), strings.HasPrefix(step, "rport-"): // iSCSI, Fibre Channel
			d.Fabric = true
		case numbered(step, "host"):
			d.Fabric = d.Fabric || a.text(dir, "scsi_host/"+step+"/proc_name") == "ib_srp"
		case numbered(step, "usb"), numbered(step, "ata"):
			singlePort = true
		}
	}
	if function != "" {
		if node, err := strconv.Atoi(a.text(function, "numa_node")); err == nil && node >= 0 {
			d.NUMANode = node
		}
	}
	return singlePort
}

// slot spells a route without the numbers that depend on the order of discovery,
// as far as it stays unique without them.
func slot(route []string) string {
	var steps []string
	for _, step := range route {
		switch {
		case numbered(step, "virtio"), numbered(step, "host"), numbered(step, "nvme"), strings.HasPrefix(step, "target"):
		// SCSI's host:channel:target:unit, and SAS's names, which also start with the host.
		case strings.Count(step, ":") == 3, strings.HasPrefix(step, "port-"), strings.HasPrefix(step, "expander-"), strings.HasPrefix(step, "end_device-"):
			_, address, _ := strings.Cut(step, ":")
			steps = append(steps, address)
		default:
			steps = append(steps, step)
		}
	}
	return strings.Join(steps, "/")
}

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
