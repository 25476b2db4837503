package dra

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	cdi "tags.cncf.io/container-device-interface/specs-go"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/kubeletdir/prepared"
	"berth.io/berth/internal/storage/report"
)

const (
	cdiKind = v1alpha1.DRADriverName + "/claim"
	// cdiVersion is the first that has hostPath, and names that begin with a digit.
	cdiVersion = "0.5.0"
)

func cdiName(claim types.UID, device string) string { return string(claim) + "-" + device }

func (d *Driver) specFile(claim types.UID) string {
	return prepared.File(d.options.CDIDir, claim)
}

// describe writes the specification from which a runtime gives containers a claim's parts.
func (d *Driver) describe(claim types.UID, parts []part) error {
	spec, targets := cdi.Spec{Version: cdiVersion, Kind: cdiKind}, map[string][]string{}
	for _, p := range parts {
		targets[p.request] = append(targets[p.request], p.target)
	}
	for _, p := range parts {
		edits := d.edits(claim, p)
		if p.disk != nil {
			variable := "BERTH_DISKS_" + strings.ToUpper(strings.ReplaceAll(p.request, "-", "_"))
			edits.Env = []string{variable + "=" + strings.Join(targets[p.request], ",")}
		}
		spec.Devices = append(spec.Devices, cdi.Device{Name: cdiName(claim, p.name), ContainerEdits: edits})
	}
	if len(parts) == 0 {
		return nil
	}
	d.specs.Lock()
	defer d.specs.Unlock()
	return d.save(claim, spec, d.core.View().Claimables())
}

func (d *Driver) edits(claim types.UID, p part) (edits cdi.ContainerEdits) {
	bind := func(source, target string, readOnly bool, options ...string) {
		access := "rw"
		if readOnly {
			access = "ro"
		}
		edits.Mounts = append(edits.Mounts, &cdi.Mount{HostPath: source, ContainerPath: target, Options: append([]string{"bind", access}, options...)})
	}
	switch {
	case p.fsType != "":
		bind(filepath.Join(d.mountPoint(claim, p), dataDir), p.target, p.readOnly, "nosuid", "nodev")
	case p.disk != nil:
		node := &cdi.DeviceNode{Path: p.target, HostPath: p.disk.Link, Type: "b", Permissions: "rw"}
		if p.readOnly {
			node.Permissions = "r"
		}
		edits.DeviceNodes = append(edits.DeviceNodes, node)
	default:
		for _, f := range p.configured.Files {
			if f.Mount {
				bind(f.HostPath, f.ContainerPath, f.ReadOnly)
				continue
			}
			// A runtime does not follow a link.
			source, err := filepath.EvalSymlinks(f.HostPath)
			if err != nil {
				source = f.HostPath
			}
			edits.DeviceNodes = append(edits.DeviceNodes, &cdi.DeviceNode{Path: f.ContainerPath, HostPath: source, Permissions: f.Permissions})
		}
	}
	return edits
}

// save gives each raw disk the number that it has now, or none if it is away, and
// writes the specification if that differs. It needs no sync, since a kubelet
// prepares again after a reboot.
func (d *Driver) save(claim types.UID, spec cdi.Spec, disks []report.Claimable) error {
	numbers := map[string]blockdev.Number{}
	for _, disk := range disks {
		if disk.Owner.UID == claim {
			numbers[disk.Link] = d.guardedNumber(disk, spec)
		}
	}
	for _, device := range spec.Devices {
		for _, node := range device.ContainerEdits.DeviceNodes {
			node.Major, node.Minor = int64(numbers[node.HostPath].Major), int64(numbers[node.HostPath].Minor)
		}
	}
	text, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	path := d.specFile(claim)
	if old, _ := os.ReadFile(path); bytes.Equal(old, text) {
		return nil
	}
	draft := path + ".new"
	if err := errors.Join(os.MkdirAll(d.options.CDIDir, 0o755), os.WriteFile(draft, text, 0o644)); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// renumber follows disks to their new numbers. A container restarts without a
// new prepare, and must not get another disk that has taken the old one.
func (d *Driver) renumber() {
	d.specs.Lock()
	defer d.specs.Unlock()
	held := map[types.UID][]report.Claimable{}
	for _, disk := range d.core.View().Claimables() {
		if disk.Owner.Named() && disk.Tenancy.FSType == "" {
			held[disk.Owner.UID] = append(held[disk.Owner.UID], disk)
		}
	}
	for claim, disks := range held {
		spec, err := files.ReadJSON[cdi.Spec](d.specFile(claim))
		if err == nil {
			err = d.save(claim, spec, disks)
		}
		if files.IgnoreMissing(err) != nil {
			d.log.Error("cannot update a claim's CDI specification", "claim", claim, "error", err)
		}
	}
}

func (d *Driver) forget(claim types.UID) error {
	d.specs.Lock()
	defer d.specs.Unlock()
	return files.Remove(d.specFile(claim))
}
