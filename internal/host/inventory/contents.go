package inventory

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/host/blockdev"
)

// FilesystemOn returns the type of the filesystem that is all that a block device holds. It
// returns "" only for one that is idle and blank, by the same reads as a probe's. The
// device need not be a Disk. Anything else that it may hold is an error.
func FilesystemOn(ctx context.Context, node blockdev.Node) (string, error) {
	found, err := signatures(ctx, node.Path)
	if err != nil {
		return "", err
	}
	if len(found) == 0 {
		return "", checkBlank(node)
	}
	for _, s := range found {
		// A FAT or NTFS boot sector ends as a partition table does.
		bootSector := s.Type == "dos" && (found[0].Type == "vfat" || found[0].Type == "exfat" || found[0].Type == "ntfs")
		if !bootSector && (s.Usage != "filesystem" || s.Type != found[0].Type) {
			return "", fmt.Errorf("it holds %s, so it is neither mounted nor formatted", describeSignatures(found))
		}
	}
	return found[0].Type, nil
}

// checkBlank reads the device itself, since wipefs takes an unreadable one for a blank one.
func checkBlank(node blockdev.Node) (err error) {
	device, err := blockdev.Open(node, blockdev.ReadOnly)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, device.Close()) }()
	reader, err := blockdev.OpenReader(node)
	if err != nil {
		return err
	}
	defer reader.Close()
	head, tail := reader.Ends()
	at, found, err := reader.FirstData(append(reader.Samples(), head, tail)...)
	if found {
		return fmt.Errorf("it has no known signature, but has data at byte %d, so it is not formatted: make a filesystem on it, or zero it", at)
	}
	return err
}
