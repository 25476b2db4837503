package blockdev

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// The indexes of the loop devices that berth makes for itself. The kernel hands out
// the lowest free one, so nobody else gets these while a lower one is free.
const (
	firstPrivateLoop = 2048
	lastPrivateLoop  = 4095
)

// LoopIndex returns the index in a loop device's kernel name, and whether that device is a private one.
func LoopIndex(name string) (index int, private bool) {
	index, _ = strconv.Atoi(strings.TrimPrefix(name, "loop"))
	return index, index >= firstPrivateLoop && index <= lastPrivateLoop
}

func (h Host) openLoopControl() (*os.File, error) {
	control, err := os.OpenFile(filepath.Join(h.Dev, "loop-control"), os.O_RDWR, 0)
	if err != nil {
		return nil, fmt.Errorf("berth needs loop devices (modprobe loop): %w", err)
	}
	return control, nil
}

// AttachPrivateLoop is AttachLoop with a device that berth makes, and that
// RemoveIdleLoops removes again. Where the kernel has no such index, any device will do.
func (h Host) AttachPrivateLoop(config *unix.LoopConfig) (*os.File, error) {
	control, err := h.openLoopControl()
	if err != nil {
		return nil, err
	}
	defer control.Close()
	// This makes an ordinary device if none is free, which others then get first.
	if _, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE); err != nil {
		return nil, err
	}
	// A random order finds a free index in a few steps. An odd stride reaches them all, since count is a power of two.
	const count = lastPrivateLoop - firstPrivateLoop + 1
	start, stride := rand.IntN(count), rand.IntN(count)|1
	for i, lost := 0, 0; i < count; i++ {
		index := firstPrivateLoop + (start+i*stride)%count
		name := fmt.Sprintf("loop%d", index)
		if h.bound(name) {
			continue
		}
		if err := unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, index); err != nil && !errors.Is(err, unix.EEXIST) {
			break
		}
		device, err := h.configureLoop(name, config)
		raced := errors.Is(err, unix.EBUSY) || errors.Is(err, unix.ENXIO) || errors.Is(err, fs.ErrNotExist)
		if lost++; !raced || lost == attachAttempts {
			return device, err
		}
	}
	return h.AttachLoop(config)
}

func (h Host) bound(loop string) bool { return files.Text(h.sysDir(loop), "loop/offset") != "" }

// Discards says whether a device accepts discards.
func (h Host) Discards(name string) bool {
	limit := files.Text(h.sysDir(name), "queue/discard_max_bytes")
	return limit != "" && limit != "0"
}

// DisableDiscards makes a device refuse discards. On a loop device that outlasts
// the attachment, and cannot always be undone, so the device must be removed after use.
func (h Host) DisableDiscards(name string) error {
	return os.WriteFile(filepath.Join(h.sysDir(name), "queue/discard_max_bytes"), []byte("0"), 0)
}

// RemoveIdleLoops removes the private loop devices that nobody has attached or open.
func (h Host) RemoveIdleLoops() {
	names, _ := h.loops() // A later call tries again.
	for _, name := range names {
		if _, private := LoopIndex(name); private && !h.bound(name) {
			_ = h.ResetLoop(name) // It is still open, or another berth has removed it.
		}
	}
}

// ResetLoop removes a loop device with its settings, and makes it anew unless it
// is a private one. The kernel refuses while it is attached or open.
func (h Host) ResetLoop(name string) error {
	control, err := h.openLoopControl()
	if err != nil {
		return err
	}
	defer control.Close()
	index, private := LoopIndex(name)
	if err := unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, index); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("remove %s: %w", name, err)
	}
	if private {
		return nil
	}
	if err := unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, index); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("make %s again: %w", name, err)
	}
	return nil
}
