package generic

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
)

// These are generic-device-plugin's configuration, as it is written.
type (
	writtenFile struct {
		Devices []writtenDevice `json:"devices"`
		Device  []writtenDevice `json:"device"`
		Domain  string          `json:"domain"`

		Listen          yaml.Node `json:"listen"`
		LogLevel        yaml.Node `json:"log-level"`
		PluginDirectory yaml.Node `json:"plugin-directory"`
	}
	writtenDevice struct {
		Name   string         `json:"name"`
		Via    v1alpha1.Door  `json:"via"`
		Groups []writtenGroup `json:"groups"`
	}
	writtenGroup struct {
		Count int           `json:"count"`
		Paths []writtenPath `json:"paths"`
		USB   []writtenUSB  `json:"usb"`
	}
	writtenPath struct {
		Path        string `json:"path"`
		MountPath   string `json:"mountPath"`
		Permissions string `json:"permissions"`
		Type        string `json:"type"`
		ReadOnly    bool   `json:"readOnly"`
		Optional    bool   `json:"optional"`
		Limit       int    `json:"limit"`
	}
	writtenUSB struct {
		Vendor  yaml.Node `json:"vendor"`
		Product yaml.Node `json:"product"`
		Serial  string    `json:"serial"`
	}
)

// checker validates what was written, and applies the defaults.
type checker struct {
	errs field.ErrorList
	// flag is set for the value of --device.
	flag bool
}

func (c *checker) require(ok bool, at *field.Path, format string, args ...any) {
	if !ok {
		err := field.Forbidden(at, fmt.Sprintf(format, args...))
		if at == nil {
			err.Field = ""
		}
		c.errs = append(c.errs, err)
	}
}

func parseFile(name string, text []byte) (config, error) {
	if len(text) > maxConfigSize {
		return config{}, fmt.Errorf("%s: is larger than 1 MiB", name)
	}
	var file writtenFile
	document, err := manifest.DecodeConfig(name, text, &file)
	if err != nil {
		return config{}, err
	}
	c, parsed := checker{}, config{domain: file.Domain}
	c.require(file.Devices != nil || file.Device != nil, field.NewPath("devices"), `is required; write "devices: []" to offer none`)
	if file.Domain != "" {
		err := checkDomain(file.Domain)
		c.require(err == nil, field.NewPath("domain"), "%v", err)
	}
	for k, devices := range [][]writtenDevice{file.Devices, file.Device} {
		for i, d := range devices[:min(len(devices), maxResources+1)] {
			at := field.NewPath([]string{"devices", "device"}[k]).Index(i)
			c.require(!slices.ContainsFunc(parsed.devices, func(s spec) bool { return s.name == d.Name }), at, "the name %q is used twice; give one device several groups", d.Name)
			c.require(len(parsed.devices) != maxResources, at, "there are more than %d devices", maxResources)
			parsed.devices = append(parsed.devices, c.device(d, at))
		}
	}
	for key, value := range map[string]yaml.Node{"listen": file.Listen, "log-level": file.LogLevel, "plugin-directory": file.PluginDirectory} {
		if !value.IsZero() {
			parsed.ignored = append(parsed.ignored, key)
		}
	}
	slices.Sort(parsed.ignored)
	return parsed, document.Locate(c.errs)
}

func parseFlag(origin, text string) (device spec, _ error) {
	var written writtenDevice
	document, err := manifest.DecodeConfig(origin, []byte(text), &written)
	if c := (checker{flag: true}); err == nil {
		device = c.device(written, nil)
		err = document.Locate(c.errs)
	}
	if located, ok := errors.AsType[*manifest.Error](err); ok {
		for i := range located.Problems {
			located.Problems[i].Line = 0
		}
	}
	return device, err
}

