package dra

import (
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/report"
)

// FailingTaint keeps new claims from a device that has a fault.
const FailingTaint = v1alpha1.DRADriverName + "/failing"

// pcieRoot is the attribute that other drivers' devices have too.
const pcieRoot = "resource.kubernetes.io/pcieRoot"

// Device is a disk or a configured device, as a ResourceSlice lists it.
type Device struct {
	resourceapi.Device
	// Fault says what is wrong with it. It then has FailingTaint.
	Fault string
	// Held says that the ledger has a holder for it.
	Held bool
	// Returning says that it is on its way back from a claim, or waits for one that
	// is idle. No other claim should be allocated it yet.
	Returning bool
	disk      bool
}

// IsDisk tells a disk from a device that is offered by path or USB id.
func (d Device) IsDisk() bool { return d.disk }

// SetConfigured replaces the devices that are offered by path or USB id.
func (d *Driver) SetConfigured(devices []generic.Claimable) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(devices)+len(d.configured) > 0 {
		close(d.reconfigured)
		d.configured, d.reconfigured = devices, make(chan struct{})
	}
}

func (d *Driver) configuredDevices() []generic.Claimable {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.configured
}

// Devices lists what claims can have, and what they hold.
func (d *Driver) Devices() []Device {
	devices := Disks(d.core.View())
	for _, c := range d.configuredDevices() {
		device := newDevice(c.Name, "device")
		device.setText("resource", c.Resource)
		device.setText("path", c.Files[0].HostPath)
		if err := c.Check(); err != nil {
			device.fail(err.Error())
		}
		devices = append(devices, device)
	}
	return devices
}

// Published lists the Devices that belong in ResourceSlices. One that is Returning
// is left out, so that no pod is sent to wait for a long wipe.
func (d *Driver) Published() (devices []resourceapi.Device) {
	for _, device := range d.Devices() {
		if !device.Returning {
			devices = append(devices, device.Device)
		}
	}
	return devices
}

// Disks lists the disks among Devices.
func Disks(view *report.View) (devices []Device) {
	for _, c := range view.Claimables() {
		device := newDevice(c.ID.Short(), "disk")
		device.disk, device.Held = true, c.Owner.Named()
		device.Returning = c.Wiping || device.Held && c.Tenancy.Phase != model.Prepared
		device.Capacity = map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{"size": {Value: *resource.NewQuantity(c.SizeBytes, resource.BinarySI)}}
		// A selector that reads a missing attribute stops the whole allocation, so these are always there.
		for name, value := range map[resourceapi.QualifiedName]string{"pool": c.Pool, "type": string(c.Type), "model": c.Model, "serial": c.Serial} {
			device.setText(name, value)
		}
		device.Attributes["numaNode"] = resourceapi.DeviceAttribute{IntValue: new(int64(c.NUMANode))}
		if c.PCIeRoot != "" {
			device.setText(pcieRoot, c.PCIeRoot)
		}
		if c.Fault != "" {
			device.fail(c.Fault)
		}
		devices = append(devices, device)
	}
	return devices
}

func newDevice(name, kind string) Device {
	return Device{Device: resourceapi.Device{
		Name: name, Attributes: map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{"kind": {StringValue: &kind}},
	}}
}

func (d *Device) setText(name resourceapi.QualifiedName, text string) {
	text = strings.ToValidUTF8(text[:min(len(text), resourceapi.DeviceAttributeMaxValueLength)], "")
	d.Attributes[name] = resourceapi.DeviceAttribute{StringValue: &text}
}

func (d *Device) fail(fault string) {
	d.Fault, d.Taints = fault, []resourceapi.DeviceTaint{{Key: FailingTaint, Effect: resourceapi.DeviceTaintEffectNoSchedule}}
}
