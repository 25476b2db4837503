package filesystem

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/model/placement"
)

// The layout of a btrfs superblock.
const (
	btrfsSuperBytes   = 4096
	btrfsUUID         = 0x20
	btrfsOwnOffset    = 0x30
	btrfsMagic        = 0x40
	btrfsIncompatible = 0xbc
	btrfsMetadataUUID = 0x23b
	// btrfsHasMetadataUUID says that the trees' blocks carry that UUID, and not the filesystem's.
	btrfsHasMetadataUUID = 1 << 10
	btrfsPrimary         = 64 << 10
)

// RenewIdentity lets an unmounted copy be mounted beside its source. Only btrfs
// needs it: ext4 does not mind, and Mount tells XFS not to.
//
// It changes the superblocks as btrfstune -m does. That program also commits a
// transaction, after which the log of what was last fsynced no longer fits, and
// the filesystem cannot be mounted.
func RenewIdentity(fsType, device string) error {
	if fsType != placement.Btrfs {
		return nil
	}
	f, err := os.OpenFile(device, os.O_RDWR|unix.O_EXCL, 0)
	if err != nil {
		return err
	}
	var id [16]byte
	_, _ = rand.Read(id[:]) // It never fails.
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80
	// The kernel reads only the primary, so writing it last is what makes the change.
	for _, offset := range []int64{256 << 30, 64 << 20, btrfsPrimary} {
		if err = renewSuperblock(f, offset, id); err != nil {
			break
		}
	}
	return errors.Join(err, f.Close())
}

func renewSuperblock(f *os.File, offset int64, id [16]byte) error {
	le, super := binary.LittleEndian, make([]byte, btrfsSuperBytes)
	checksum := func() uint32 { return crc32.Checksum(super[btrfsUUID:], crc32.MakeTable(crc32.Castagnoli)) }
	if _, err := f.ReadAt(super, offset); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if string(super[btrfsMagic:][:8]) != "_BHRfS_M" || le.Uint64(super[btrfsOwnOffset:]) != uint64(offset) || le.Uint32(super) != checksum() {
		if offset == btrfsPrimary {
			return fmt.Errorf("%s has no sound btrfs superblock", f.Name())
		}
		return nil // The filesystem is too small for this copy, or the kernel has yet to write it.
	}
	if flags := le.Uint64(super[btrfsIncompatible:]); flags&btrfsHasMetadataUUID == 0 {
		le.PutUint64(super[btrfsIncompatible:], flags|btrfsHasMetadataUUID)
		copy(super[btrfsMetadataUUID:], super[btrfsUUID:][:len(id)])
	}
	copy(super[btrfsUUID:], id[:])
	le.PutUint32(super, checksum())
	if _, err := f.WriteAt(super, offset); err != nil {
		return err
	}
	return f.Sync()
}
