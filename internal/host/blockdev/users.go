package blockdev

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// Usage is who has a device, or one of its partitions, open. Mounts are not in
// it, since one in another namespace shows only as ErrBusy from Open.
type Usage struct {
	// Processes have it, or a holder of it, open or mapped, under any path. The
	// caller counts too, so ask before Open.
	Processes []Process
	// Loops are the kernel names of loop devices that it backs, guards included, but for those that RemoveHolders ends.
	Loops []string
	// Holders are the kernel names of what is stacked on it: LVM, RAID, LUKS.
	Holders []string
	// Partial means that some processes could not be seen: the caller is in a
	// container without the host's PID namespace, or lacks CAP_SYS_PTRACE. The
	// kernel has no other count of plain opens, so idleness is then unproven.
	Partial bool
}

// Process is a process, as the Host's /proc numbers it.
type Process struct {
	PID     int
	Command string
}

// String names the users for an operator.
func (u Usage) String() string {
	var names []string
	for _, p := range u.Processes {
		names = append(names, fmt.Sprintf("process %d (%s)", p.PID, p.Command))
	}
	return strings.Join(append(append(names, u.Loops...), u.Holders...), ", ")
}

// Users finds who uses the devices. An exclusive open cannot tell: it does not
// see plain opens, which is how a database uses a raw disk. It waits for
// udev, which opens a device for a moment whenever another has closed it after writing.
func (h Host) Users(ctx context.Context, nodes ...Node) (Usage, error) {
	for deadline := time.Now().Add(udevPatience); ; time.Sleep(udevPoll) {
		usage, err := h.usersNow(ctx, nodes)
		if err != nil || !h.onlyUdev(usage.Processes) || time.Now().After(deadline) {
			return usage, err
		}
	}
}

func (h Host) usersNow(ctx context.Context, nodes []Node) (Usage, error) {
	stack, err := h.stackOn(nodes)
	if err != nil {
		return Usage{}, err
	}
	usage := Usage{Holders: stack.holders}
	if usage.Loops, err = h.LoopsOver(stack.numbers); err != nil {
		return Usage{}, err
	}
	usage.Loops = slices.DeleteFunc(usage.Loops, func(loop string) bool { return slices.Contains(stack.loops, loop) })
	entries, err := files.Names(h.Proc)
	if err != nil {
		return Usage{}, err
	}
	// The first PID namespace has this inode number on every kernel.
	namespace, _ := os.Readlink(filepath.Join(h.Proc, "1/ns/pid"))
	usage.Partial = namespace != "pid:[4026531836]"
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry)
		if err != nil {
			continue
		}
		if err := ctx.Err(); err != nil {
			return Usage{}, err
		}
		dir := filepath.Join(h.Proc, entry)
		switch uses, err := processUses(dir, stack.numbers); {
		case uses:
			usage.Processes = append(usage.Processes, Process{pid, files.Text(dir, "comm")})
		case errors.Is(err, fs.ErrPermission):
			usage.Partial = true
		case err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ESRCH):
			return Usage{}, err
		}
	}
	return usage, nil
}

func processUses(dir string, numbers map[Number]bool) (bool, error) {
	links, err := openFiles(dir)
	return slices.ContainsFunc(links, func(link string) bool {
		number, ok := NumberAt(link)
		return ok && numbers[number]
	}), err
}

// openFiles returns a link for each descriptor and shared mapping of a process.
func openFiles(dir string) ([]string, error) {
	descriptors, err := files.Names(filepath.Join(dir, "fd"))
	if err != nil {
		return nil, err
	}
	for i, name := range descriptors {
		descriptors[i] = filepath.Join(dir, "fd", name)
	}
	if len(descriptors) == 0 {
		// Once the first thread has exited, only the others show the descriptors.
		return filepath.Glob(filepath.Join(dir, "task/*/fd/*"))
	}
	// Root may list the descriptors of a process that it may not inspect.
	if _, err := os.Readlink(descriptors[0]); errors.Is(err, fs.ErrPermission) {
		return nil, err
	}
	maps, err := os.ReadFile(filepath.Join(dir, "maps"))
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(maps)) {
		var start, end uint64
		if addresses, rest, _ := strings.Cut(line, " "); len(rest) > 3 && rest[3] == 's' {
			if _, err := fmt.Sscanf(addresses, "%x-%x", &start, &end); err == nil {
				descriptors = append(descriptors, fmt.Sprintf("%s/map_files/%x-%x", dir, start, end))
			}
		}
	}
	return descriptors, nil
}

// RunningPods returns, by pod UID, the root directory of each container that has
// a process. It knows a container by the files that a kubelet binds into it from
// its pod's directory. Absence proves nothing without the host's PID namespace.
func (h Host) RunningPods() map[string][]string {
	pods, seen := map[string][]string{}, map[string]bool{}
	processes, _ := filepath.Glob(filepath.Join(h.Proc, "[0-9]*"))
	for _, dir := range processes {
		namespace, err := os.Readlink(filepath.Join(dir, "ns/mnt"))
		if err != nil || seen[namespace] {
			continue
		}
		table, err := os.ReadFile(filepath.Join(dir, "mountinfo"))
		if err != nil {
			continue
		}
		seen[namespace] = true
		if pod := podOf(table); pod != "" {
			pods[pod] = append(pods[pod], filepath.Join(dir, "root"))
		}
	}
	return pods
}

func podOf(table []byte) string {
	const pods = "/pods/"
	mounts, _ := mountinfo.GetMountsFromReader(bytes.NewReader(table), nil)
	for _, m := range mounts {
		at := strings.LastIndex(m.Root, pods)
		if at < 0 || strings.Contains(m.Mountpoint, pods) {
			continue
		}
		if pod, file, _ := strings.Cut(m.Root[at+len(pods):], "/"); file == "etc-hosts" || strings.HasPrefix(file, "containers/") {
			return pod
		}
	}
	return ""
}
