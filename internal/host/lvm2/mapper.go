package lvm2

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

// These ask the kernel directly: that takes no lock and reads no disk, so it
// works while lvm hangs.

// ErrInactive means that a volume has no device at present.
var ErrInactive = errors.New("not active")

// Mapping is the device of an active volume.
type Mapping struct {
	blockdev.Node
	// Opens counts its users of any kind, in any namespace.
	Opens int
}

// CheckDriver says why this kernel cannot run volumes, if it cannot.
func (t Tool) CheckDriver() error {
	if _, err := t.ask(unix.DM_VERSION, ""); err != nil && !t.NoDriver {
		return fmt.Errorf("the kernel has no device-mapper (modprobe dm_mod): %w", err)
	}
	return nil
}

func mapperName(group, name string) string {
	return strings.ReplaceAll(group, "-", "--") + "-" + strings.ReplaceAll(name, "-", "--")
}

// Find returns a volume's device, or ErrInactive.
func (t Tool) Find(group, name string) (Mapping, error) {
	reply, err := t.ask(unix.DM_DEV_STATUS, mapperName(group, name))
	if err != nil {
		return Mapping{}, err
	}
	if reply.Flags&unix.DM_ACTIVE_PRESENT_FLAG == 0 {
		return Mapping{}, ErrInactive
	}
	m := Mapping{Opens: int(reply.Open_count)}
	m.Number = blockdev.Number{Major: unix.Major(reply.Dev), Minor: unix.Minor(reply.Dev)}
	m.Name = fmt.Sprint("dm-", m.Number.Minor)
	m.Path = "/dev/" + m.Name
	if number, _ := blockdev.NumberAt(m.Path); number != m.Number {
		m.Path = "/dev/mapper/" + mapperName(group, name) // lvm makes this one even in a static /dev.
	}
	return m, nil
}

// Suspended says whether the device of a volume, or any beneath it, holds back
// its I/O, as an lvm that was killed can leave it.
func (t Tool) Suspended(group, name string) bool {
	for _, layer := range []string{"", "-tpool"} {
		if reply, err := t.ask(unix.DM_DEV_STATUS, mapperName(group, name)+layer); err == nil && suspended(fmt.Sprint("dm-", unix.Minor(reply.Dev))) {
			return true
		}
	}
	return false
}

func suspended(device string) bool {
	dir := filepath.Join("/sys/class/block", device)
	beneath, _ := files.Names(filepath.Join(dir, "slaves"))
	return files.Text(dir, "dm/suspended") == "1" ||
		slices.ContainsFunc(beneath, func(name string) bool { return strings.HasPrefix(name, "dm-") && suspended(name) })
}

// Fill is how much of a thin pool is in use, in whole percent.
type Fill struct {
	Data, Metadata int
	// Fault is the kernel's word for a pool that takes no writes, or empty.
	Fault string
}

// Fill measures a thin pool, or returns ErrInactive.
func (t Tool) Fill(group, pool string) (Fill, error) {
	reply, err := t.ask(unix.DM_TABLE_STATUS, poolDevice(group, pool))
	if err != nil {
		return Fill{}, err
	}
	if reply.Target_count == 0 {
		return Fill{}, ErrInactive
	}
	return parseFill(unix.ByteSliceToString(reply.status[:]))
}

// parseFill reads a status such as "1 214/2048 0/512 - rw discard_passdown queue_if_no_space - 512".
func parseFill(status string) (Fill, error) {
	if status == "Fail" || status == "Error" {
		return Fill{Fault: "failed"}, nil
	}
	var transaction, metadata, metadataTotal, data, dataTotal uint64
	var root, mode string
	_, err := fmt.Sscanf(status, "%d %d/%d %d/%d %s %s", &transaction, &metadata, &metadataTotal, &data, &dataTotal, &root, &mode)
	if err != nil || metadataTotal == 0 || dataTotal == 0 || metadata > metadataTotal || data > dataTotal || max(metadataTotal, dataTotal) > 1<<56 {
		return Fill{}, fmt.Errorf("the kernel gave a thin pool the unreadable status %q", status)
	}
	fill := Fill{Data: int(100 * data / dataTotal), Metadata: int(100 * metadata / metadataTotal)}
	switch mode {
	case "ro":
		fill.Fault = "read-only"
	case "out_of_data_space":
		fill.Fault = "full"
	}
	return fill, nil
}

// sectorBytes is device-mapper's unit.
const sectorBytes = 512

// exchange is a request to device-mapper, and the reply, with space for one target's status.
type exchange struct {
	unix.DmIoctl
	target unix.DmTargetSpec
	status [1024]byte
}

func (e *exchange) words() []string { return strings.Fields(unix.ByteSliceToString(e.status[:])) }

func (t Tool) ask(request uintptr, name string) (*exchange, error) {
	e := &exchange{}
	return e, t.address(e, request, name)
}

// tell sends a message to a device's first target.
func (t Tool) tell(name, message string) error {
	e := &exchange{}
	// A message takes the place of a target, and starts with a sector.
	body := unsafe.Slice((*byte)(unsafe.Pointer(&e.target)), unsafe.Sizeof(e.target))
	copy(body[unsafe.Sizeof(uint64(0)):], message)
	if err := t.address(e, unix.DM_TARGET_MSG, name); err != nil {
		return fmt.Errorf("%s: %w", message, err)
	}
	return nil
}

func (t Tool) address(e *exchange, request uintptr, name string) error {
	if t.NoDriver || copy(e.Name[:len(e.Name)-1], name) < len(name) {
		return ErrInactive
	}
	return e.send(request, name)
}

func (e *exchange) send(request uintptr, about string) error {
	control, err := os.OpenFile("/dev/mapper/control", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer control.Close()
	// Without the flag, a thin pool would commit its metadata first.
	e.Version[0], e.Flags = unix.DM_VERSION_MAJOR, e.Flags|unix.DM_NOFLUSH_FLAG
	e.Data_size, e.Data_start = uint32(unsafe.Sizeof(*e)), unix.SizeofDmIoctl
	switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, control.Fd(), request, uintptr(unsafe.Pointer(e))); errno {
	case 0:
		return nil
	case unix.ENXIO:
		return ErrInactive
	default:
		return fmt.Errorf("ask device-mapper about %s: %w", about, errno)
	}
}
