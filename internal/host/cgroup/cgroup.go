// Package cgroup makes, limits and removes the cgroups of one kubelet's pods, on
// cgroup v2. Outside that tree it only enables controllers at the root.
package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// Root is where cgroup v2 is mounted.
const Root = "/sys/fs/cgroup"

// Pods cannot be limited without the first controllers, and use the others where the kernel has them.
var (
	needed   = []string{"cpu", "memory", "pids"}
	optional = []string{"cpuset", "hugetlb", "io"}
)

// Usable says why this process cannot put pods in cgroups. It writes nothing.
func Usable() error {
	if stat := new(unix.Statfs_t); unix.Statfs(Root, stat) != nil || stat.Type != unix.CGROUP2_SUPER_MAGIC {
		return errors.New(Root + " is not cgroup v2")
	}
	if unix.Access(Root, unix.W_OK) != nil {
		return errors.New(Root + " is read-only")
	}
	if users := words("/proc/self/uid_map"); len(users) > 0 && !slices.Equal(users, []string{"0", "0", "4294967295"}) {
		return errors.New("devices cannot be fenced from inside a user namespace")
	}
	for _, controller := range needed {
		if !slices.Contains(words(Root+"/cgroup.controllers"), controller) {
			return fmt.Errorf("%s lacks the %s controller", Root, controller)
		}
	}
	// Only the machine's own root, which has no type, may hold both processes and controllers.
	if files.Exists(Root+"/cgroup.type") && len(words(Root+"/cgroup.procs")) > 0 {
		return errors.New(Root + " is a container's cgroup, and has processes of its own")
	}
	return nil
}

// words is empty if the file cannot be read.
func words(file string) []string { return strings.Fields(files.Text(file)) }

// Driver is who makes cgroups. A kubelet must use the same as its runtime.
type Driver string

// The drivers.
const (
	Cgroupfs Driver = "cgroupfs"
	// Systemd makes each cgroup a slice.
	Systemd Driver = "systemd"
)

// Group names a cgroup, which need not exist.
type Group struct {
	driver Driver
	// path is below Root.
	path string
}

// Top returns the group of that name just below the root.
func Top(driver Driver, name string) Group { return Group{driver, "/"}.Child(name) }

// OfContainer returns the group that a runtime has named after a container, if the process is in it.
func OfContainer(id string, pid int) (_ Group, found bool) {
	path, unified := strings.CutPrefix(files.Text("/proc", strconv.Itoa(pid), "cgroup"), "0::/")
	above, _, named := strings.Cut(path, "/"+id)
	return Group{Cgroupfs, filepath.Join("/", above, id)}, unified && named
}

// OfProcess returns the group of a process, by its directory in /proc. It finds none
// unless the machine has only cgroup v2, and the group lies within our cgroup namespace.
func OfProcess(dir string) (_ Group, found bool) {
	path, unified := strings.CutPrefix(files.Text(dir, "cgroup"), "0::/")
	return Group{Cgroupfs, "/" + path}, unified && filepath.IsLocal(path)
}

// unfit matches what a slice's name cannot hold. A hyphen would part it.
var unfit = regexp.MustCompile(`[^a-zA-Z0-9_]`)

// Child returns the group of that name within g, as upstream kubelet would spell it.
func (g Group) Child(name string) Group {
	if g.driver == Systemd {
		name = unfit.ReplaceAllString(name, "_") + ".slice"
		if g.path != "/" {
			name = strings.TrimSuffix(g.unit(), ".slice") + "-" + name
		}
	}
	return Group{g.driver, filepath.Join(g.path, name)}
}

// Children lists the groups that are within g now.
func (g Group) Children() (children []Group, _ error) {
	entries, err := os.ReadDir(g.Dir())
	for _, entry := range entries {
		if entry.IsDir() {
			children = append(children, Group{g.driver, filepath.Join(g.path, entry.Name())})
		}
	}
	return children, files.IgnoreMissing(err)
}

// Path is the group as a CRI runtime takes it.
func (g Group) Path() string { return g.path }

// Dir is the group's directory.
func (g Group) Dir() string { return filepath.Join(Root, g.path) }

// Exists reports whether the group has been made.
func (g Group) Exists() bool { return files.Exists(g.Dir()) }

// Has reports whether the group has an interface file, which depends on the kernel's controllers.
func (g Group) Has(file string) bool { return files.Exists(filepath.Join(g.Dir(), file)) }

// Make makes the group if need be, and puts the limits in force. Its parent must exist.
func (g Group) Make(ctx context.Context, limits Limits) error {
	if g.driver == Systemd {
		if err := g.startSlice(ctx, limits.properties()); err != nil {
			return err
		}
	}
	// systemd does not know every controller, so the files are written under either driver.
	if err := g.parent().delegate(); err != nil {
		return err
	}
	if err := os.Mkdir(g.Dir(), 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	for _, s := range limits.settings() {
		if err := g.write(s.file, s.value); err != nil && (!s.optional || !errors.Is(err, fs.ErrNotExist)) {
			return err
		}
	}
	return nil
}

func (g Group) parent() Group { return Group{g.driver, filepath.Dir(g.path)} }

// delegate gives the group's children every controller that pods use, and that the root has.
func (g Group) delegate() error {
	if g.path != "/" {
		if err := g.parent().delegate(); err != nil {
			return err
		}
	}
	have, given := words(g.Dir()+"/cgroup.controllers"), words(g.Dir()+"/cgroup.subtree_control")
	for _, controller := range slices.Concat(needed, optional) {
		if slices.Contains(have, controller) && !slices.Contains(given, controller) {
			if err := g.write("cgroup.subtree_control", "+"+controller); err != nil {
				return err
			}
		}
	}
	return nil
}

func (g Group) write(name, value string) error {
	file, err := os.OpenFile(filepath.Join(g.Dir(), name), os.O_WRONLY, 0)
	if err == nil {
		_, err = file.WriteString(value)
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		return fmt.Errorf("set %s to %q: %w", name, value, err)
	}
	return nil
}

// Adopt moves a process into the group.
func (g Group) Adopt(pid int) error { return g.write("cgroup.procs", strconv.Itoa(pid)) }

// Populated reports whether a process is in the group, or in one within it.
func (g Group) Populated() bool {
	return strings.Contains(files.Text(g.Dir(), "cgroup.events"), "populated 1")
}

// Kill sends SIGKILL to every process in the group and within it, on Linux 5.14 or later.
func (g Group) Kill() error { return files.IgnoreMissing(g.write("cgroup.kill", "1")) }

// Remove removes the group and those within it. It fails while any has a process.
func (g Group) Remove(ctx context.Context) error {
	if g.Populated() {
		return fmt.Errorf("processes are still running in %s", g.Dir())
	}
	if g.driver == Systemd && g.Exists() {
		if err := g.stopSlice(ctx); err != nil {
			return err
		}
	}
	return g.removeDirs()
}

func (g Group) removeDirs() error {
	children, err := g.Children()
	for _, child := range children {
		err = errors.Join(err, child.removeDirs())
	}
	if err != nil {
		return err
	}
	return files.IgnoreMissing(os.Remove(g.Dir()))
}
