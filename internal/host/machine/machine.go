// Package machine reads how many CPUs and how much memory this machine has, and which boot this is. It changes nothing.
package machine

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"runtime"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/cpuset"

	"berth.io/berth/internal/base/files"
)

// Capacity returns this machine's CPUs, memory and huge pages. The memory includes the pages.
func Capacity() corev1.ResourceList {
	sys, cpus := os.DirFS("/sys"), runtime.NumCPU()
	if usable := CPUSet(sys, "fs/cgroup/cpuset.cpus.effective"); !usable.IsEmpty() {
		cpus = usable.Size() // Pods are not bound by this process's affinity.
	}
	all := corev1.ResourceList{corev1.ResourceCPU: *resource.NewQuantity(int64(cpus), resource.DecimalSI)}
	if info := new(unix.Sysinfo_t); unix.Sysinfo(info) == nil {
		all[corev1.ResourceMemory] = *resource.NewQuantity(int64(info.Totalram)*int64(info.Unit), resource.BinarySI)
	}
	for name, bytes := range HugePages(sys, "kernel/mm/hugepages") {
		all[name] = *resource.NewQuantity(bytes, resource.BinarySI)
	}
	return all
}

// CPUSet reads a list such as 0-3,8. It is empty if the file is missing.
func CPUSet(sys fs.FS, file string) cpuset.CPUSet {
	text, _ := fs.ReadFile(sys, file)
	set, _ := cpuset.Parse(strings.TrimSpace(string(text)))
	return set
}

// HugePages returns the bytes in each pool of a sysfs directory of them.
func HugePages(sys fs.FS, dir string) map[corev1.ResourceName]int64 {
	pools := map[corev1.ResourceName]int64{}
	entries, _ := fs.ReadDir(sys, dir) // A kernel may have no huge pages.
	for _, entry := range entries {
		var kibibytes int64
		if _, err := fmt.Sscanf(entry.Name(), "hugepages-%dkB", &kibibytes); err != nil {
			continue
		}
		text, _ := fs.ReadFile(sys, path.Join(dir, entry.Name(), "nr_hugepages"))
		count, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
		size := resource.NewQuantity(kibibytes<<10, resource.BinarySI)
		pools[corev1.ResourceName(corev1.ResourceHugePagesPrefix+size.String())] = count * size.Value()
	}
	return pools
}

// BootID names this boot of the kernel.
var BootID = sync.OnceValue(func() string { return files.Text("/proc/sys/kernel/random/boot_id") })
