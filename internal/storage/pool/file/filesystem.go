package file

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
)

// The values of statfs's f_type that x/sys lacks.
const (
	zfsMagic    = 0x2fc12fc1
	gfs2Magic   = 0x01161970
	lustreMagic = 0x0bd00bd0
	gpfsMagic   = 0x47504653
)

func magicOf(directory string) uint32 {
	var stat unix.Statfs_t
	if nearest, _, err := filesystemOf(directory); err != nil || unix.Statfs(nearest, &stat) != nil {
		return 0
	}
	return uint32(stat.Type)
}

// copiesOnWrite returns the name of the filesystem under a directory if that
// takes new blocks to overwrite old ones, or else "".
func copiesOnWrite(directory string) string {
	return map[uint32]string{
		unix.BTRFS_SUPER_MAGIC: "btrfs", zfsMagic: "ZFS", unix.BCACHEFS_SUPER_MAGIC: "bcachefs", unix.NILFS_SUPER_MAGIC: "NILFS",
	}[magicOf(directory)]
}

// shareable says whether several machines can have the directory's filesystem mounted at once.
func shareable(directory string) bool {
	switch magicOf(directory) {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC,
		unix.V9FS_MAGIC, unix.OCFS2_SUPER_MAGIC, gfs2Magic, lustreMagic, gpfsMagic:
		return true
	}
	return false
}

// lacksFallocate tries fallocate in a directory, and says whether that is refused
// or takes no blocks. A full or read-only filesystem is not thought to lack it.
func lacksFallocate(directory string) bool {
	const probeBytes = 64 * units.Ki
	f, err := os.OpenFile(filepath.Join(directory, ".berth-probe"), os.O_RDWR|os.O_CREATE|os.O_TRUNC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return false
	}
	defer os.Remove(f.Name())
	defer f.Close()
	var stat unix.Stat_t
	if err := errors.Join(f.Truncate(probeBytes), fallocate(f, unix.FALLOC_FL_KEEP_SIZE, 0, probeBytes), unix.Fstat(int(f.Fd()), &stat)); err != nil {
		return errors.Is(err, unix.EOPNOTSUPP)
	}
	return stat.Blocks*512 < probeBytes
}

// sameFilesystem says whether two paths, or their nearest parents that exist, are on one filesystem.
func sameFilesystem(a, b string) bool {
	_, first, errA := filesystemOf(a)
	_, second, errB := filesystemOf(b)
	return errA == nil && errB == nil && first == second
}
