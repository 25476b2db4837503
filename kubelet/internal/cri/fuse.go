package cri

import (
	"os"
	"path/filepath"
	"runtime"
	"slices"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
)

// libfuse turns to fusermount only if mount(2) fails with EPERM. A runtime's AppArmor
// profile refuses it with EACCES, unless a seccomp filter has answered first.

var mountFilterProfile = `{"defaultAction": "SCMP_ACT_ALLOW", "architectures": [` + architectures[runtime.GOARCH] + `],
"syscalls": [{"names": ["mount"], "action": "SCMP_ACT_ERRNO"}]}`

// architectures keeps the filter from killing a 32-bit program.
var architectures = map[string]string{
	"amd64": `"SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"`,
	"arm64": `"SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"`,
}

// needsMountFilter picks the containers with FUSE that have no privilege and no filter, and that the runtime's AppArmor profile keeps from mounting anyway.
func needsMountFilter(c *corev1.Container, security *runtimeapi.LinuxContainerSecurityContext) bool {
	limit := c.Resources.Limits[v1alpha1.FuseResource]
	admin := slices.ContainsFunc(security.Capabilities.AddCapabilities, func(name string) bool { return name == "SYS_ADMIN" || name == "ALL" })
	return limit.Sign() > 0 && !security.Privileged && !admin &&
		security.Seccomp.ProfileType == runtimeapi.SecurityProfile_Unconfined &&
		security.Apparmor.GetProfileType() == runtimeapi.SecurityProfile_RuntimeDefault
}

// mountFilter returns a seccomp profile that refuses only mount(2).
func mountFilter(dir string) (_ *runtimeapi.SecurityProfile, err error) {
	path := filepath.Join(dir, "berth-fuse.json")
	if files.Text(path) != mountFilterProfile {
		if err = os.MkdirAll(dir, 0o700); err == nil {
			err = durable.WriteFile(path, []byte(mountFilterProfile), 0o600)
		}
	}
	return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: path}, err
}
