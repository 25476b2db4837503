package generic

import (
	"cmp"
	"path"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"berth.io/berth/api/v1alpha1"
)

func parseFile(name string, text []byte) (config, error) {
	node, err := document(name, text)
	if err != nil {
		return config{}, err
	}
	var c config
	root, listed := value{reader: &reader{origin: name}, node: node}, false
	devices := func(list value) {
		listed = list.node.ShortTag() != "!!null"
		list.list(func(v value) {
			device := readSpec(v)
			if slices.ContainsFunc(c.devices, func(d spec) bool { return d.name == device.name }) {
				v.failf("the name %q is used twice; give one device several groups", device.name)
			}
			if c.devices = append(c.devices, device); len(c.devices) > maxResources {
				v.failf("there are more than %d devices", maxResources)
			}
		})
	}
	ignore := func(v value) { c.ignored = append(c.ignored, v.field) }
	root.mapping(fields{
		"devices": devices,
		"device":  devices,
		"domain": func(v value) {
			if c.domain = v.text(); c.domain != "" {
				if err := checkDomain(c.domain); err != nil {
					v.failf("%v", err)
				}
			}
		},
		"listen":           ignore,
		"log-level":        ignore,
		"plugin-directory": ignore,
	})
	if !listed {
		root.failf("devices: is required; write \"devices: []\" to offer none")
	}
	return c, root.err
}

func parseFlag(origin, text string) (spec, error) {
	node, err := document(origin, []byte(text))
	if err != nil {
		return spec{}, err
	}
	root := value{reader: &reader{origin: origin, flag: true}, node: node}
	device := readSpec(root)
	return device, root.err
}

func readSpec(v value) (s spec) {
	v.mapping(fields{
		"name": func(v value) {
			if s.name = v.text(); len(validation.IsDNS1123Label(s.name)) > 0 {
				v.failf("%q must be at most 63 lower-case letters, digits and inner dashes", s.name)
			}
		},
		"via": func(v value) {
			door := v1alpha1.Door(v.text())
			if s.claimed = door == v1alpha1.DoorDRA; !s.claimed && door != v1alpha1.DoorDevicePlugin {
				v.failf("%q must be DevicePlugin or DRA", door)
			}
		},
		"groups": func(v value) { v.list(func(v value) { s.groups = append(s.groups, readGroup(v)) }) },
	})
	if s.name == "" {
		v.failf("name is required")
	}
	if len(s.groups) == 0 {
		v.failf("groups is required")
	}
	return s
}

func readGroup(v value) group {
	g := group{count: 1}
	v.mapping(fields{
		"count": func(v value) { g.count = v.count() },
		"paths": func(v value) { v.list(func(v value) { g.paths = append(g.paths, readPath(v)) }) },
		"usb":   func(v value) { v.list(func(v value) { g.usb = append(g.usb, readUSB(v)) }) },
	})
	if (len(g.paths) == 0) == (len(g.usb) == 0) {
		v.failf("needs exactly one of paths and usb")
	}
	return g
}

func readPath(v value) pathSpec {
	p := pathSpec{limit: 1}
	v.mapping(fields{
		"path": func(v value) {
			p.glob = readAbsolute(v)
			for part := range strings.SplitSeq(p.glob, "/") {
				if _, err := path.Match(part, ""); err != nil {
					v.failf("%q is not a valid glob", p.glob)
				}
			}
		},
		"mountPath": func(v value) { p.mountPath = readAbsolute(v) },
		"permissions": func(v value) {
			if p.permissions = v.text(); strings.Trim(p.permissions, "rwm") != "" {
				v.failf("%q must be made of r, w and m", p.permissions)
			}
		},
		"type": func(v value) {
			kind := v.text()
			if p.mount = kind == "Mount"; !p.mount && kind != "Device" && kind != "" {
				v.failf("%q must be Device or Mount", kind)
			}
		},
		"readOnly": func(v value) { p.readOnly = v.boolean() },
		"optional": func(v value) { p.optional = v.boolean() },
		"limit":    func(v value) { p.limit = v.count() },
	})
	if p.glob == "" {
		v.failf("path is required")
	}
	if p.readOnly && !p.mount && p.permissions == "" {
		v.failf("readOnly applies only to type Mount; for a Device, write \"permissions: r\"")
	}
	p.permissions = cmp.Or(p.permissions, "mrw")
	return p
}

func readAbsolute(v value) string {
	const pathMax = 4096
	text := v.text()
	switch {
	case len(text) >= pathMax:
		v.failf("is longer than %d bytes", pathMax-1)
	case text != "" && (!path.IsAbs(text) || strings.ContainsRune(text, 0) || slices.Contains(strings.Split(text, "/"), "..")):
		v.failf("%q must be an absolute path without \"..\"", text)
	}
	return text
}

func readUSB(v value) (u usbSpec) {
	ids := 0
	v.mapping(fields{
		"vendor":  func(v value) { u.vendor = readUSBID(v); ids++ },
		"product": func(v value) { u.product = readUSBID(v); ids++ },
		"serial":  func(v value) { u.serial = v.text() },
	})
	if ids < 2 {
		v.failf("vendor and product are required")
	}
	return u
}

func readUSBID(v value) uint16 {
	text := v.text()
	digits, prefixed := strings.CutPrefix(strings.ToLower(text), "0x")
	// In a file, generic-device-plugin takes a bare number for decimal or octal,
	// which its author may or may not have meant.
	if !v.flag && !prefixed && v.node.ShortTag() == "!!int" {
		v.failf("%s could be decimal or hexadecimal; write it as lsusb does, in quotes", text)
	}
	id, err := strconv.ParseUint(digits, 16, 16)
	if err != nil {
		v.failf("%q must be up to four hexadecimal digits", text)
	}
	return uint16(id)
}
