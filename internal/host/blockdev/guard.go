package blockdev

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

const (
	// guardOffset lies beyond the end of any device. A guard's offset is this plus
	// the number that it guards, so sysfs tells all but its holder.
	guardOffset = 0x4be7 << 48
	// numberMask covers any device number of the kernel's.
	numberMask = 1<<32 - 1
	// MaxHolderLength is the most bytes that a guard keeps of its holder's name.
	MaxHolderLength = unix.LO_NAME_SIZE - 1
	// releasePatience is how long others, such as udev, get to close a guard.
	releasePatience = 2 * time.Second
)

// Guard is a read-only loop device of no size, stacked on a block device. The
// kernel gives the number of an open device to no other, even if the device is
// unplugged or detached, and a guard keeps it open with no process. No I/O passes through it.
type Guard struct {
	// Loop is the guard's own kernel name.
	Loop string
	// Number is the one that it guards.
	Number Number
	// Owner tells whose it is. It is below 2^63, and shows as the size limit.
	Owner uint64
	// Holder is who has the number. It is the loop device's file name, and only Holders reads it.
	Holder string
}

// Guards lists everyone's guards, from sysfs alone. One that has been detached,
// and only waits to be closed, is not among them.
func (h Host) Guards() (guards []Guard, err error) {
	names, err := h.loops()
	for _, name := range names {
		if guard, ok := h.guardAt(name); ok && files.Text(h.sysDir(name), "loop/autoclear") != "1" {
			guards = append(guards, guard)
		}
	}
	return guards, err
}

// IsGuard says whether the number is that of a guard itself.
func (h Host) IsGuard(number Number) bool {
	_, ok := h.guardAt(h.Name(number))
	return ok
}

func (h Host) guardAt(name string) (Guard, bool) {
	dir := h.sysDir(name)
	offset, _ := strconv.ParseUint(files.Text(dir, "loop/offset"), 10, 64)
	// A tenant can set the offset of its own loop device, but cannot make that read-only.
	if offset&^numberMask != guardOffset || files.Text(dir, "ro") != "1" {
		return Guard{}, false
	}
	owner, _ := strconv.ParseUint(files.Text(dir, "loop/sizelimit"), 10, 64)
	return Guard{Loop: name, Number: numberOf(offset & numberMask), Owner: owner}, true
}

// Holders returns the guards that wanted accepts, each with its Holder.
func (h Host) Holders(wanted func(Guard) bool) (found []Guard, _ error) {
	guards, err := h.Guards()
	if err != nil {
		return nil, err
	}
	for _, guard := range guards {
		if !wanted(guard) {
			continue
		}
		err := h.withGuard(guard, func(_ int, holder string) error {
			guard.Holder = holder
			found = append(found, guard)
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	return found, nil
}

// withGuard calls use with the guard open, unless it has gone.
func (h Host) withGuard(guard Guard, use func(fd int, holder string) error) error {
	device, err := h.OpenNode(guard.Loop, os.O_RDONLY)
	if err == nil {
		defer device.Close()
		var status *unix.LoopInfo64
		status, err = unix.IoctlLoopGetStatus64(int(device.Fd()))
		if err == nil && status.Offset == guardOffset|guard.Number.dev() && status.Sizelimit == guard.Owner {
			err = use(int(device.Fd()), unix.ByteSliceToString(status.File_name[:]))
		}
	}
	if err != nil && !errors.Is(err, unix.ENXIO) {
		return fmt.Errorf("guard %s of device %v: %w", guard.Loop, guard.Number, err)
	}
	return nil
}

// AddGuard attaches a guard with that Number, Owner and Holder. Verify, if set,
// is called once the number can no longer change its meaning, and may refuse.
// A loop device that is vacant is first given an empty file, until the guard goes.
// The guard of a private loop device is a private one.
func (h Host) AddGuard(guard Guard, verify func() error) error {
	device, err := h.openNumber(guard.Number)
	if err != nil {
		return fmt.Errorf("guard device %v: %w", guard.Number, err)
	}
	defer device.Close()
	if verify != nil {
		if err := verify(); err != nil {
			return err
		}
	}
	config := unix.LoopConfig{Fd: uint32(device.Fd()), Info: unix.LoopInfo64{
		Offset: guardOffset | guard.Number.dev(), Sizelimit: guard.Owner, Flags: unix.LO_FLAGS_READ_ONLY,
	}}
	copy(config.Info.File_name[:MaxHolderLength], guard.Holder)
	attach := h.AttachLoop
	if _, private := LoopIndex(h.Name(guard.Number)); private {
		attach = h.AttachPrivateLoop
	}
	loop, err := attach(&config)
	if err != nil {
		return fmt.Errorf("guard %s with a loop device: %w", device.Name(), err)
	}
	return loop.Close()
}

func (h Host) openNumber(number Number) (*os.File, error) {
	name := h.Name(number)
	if name == "" {
		return nil, fmt.Errorf("it has gone, so it is %w", ErrChanged)
	}
	device, err := h.OpenNode(name, os.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return nil, err
	}
	err = verify(device, Node{Path: device.Name(), Number: number})
	if err == nil && h.Vacant(number) {
		err = h.occupy(name)
	}
	if err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return device, nil
}

// occupy attaches an empty file to a loop device that the caller has open. It detaches at the last close.
func (h Host) occupy(loop string) error {
	empty, err := unix.MemfdCreate("berth-placeholder", unix.MFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("memfd_create", err)
	}
	defer unix.Close(empty)
	device, err := h.configureLoop(loop, &unix.LoopConfig{Fd: uint32(empty), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}})
	if err != nil {
		return err
	}
	return device.Close()
}

// RemoveGuard detaches a guard that Holders returned, and waits a moment for it
// to go. One that something else has open goes when that is closed.
func (h Host) RemoveGuard(guard Guard) error {
	detached := false
	err := h.withGuard(guard, func(fd int, holder string) error {
		if detached = holder == guard.Holder; !detached {
			return nil
		}
		return unix.IoctlSetInt(fd, unix.LOOP_CLR_FD, 0)
	})
	guard.Holder = ""
	for deadline := time.Now().Add(releasePatience); err == nil && detached && time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		if now, _ := h.guardAt(guard.Loop); now != guard {
			break
		}
	}
	return err
}
