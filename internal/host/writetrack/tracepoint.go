package writetrack

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// tracepoint is one of the block layer's events, with the offsets of its fields.
type tracepoint struct {
	id                                 uint64
	device, sector, sectors, operation int16
}

// findTracepoint reads tracefs through a mount that is in no namespace, since a container has none.
func findTracepoint(name string) (tracepoint, error) {
	context, err := unix.Fsopen("tracefs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return tracepoint{}, fmt.Errorf("open tracefs: %w", err)
	}
	defer unix.Close(context)
	if err := unix.FsconfigCreate(context); err != nil {
		return tracepoint{}, fmt.Errorf("open tracefs: %w", err)
	}
	root, err := unix.Fsmount(context, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_RDONLY)
	if err != nil {
		return tracepoint{}, fmt.Errorf("mount tracefs: %w", err)
	}
	defer unix.Close(root)
	format, err := os.ReadFile(filepath.Join(files.ByDescriptor(root), "events/block", name, "format"))
	if err != nil {
		return tracepoint{}, err
	}
	point, err := parseFormat(format)
	if err != nil {
		return tracepoint{}, fmt.Errorf("tracepoint %s: %w", name, err)
	}
	return point, nil
}

// parseFormat fails unless each field has the size that the program reads.
func parseFormat(format []byte) (point tracepoint, err error) {
	number := func(what, pattern string, bits int) int64 {
		match := regexp.MustCompile(pattern).FindSubmatch(format)
		if match == nil {
			err = errors.Join(err, fmt.Errorf("its format has no %s of the usual size", what))
			return 0
		}
		n, bad := strconv.ParseInt(string(match[1]), 10, bits)
		err = errors.Join(err, bad)
		return n
	}
	offset := func(name, size string) int16 {
		return int16(number(name, ` `+name+`(?:\[\w+\])?;\s+offset:(\d+);\s+size:`+size+`;`, 16))
	}
	point = tracepoint{
		id:     uint64(number("ID", `(?m)^ID: (\d+)$`, 64)),
		device: offset("dev", "4"), sector: offset("sector", "8"), sectors: offset("nr_sector", "4"), operation: offset("rwbs", `\d+`),
	}
	return point, err
}

// attach runs a program at each event, on every CPU, until the file is closed.
func (p tracepoint) attach(program int) (*os.File, error) {
	attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{})), Config: p.id}
	fd, err := unix.PerfEventOpen(&attr, -1, 0, -1, unix.PERF_FLAG_FD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("perf_event_open", err)
	}
	event := os.NewFile(uintptr(fd), "tracepoint")
	if err := unix.IoctlSetInt(fd, unix.PERF_EVENT_IOC_SET_BPF, program); err != nil {
		return nil, errors.Join(fmt.Errorf("attach the program: %w", err), event.Close())
	}
	return event, nil
}
