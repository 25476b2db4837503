package mounts

import (
	"fmt"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// Hugetlbfs is Tmpfs for huge pages of pageSize bytes.
func Hugetlbfs(path string, pageSize, size int64, mode uint32, group *int64) error {
	options := fmt.Sprintf("pagesize=%d,size=%d", pageSize, size)
	if group != nil {
		options += fmt.Sprintf(",gid=%d", *group)
	}
	if err := unix.Mount("hugetlbfs", path, "hugetlbfs", 0, options+fmt.Sprintf(",mode=%o", mode)); err != nil {
		return files.PathError("mount hugetlbfs at", path, err)
	}
	return files.PathError("chmod", path, unix.Chmod(path, mode)) // The option drops the setgid bit.
}
