// Package generic offers any device by path or USB id, from the configuration
// of generic-device-plugin and under the same device IDs. It never opens a
// device, and never offers a way to a disk that a Pool owns.
package generic

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/validation"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec"
)

// DefaultDomain is generic-device-plugin's, so that pods need no change.
const DefaultDomain = "squat.ai"

const (
	maxConfigSize = 1 << 20
	// maxDevices is a round number of IDs that fits server.MaxListSize.
	maxDevices = 75_000
	// maxResources leaves inotify instances, of which a user has 128, for others.
	maxResources = 64
)

// Source holds the values of the flags that describe devices. The zero value has none.
type Source struct {
	// File is --config.
	File string
	// Devices holds each --device. One replaces the file's device of the same name.
	Devices []string
	// Domain is --domain. If it is empty, the file's or DefaultDomain applies.
	Domain string
}

// Check reads the source, and returns what is wrong with it: where, in which
// field and why.
func (s Source) Check() error {
	_, err := s.load()
	return err
}

// config is a Source that has been read, with defaults applied.
type config struct {
	domain  string
	devices []spec
	// ignored names the file's keys that configure a process, not its devices.
	ignored []string
}

// spec is one resource.
type spec struct {
	name   string
	groups []group
	// claimed offers it through DRA, and not as a resource limit.
	claimed bool
}

// group describes host files that a container gets together. It has paths or usb.
type group struct {
	count int
	paths []pathSpec
	usb   []usbSpec
}

type pathSpec struct {
	glob, mountPath, permissions string
	mount, readOnly, optional    bool
	limit                        int
}

type usbSpec struct {
	vendor, product uint16
	serial          string
}

func (c config) resource(s spec) string { return c.domain + "/" + s.name }

func (s Source) load() (config, error) {
	var c config
	if s.File != "" {
		text, err := readConfig(s.File)
		if err != nil {
			return config{}, err
		}
		if c, err = parseFile(s.File, text); err != nil {
			return config{}, err
		}
	}
	flagged := map[string]bool{}
	for i, text := range s.Devices {
		origin := fmt.Sprintf("--device #%d", i+1)
		device, err := parseFlag(origin, text)
		if err != nil {
			return config{}, err
		}
		if flagged[device.name] {
			return config{}, fmt.Errorf("%s: name: %q is used twice; give one device several groups", origin, device.name)
		}
		flagged[device.name] = true
		c.devices = append(slices.DeleteFunc(c.devices, func(d spec) bool { return d.name == device.name }), device)
	}
	if s.Domain != "" {
		if err := checkDomain(s.Domain); err != nil {
			return config{}, fmt.Errorf("--domain: %w", err)
		}
	}
	c.domain = cmp.Or(s.Domain, c.domain, DefaultDomain)
	if len(c.devices) > maxResources {
		return config{}, fmt.Errorf("%s: devices: there are %d, and the limit is %d", cmp.Or(s.File, "--device"), len(c.devices), maxResources)
	}
	for _, d := range c.devices {
		if c.resource(d) == v1alpha1.FuseResource {
			return config{}, fmt.Errorf("%s: name: %s is berth's own resource", cmp.Or(s.File, "--device"), v1alpha1.FuseResource)
		}
	}
	return c, nil
}

func readConfig(path string) ([]byte, error) {
	// Opening a pipe would wait for a writer.
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, cmp.Or(err, fmt.Errorf("%s: is not a regular file", path))
	}
	return io.ReadAll(io.LimitReader(f, maxConfigSize+1))
}

func checkDomain(domain string) error {
	if len(validation.IsDNS1123Subdomain(domain)) > 0 {
		return fmt.Errorf("%q is not a lower-case DNS name, such as example.com", domain)
	}
	if domain+"/" == v1alpha1.DiskResourcePrefix {
		return fmt.Errorf("%s is reserved for Pools", domain)
	}
	return podspec.CheckResourceName(domain + "/device")
}
