package generic

import (
	"cmp"
	"crypto/sha1"
	"encoding/hex"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/fswatch"
	"berth.io/berth/internal/host/blockdev"
)

// host says where sysfs and the device nodes are.
type host struct{ blockdev.Host }

// bundle is the files that a container gets together, and how many containers may.
type bundle struct {
	files []File
	count int
}

// File is a device node or mount that a container gets.
type File struct {
	HostPath, ContainerPath string
	// Permissions are a device node's.
	Permissions     string
	Mount, ReadOnly bool
}

// id must stay as generic-device-plugin has it: kubelets remember IDs.
func (b bundle) id(replica int) string {
	text := []byte(strconv.Itoa(replica))
	for _, f := range b.files {
		text = append(text, f.HostPath...)
	}
	sum := sha1.Sum(text)
	return hex.EncodeToString(sum[:])
}

// file returns what a container gets for one match of the glob.
func (p pathSpec) file(hostPath string) File {
	target := cmp.Or(p.mountPath, hostPath)
	if strings.HasSuffix(p.mountPath, "/") {
		target += filepath.Base(hostPath)
	}
	return File{hostPath, target, p.permissions, p.mount, p.readOnly}
}

// fault says why a runtime could not give a container the bundle.
func (b bundle) fault() error {
	for _, f := range b.files {
		info, err := os.Stat(f.HostPath)
		if err != nil {
			return err
		}
		if !f.Mount && info.Mode()&(fs.ModeDevice|fs.ModeDir) == 0 {
			return fmt.Errorf("%s is not a device; give it the type Mount", f.HostPath)
		}
	}
	return nil
}

// globs match every file whose coming or going can change the spec's bundles.
func (h host) globs(s spec) []string {
	var globs []string
	for _, g := range s.groups {
		for _, p := range g.paths {
			globs = append(globs, p.glob)
		}
		if len(g.usb) > 0 {
			globs = append(globs, fswatch.Literal(h.Dev)+"/bus/usb/*/*")
		}
	}
	return globs
}

func (h host) discover(s spec) []bundle {
	var bundles []bundle
	for _, g := range s.groups {
		if len(g.usb) == 0 {
			bundles = append(bundles, pairPaths(g)...)
		} else if files := h.usbFiles(g.usb); len(files) > 0 {
			bundles = append(bundles, bundle{files, g.count})
		}
	}
	return bundles
}

// pairPaths makes the nth bundle from the nth match of each path. A path with
// fewer matches than another starts over, up to its limit.
func pairPaths(g group) []bundle {
	matches := make([][]string, len(g.paths))
	most, allowed := 0, math.MaxInt
	for i, p := range g.paths {
		matches[i], _ = filepath.Glob(filepath.Clean(p.glob)) // The pattern has been checked.
		slices.Sort(matches[i])
		if n := len(matches[i]); n > 0 || !p.optional {
			most, allowed = max(most, n), min(allowed, n*p.limit)
		}
	}
	bundles := make([]bundle, min(most, allowed))
	for n := range bundles {
		bundles[n].count = g.count
		for i, p := range g.paths {
			if len(matches[i]) > 0 {
				bundles[n].files = append(bundles[n].files, p.file(matches[i][n%len(matches[i])]))
			}
		}
	}
	return bundles
}

// usbFiles returns the node of every attached device that one of the specs matches.
func (h host) usbFiles(specs []usbSpec) (found []File) {
	dirs, _ := filepath.Glob(fswatch.Literal(h.Sys) + "/bus/usb/devices/*")
	for _, want := range specs {
		for _, dir := range dirs {
			if !want.matches(dir) {
				continue
			}
			node := fmt.Sprintf("%s/bus/usb/%03s/%03s", h.Dev, attribute(dir, "busnum"), attribute(dir, "devnum"))
			// A departing device loses its node first, and nothing marks the rest.
			if _, err := os.Lstat(node); err == nil {
				found = append(found, File{HostPath: node, ContainerPath: node, Permissions: "rw"})
			}
		}
	}
	return found
}

func (u usbSpec) matches(dir string) bool {
	return attribute(dir, "idVendor") == fmt.Sprintf("%04x", u.vendor) &&
		attribute(dir, "idProduct") == fmt.Sprintf("%04x", u.product) &&
		(u.serial == "" || attribute(dir, "serial") == u.serial)
}

// attribute returns a sysfs attribute, or nothing if it is missing.
func attribute(dir, name string) string { return strings.TrimSpace(files.Text(dir, name)) }
