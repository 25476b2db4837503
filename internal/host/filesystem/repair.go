package filesystem

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
)

// ErrDamaged means that a filesystem needs a repair which may lose files, and which is therefore left to a person.
var ErrDamaged = errors.New("its filesystem is damaged")

// The bits of e2fsck's exit status.
const (
	fsckCorrected   = 1 | 2
	fsckUncorrected = 4
)

// reportBytes is how much of the end of e2fsck's report is kept.
const reportBytes = 400

// Repair has e2fsck replay the journal of an unmounted ext4 filesystem and, if
// that or the superblock records errors, make the repairs that lose nothing. It
// returns the end of its report if it made any. With ErrDamaged the filesystem
// must not be mounted. Any other error leaves one that shows no sign of damage.
// XFS and btrfs check themselves as they are mounted.
func Repair(ctx context.Context, fsType, device string) (report string, _ error) {
	if fsType != placement.Ext4 {
		return "", nil
	}
	args := []string{"-p", device}
	marked := ErrorsAtRest(fsType, device)
	if marked {
		args = append([]string{"-f"}, args...)
	}
	output, err := command.Run(ctx, "e2fsck", args...)
	status := command.ExitStatus(err)
	switch corrected := status > 0 && status&^fsckCorrected == 0; {
	case corrected, err == nil && marked:
		return endOfReport(string(output), device), nil
	case err == nil:
		return "", nil
	case status > 0 && status&fsckUncorrected != 0, ErrorsAtRest(fsType, device):
		return "", fmt.Errorf("%w: %s", ErrDamaged, endOfReport(string(output)+" "+err.Error(), device))
	}
	return "", err
}

// endOfReport leaves out the device's name, which is another at each try.
func endOfReport(report, device string) string {
	report = strings.Join(strings.Fields(strings.ReplaceAll(report, device+":", "")), " ")
	if len(report) > reportBytes {
		report = "..." + strings.ToValidUTF8(report[len(report)-reportBytes:], "")
	}
	return report
}

// ErrorsAtRest says whether an ext4 filesystem's superblock or journal records errors.
func ErrorsAtRest(fsType, path string) bool {
	if fsType != placement.Ext4 {
		return false
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	const (
		magic, state, logBlockSize, errorCount, journalInode = 0x38, 0x3a, 0x18, 0x194, 0x10c
		valid, hasErrors                                     = 1, 2
	)
	le, super := binary.LittleEndian, make([]byte, 1024)
	if _, err := f.ReadAt(super, 1024); err != nil || le.Uint16(super[magic:]) != 0xef53 {
		return false
	}
	if le.Uint16(super[state:])&(valid|hasErrors) != valid || le.Uint32(super[errorCount:]) != 0 {
		return true
	}
	return journalAborted(f, super[journalInode:], 1024<<le.Uint32(super[logBlockSize:]))
}

// journalAborted follows an extent tree to the journal's first block, which has the error that ended it.
func journalAborted(f *os.File, node []byte, blockBytes int64) bool {
	const extentMagic, journalMagic, errno, mostLevels = 0xf30a, 0xc03b3998, 0x20, 5
	le, be := binary.LittleEndian, binary.BigEndian
	for level := 0; level <= mostLevels && le.Uint16(node) == extentMagic; level++ {
		block := int64(le.Uint16(node[18:]))<<32 | int64(le.Uint32(node[20:]))
		if isIndex := le.Uint16(node[6:]) > 0; isIndex {
			block = int64(le.Uint16(node[20:]))<<32 | int64(le.Uint32(node[16:]))
		}
		node = make([]byte, 64)
		if _, err := f.ReadAt(node, block*blockBytes); err != nil {
			return false
		}
	}
	return be.Uint32(node) == journalMagic && be.Uint32(node[errno:]) != 0
}

// RepairCommand returns what a person runs on a damaged filesystem.
func RepairCommand(fsType string) string {
	switch fsType {
	case placement.XFS:
		return "xfs_repair"
	case placement.Btrfs:
		return "btrfs check"
	}
	return "e2fsck -f"
}

// Live says whether the kernel has the device's filesystem mounted, in any
// namespace, or holds on to it after its last mount has gone.
func Live(device blockdev.Node) bool {
	name := blockdev.Machine.Name(device.Number)
	if name == "" {
		return false
	}
	for _, dir := range []string{"ext4", "xfs", "btrfs/*/devices"} {
		if found, _ := filepath.Glob(filepath.Join("/sys/fs", dir, name)); len(found) > 0 {
			return true
		}
	}
	return false
}

// refusedAsDamaged says whether a mount failed because of what is on the device.
func refusedAsDamaged(device, fsType string, err error) bool {
	// A bad option is EINVAL too.
	if errors.Is(err, unix.EINVAL) {
		err = load(device, fsType)
	}
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EUCLEAN) || errors.Is(err, unix.EBADMSG) || errors.Is(err, unix.EIO)
}

// load has the kernel read a filesystem as for a mount, with none of the user's options, and let go of it again.
func load(device, fsType string) error {
	fd, err := unix.Fsopen(fsType, unix.FSOPEN_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	err = errors.Join(unix.FsconfigSetString(fd, "source", device), unix.FsconfigSetFlag(fd, "ro"))
	if fsType == placement.XFS {
		err = errors.Join(err, unix.FsconfigSetFlag(fd, "nouuid"))
	}
	if err != nil {
		return err
	}
	return unix.FsconfigCreate(fd)
}
