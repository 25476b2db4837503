package teardown

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/units"
)

// mostNamed keeps a message short.
const mostNamed = 5

// process is a process's directory in /proc.
type process string

// processes returns them in the order of their IDs.
func processes() (all []process) {
	entries, _ := os.ReadDir("/proc") // Without it nobody can be named.
	var pids []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	for _, pid := range pids {
		all = append(all, process("/proc/"+strconv.Itoa(pid)))
	}
	return all
}

func (p process) String() string {
	return fmt.Sprintf("process %s (%s)", filepath.Base(string(p)), files.Text(string(p), "comm"))
}

// link is empty if the process has gone.
func (p process) link(name string) string {
	target, _ := os.Readlink(string(p) + "/" + name)
	return target
}

func (p process) entries(dir string) []string {
	names, _ := files.Names(string(p) + "/" + dir) // It may have gone.
	return names
}

// uses goes by paths, since looking at the files themselves could hang.
func (p process) uses(path string) bool {
	links := []string{"cwd", "root", "exe"}
	for _, fd := range p.entries("fd") {
		links = append(links, "fd/"+fd)
	}
	return slices.ContainsFunc(links, func(name string) bool { return files.Within(p.link(name), path) })
}

// usersOf names what keeps the mount at path busy.
func usersOf(path string) string {
	var names []string
	for _, p := range processes() {
		if p.uses(path) {
			names = append(names, p.String())
		}
	}
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if files.Within(files.Text(loop), path) {
			names = append(names, "/dev/"+filepath.Base(filepath.Dir(filepath.Dir(loop))))
		}
	}
	if len(names) == 0 {
		return "something that has no file open there, such as a process that maps one; try fuser -vm " + path
	}
	return units.List(names, mostNamed)
}

// everyTable returns the mounts of all the namespaces that have a process.
func everyTable() (all table) {
	seen := map[string]bool{}
	for _, p := range processes() {
		if namespace := p.link("ns/mnt"); !seen[namespace] {
			seen[namespace] = true
			all = append(all, tableOf(string(p))...)
		}
	}
	return all
}

// Abandoned returns the outermost mounts under a kubelet's pods and plugins, unless a container of any of
// its pods is running. They are what an unfinished teardown has left, if no kubelet serves the directory.
func Abandoned(kubeletDir string) (paths []string, _ error) {
	t, err := ownTable()
	if err != nil {
		return nil, err
	}
	ours := func(m *mountinfo.Info) bool {
		return m != nil && (inside(m.Mountpoint, kubeletDir+"/pods") || inside(m.Mountpoint, kubeletDir+"/plugins"))
	}
	for _, m := range t.where(ours) {
		if !ours(t.parent(m)) && !t.hidden(m) {
			paths = append(paths, m.Mountpoint)
		}
	}
	if len(paths) == 0 {
		return nil, nil
	}
	// Each container has files of its pod's directory mounted, such as its termination log.
	pods, _ := os.ReadDir(kubeletDir + "/pods") // Without it there are no pods.
	everywhere := everyTable()
	for _, pod := range pods {
		dir := "/pods/" + pod.Name() + "/"
		if slices.ContainsFunc(everywhere, func(m *mountinfo.Info) bool {
			return strings.Contains(m.Root, dir) && !strings.Contains(m.Mountpoint, dir)
		}) {
			return nil, nil
		}
	}
	return paths, nil
}
