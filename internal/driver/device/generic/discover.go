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

	"berth.io/berth/internal/base/fswatch"
)

// host says where sysfs and the device nodes are.
type host struct{ sys, dev string }

// bundle is the files that a container gets together, and how many containers may.
type bundle struct {
	files []file
	count int
}

type file struct {
	pathSpec
	hostPath string
}

// id must stay as generic-device-plugin has it: kubelets remember IDs.
func (b bundle) id(replica int) string {
	text := []byte(strconv.Itoa(replica))
	for _, f := range b.files {
		text = append(text, f.hostPath...)
	}
	sum := sha1.Sum(text)
	return hex.EncodeToString(sum[:])
}

func (f file) containerPath() string {
	if strings.HasSuffix(f.mountPath, "/") {
		return f.mountPath + filepath.Base(f.hostPath)
	}
	return cmp.Or(f.mountPath, f.hostPath)
}

// fault says why a runtime could not give a container the bundle.
func (b bundle) fault() error {
	for _, f := range b.files {
		info, err := os.Stat(f.hostPath)
		if err != nil {
			return err
		}
		if !f.mount && info.Mode()&(fs.ModeDevice|fs.ModeDir) == 0 {
			return fmt.Errorf("%s is not a device; give it the type Mount", f.hostPath)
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
			globs = append(globs, fswatch.Literal(h.dev)+"/bus/usb/*/*")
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
				bundles[n].files = append(bundles[n].files, file{p, matches[i][n%len(matches[i])]})
			}
		}
	}
	return bundles
}

// usbFiles returns the node of every attached device that one of the specs matches.
func (h host) usbFiles(specs []usbSpec) []file {
	dirs, _ := filepath.Glob(fswatch.Literal(h.sys) + "/bus/usb/devices/*")
	var files []file
	for _, want := range specs {
		for _, dir := range dirs {
			if !want.matches(dir) {
				continue
			}
			node := fmt.Sprintf("%s/bus/usb/%03s/%03s", h.dev, attribute(dir, "busnum"), attribute(dir, "devnum"))
			// A departing device loses its node first, and nothing marks the rest.
			if _, err := os.Lstat(node); err == nil {
				files = append(files, file{pathSpec{permissions: "rw"}, node})
			}
		}
	}
	return files
}

func (u usbSpec) matches(dir string) bool {
	return attribute(dir, "idVendor") == fmt.Sprintf("%04x", u.vendor) &&
		attribute(dir, "idProduct") == fmt.Sprintf("%04x", u.product) &&
		(u.serial == "" || attribute(dir, "serial") == u.serial)
}

// attribute returns a sysfs attribute, or nothing if it is missing.
func attribute(dir, name string) string {
	text, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(text))
}