func (c *checker) device(d writtenDevice, at *field.Path) spec {
	c.require(d.Name != "", at, "name is required")
	c.require(d.Name == "" || len(validation.IsDNS1123Label(d.Name)) == 0, at.Child("name"), "%q must be at most 63 lower-case letters, digits and inner dashes", d.Name)
	c.require(d.Via == "" || d.Via == v1alpha1.DoorDevicePlugin || d.Via == v1alpha1.DoorDRA, at.Child("via"), "%q must be DevicePlugin or DRA", d.Via)
	c.require(len(d.Groups) > 0, at, "groups is required")
	s := spec{name: d.Name, claimed: d.Via == v1alpha1.DoorDRA}
	for i, written := range d.Groups {
		at := at.Child("groups").Index(i)
		c.require((len(written.Paths) == 0) != (len(written.USB) == 0), at, "needs exactly one of paths and usb")
		g := group{count: c.count(written.Count, at.Child("count"))}
		for i, p := range written.Paths {
			g.paths = append(g.paths, c.path(p, at.Child("paths").Index(i)))
		}
		for i, u := range written.USB {
			at := at.Child("usb").Index(i)
			g.usb = append(g.usb, usbSpec{c.usbID(u.Vendor, at, "vendor"), c.usbID(u.Product, at, "product"), u.Serial})
		}
		s.groups = append(s.groups, g)
	}
	return s
}

// count checks a number of devices, where 0 means 1.
func (c *checker) count(n int, at *field.Path) int {
	c.require(n >= 0 && n <= maxDevices, at, "must be a whole number from 1 to %d, not %d", maxDevices, n)
	return max(n, 1)
}

func (c *checker) path(p writtenPath, at *field.Path) pathSpec {
	c.require(p.Path != "", at, "path is required")
	c.absolute(p.Path, at.Child("path"))
	c.absolute(p.MountPath, at.Child("mountPath"))
	for part := range strings.SplitSeq(p.Path, "/") {
		_, err := path.Match(part, "")
		c.require(err == nil, at.Child("path"), "%q is not a valid glob", p.Path)
	}
	c.require(strings.Trim(p.Permissions, "rwm") == "", at.Child("permissions"), "%q must be made of r, w and m", p.Permissions)
	c.require(p.Type == "" || p.Type == "Device" || p.Type == "Mount", at.Child("type"), "%q must be Device or Mount", p.Type)
	c.require(!p.ReadOnly || p.Type == "Mount" || p.Permissions != "", at, `readOnly applies only to type Mount; for a Device, write "permissions: r"`)
	return pathSpec{
		glob: p.Path, mountPath: p.MountPath, permissions: cmp.Or(p.Permissions, "mrw"),
		mount: p.Type == "Mount", readOnly: p.ReadOnly, optional: p.Optional, limit: c.count(p.Limit, at.Child("limit")),
	}
}

func (c *checker) absolute(text string, at *field.Path) {
	const pathMax = 4096
	c.require(len(text) < pathMax, at, "is longer than %d bytes", pathMax-1)
	clean := path.IsAbs(text) && !strings.ContainsRune(text, 0) && !slices.Contains(strings.Split(text, "/"), "..")
	c.require(text == "" || len(text) >= pathMax || clean, at, `%q must be an absolute path without ".."`, text)
}

func (c *checker) usbID(node yaml.Node, entry *field.Path, key string) uint16 {
	text := strings.TrimSpace(node.Value)
	digits, prefixed := strings.CutPrefix(strings.ToLower(text), "0x")
	id, err := strconv.ParseUint(digits, 16, 16)
	c.require(!node.IsZero(), entry, "vendor and product are required")
	c.require(node.IsZero() || err == nil, entry.Child(key), "%q must be up to four hexadecimal digits", text)
	// In a file, generic-device-plugin takes a bare number for decimal or octal,
	// which its author may or may not have meant.
	c.require(c.flag || prefixed || node.ShortTag() != "!!int", entry.Child(key), "%s could be decimal or hexadecimal; write it as lsusb does, in quotes", text)
	return uint16(id)
}
