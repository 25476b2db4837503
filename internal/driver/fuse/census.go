package fuse

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/driver/fuse/caller"
)

// task is a thread in a container's mount namespace.
type task struct {
	pid int
	dir string
	// dying says that it has been killed or is exiting. It may still be waiting for a FUSE daemon.
	dying bool
	// ids are its process's, one for each PID namespace from ours inwards.
	ids []string
}

// readTask finds none if that has gone, or is not in the container's mount namespace.
func readTask(pid int, dir string, container caller.Container) (_ task, found bool, _ error) {
	if namespace, _ := caller.Namespace(dir); namespace != container.Namespace {
		return task{}, false, nil
	}
	status, err := caller.Status(dir)
	if err != nil {
		return task{}, false, unlessGone(err)
	}
	killed := slices.ContainsFunc([]string{"SigPnd", "ShdPnd"}, func(set string) bool {
		pending, _ := strconv.ParseUint(status[set], 16, 64)
		return pending&(1<<(unix.SIGKILL-1)) != 0
	})
	// An exiting task gives up its memory before it closes its files.
	return task{pid: pid, dir: dir, dying: killed || status["VmSize"] == "", ids: strings.Fields(status["NStgid"])}, true, nil
}

func unlessGone(err error) error {
	if errors.Is(err, unix.ESRCH) {
		return nil
	}
	return files.IgnoreMissing(err)
}

// census has the IDs of the node's processes in order, by mount namespace. Those
// whose first thread has ended have none, though their other threads may.
type census map[string][]int

func takeCensus() (census, error) {
	dir, err := os.Open("/proc")
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	all, denied := census{}, false
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			namespace, err := caller.Namespace("/proc/" + name)
			all[namespace], denied = append(all[namespace], pid), denied || errors.Is(err, fs.ErrPermission)
		}
	}
	// It has seen only its own namespace, and none.
	if denied && len(all) <= 2 {
		return nil, errors.New("the agent may not look at other processes; it needs the capability SYS_PTRACE")
	}
	return all, err
}

// tasks returns all of a container's.
func (c census) tasks(container caller.Container) (all []task, _ error) {
	for _, pid := range slices.Concat(c[container.Namespace], c[""]) {
		dir := fmt.Sprint("/proc/", pid, "/task/")
		ids, err := files.Names(dir)
		if err := unlessGone(err); err != nil {
			return nil, err
		}
		for _, id := range ids {
			t, found, err := readTask(pid, dir+id, container)
			if err != nil {
				return nil, err
			}
			if found {
				all = append(all, t)
			}
		}
	}
	return all, nil
}

// find returns a task that shows the container to be running. If there is none, it returns those that are left.
func (c census) find(container caller.Container, podsDir string) (living *task, left []task, _ error) {
	all, err := c.tasks(container)
	if len(all) == 0 {
		return nil, nil, err
	}
	if living = witness(all); isAnother(cmp.Or(living, &all[0]).dir, container, podsDir) {
		return nil, nil, nil
	} else if living != nil {
		return living, nil, nil
	}
	return nil, all, nil
}

// witness returns a task that the container cannot outlive, or else any that lives. A runtime kills only the
// first process of a container's PID namespace, and the kernel kills the others only once that has finished dying.
func witness(all []task) *task {
	outermost := slices.MinFunc(all, func(a, b task) int { return cmp.Compare(len(a.ids), len(b.ids)) })
	isFirst := func(t task) bool {
		return len(t.ids) == len(outermost.ids) && len(t.ids) > 1 && t.ids[len(t.ids)-1] == "1"
	}
	hasFirst := slices.ContainsFunc(all, isFirst)
	if i := slices.IndexFunc(all, func(t task) bool { return !t.dying && (!hasFirst || isFirst(t)) }); i >= 0 {
		return &all[i]
	}
	return nil
}

// isAnother says whether the name of the container's mount namespace has passed on to that of the task. In doubt, it has not.
func isAnother(dir string, container caller.Container, podsDir string) bool {
	now, err := caller.ContainerOf(dir, podsDir)
	if errors.Is(err, caller.ErrNoContainer) {
		root, _ := os.Readlink(dir + "/root") // A chroot hides the mount that names the container.
		return root == "/"
	}
	return err == nil && now != container
}
