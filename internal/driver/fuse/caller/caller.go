// Package caller says which container and which user a process is, by what the kernel shows of it.
// Nothing that the process says of itself counts. A process is named by its directory in /proc.
package caller

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"

	"berth.io/berth/internal/host/namespace"
)

// Container is one run of a container.
type Container struct {
	// Pod is the pod's UID.
	Pod  string `json:"pod"`
	Name string `json:"name"`
	// Run differs from one start of the container to the next.
	Run string `json:"run"`
	// Namespace names its mount namespace. The name passes to another once the container has ended.
	Namespace string `json:"namespace"`
}

// ErrNoContainer means that a process is not known to be in a container of this kubelet.
var ErrNoContainer = errors.New("the caller is not in a container of this node's kubelet, or has hidden its terminationMessagePath")

// Namespace returns the name of a process's mount namespace.
func Namespace(process string) (string, error) { return os.Readlink(process + "/ns/mnt") }

// OwnPIDNamespace returns the name of ours.
func OwnPIDNamespace() (string, error) { return os.Readlink("/proc/self/ns/pid") }

// Status returns the lines of a process's status file, by name. Unlike its stat file, that waits for no lock that the process may hold.
func Status(process string) (map[string]string, error) {
	status, err := os.ReadFile(process + "/status")
	lines := map[string]string{}
	for line := range strings.Lines(string(status)) {
		name, value, _ := strings.Cut(line, ":")
		lines[name] = strings.TrimSpace(value)
	}
	return lines, err
}

// Mounts returns a process's mount table.
func Mounts(process string) ([]*mountinfo.Info, error) {
	table, err := os.Open(process + "/mountinfo")
	if err != nil {
		return nil, err
	}
	defer table.Close()
	return mountinfo.GetMountsFromReader(table, nil)
}

// ContainerOf goes by the file for the termination message, which every kubelet mounts from
// UID/containers/NAME/RUN in podsDir. Only a hostPath volume could bring another container's.
func ContainerOf(process, podsDir string) (Container, error) {
	podsDir, err := filepath.EvalSymlinks(podsDir)
	if err != nil {
		return Container{}, err
	}
	pods, err := namespace.Containing(podsDir)
	if err != nil {
		return Container{}, err
	}
	table, err := Mounts(process)
	if err != nil {
		return Container{}, err
	}
	container, err := findContainer(table, pods, filepath.Join(pods.Root, strings.TrimPrefix(podsDir, pods.Mountpoint)))
	if err == nil {
		container.Namespace, err = Namespace(process)
	}
	return container, err
}

// findContainer is given the pods' directory as a mount, and a path from the root of that mount's filesystem.
func findContainer(table []*mountinfo.Info, pods *mountinfo.Info, podsDir string) (Container, error) {
	for _, m := range table {
		below, inside := strings.CutPrefix(strings.TrimSuffix(m.Root, "//deleted"), strings.TrimSuffix(podsDir, "/")+"/")
		names := strings.Split(below, "/")
		if inside && m.Major == pods.Major && m.Minor == pods.Minor && len(names) == 4 && names[1] == "containers" {
			return Container{Pod: names[0], Name: names[2], Run: names[3]}, nil
		}
	}
	return Container{}, ErrNoContainer
}

// CheckUserNamespace refuses a process whose user namespace is not ours. It could
// have rearranged its own mounts, and the owners that its daemon reports would be wrong.
func CheckUserNamespace(process string) error {
	theirs, err := os.Readlink(process + "/ns/user")
	if err != nil {
		return err
	}
	ours, err := os.Readlink("/proc/self/ns/user")
	if err == nil && theirs != ours {
		return errors.New("the caller has a user namespace of its own, as with hostUsers: false; run it as root with the capability SYS_ADMIN, which count only in there")
	}
	return err
}

// User is what the kernel judges a process's access by.
type User struct {
	UID    uint32 `json:"uid"`
	GID    uint32 `json:"gid"`
	Groups []int  `json:"groups"`
	// Capabilities is the effective set.
	Capabilities uint64 `json:"capabilities"`
}

// UserOf returns a process's effective credentials.
func UserOf(process string) (user User, _ error) {
	lines, err := Status(process)
	if err != nil {
		return User{}, err
	}
	var actual uint32
	_, err1 := fmt.Sscan(lines["Uid"], &actual, &user.UID)
	_, err2 := fmt.Sscan(lines["Gid"], &actual, &user.GID)
	_, err3 := fmt.Sscanf(lines["CapEff"], "%x", &user.Capabilities)
	err = errors.Join(err1, err2, err3)
	for field := range strings.FieldsSeq(lines["Groups"]) {
		group, bad := strconv.Atoi(field)
		user.Groups, err = append(user.Groups, group), errors.Join(err, bad)
	}
	if err != nil {
		return User{}, fmt.Errorf("read the caller's credentials: %w", err)
	}
	return user, nil
}
