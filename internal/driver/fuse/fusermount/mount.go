package fusermount

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/fuse/options"
	"berth.io/berth/internal/driver/fuse/wire"
)

// agentPatience outlasts a restart or an upgrade of the agent.
const agentPatience = time.Minute

// mount returns the descriptor of /dev/fuse for a new mount at path.
func mount(path, list string, asked options.Options, warn func(string)) (device int, _ error) {
	if mayMount() {
		if device, err := mountDirectly(path, asked); !errors.Is(err, fs.ErrPermission) {
			return device, err
		}
	}
	for _, name := range asked.Unsafe() {
		warn(fmt.Sprintf("the mount option %q is ignored: every mount is nosuid and nodev", name))
	}
	point, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(point)
	descriptors, err := ask(wire.Request{Mount: &wire.Mount{Point: uint16(point), Options: list}})
	if err != nil {
		return -1, err
	}
	if len(descriptors) != 1 {
		return -1, errors.New("the FUSE device did not arrive; a security module may have refused it")
	}
	return descriptors[0], nil
}

func mountDirectly(path string, o options.Options) (device int, err error) {
	var point unix.Stat_t
	if err := unix.Stat(path, &point); err != nil {
		return -1, err
	}
	if device, err = unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0); err != nil {
		return -1, fmt.Errorf("open /dev/fuse: %w", err)
	}
	data := strings.Join(o.ForKernel(device, point.Mode, uint32(os.Getuid()), uint32(os.Getgid())), ",")
	if err := unix.Mount(o.Source, path, o.Type(), o.Flags, data); err != nil {
		return -1, errors.Join(err, unix.Close(device))
	}
	return device, nil
}

func unmount(path string, lazy bool) error {
	// The mount point may have been named by a link. Reading one asks nothing of a daemon.
	for range 40 {
		link, err := os.Readlink(path)
		if err != nil {
			break
		}
		if !filepath.IsAbs(link) {
			link = filepath.Dir(path) + "/" + link
		}
		path = filepath.Clean(link)
	}
	if mayMount() {
		flags := unix.UMOUNT_NOFOLLOW
		if lazy {
			flags |= unix.MNT_DETACH
		}
		if err := unix.Unmount(path, flags); !errors.Is(err, fs.ErrPermission) {
			return err
		}
	}
	parent, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	// Our own working directory must not keep the mount busy.
	if err := os.Chdir("/"); err != nil {
		return err
	}
	_, err = ask(wire.Request{Unmount: &wire.Unmount{Parent: uint16(parent), Name: []byte(filepath.Base(path)), Lazy: lazy}})
	return err
}

// mayMount says whether this process has SYS_ADMIN. It then does as the real fusermount does for root, and needs no agent.
func mayMount() bool {
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	return unix.Capget(&header, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0
}

// ask waits for an agent that is not there.
func ask(request wire.Request) ([]int, error) {
	for deadline := time.Now().Add(agentPatience); ; time.Sleep(50 * time.Millisecond) {
		descriptors, err := askOnce(request)
		if !errors.Is(err, wire.ErrNoReply) {
			return descriptors, err
		}
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("berth's agent has not run on this node for %v", agentPatience)
		}
	}
}

func askOnce(request wire.Request) ([]int, error) {
	conn, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	defer unix.Close(conn)
	path := filepath.Join(wire.ContainerDir, wire.SocketName)
	switch err := unix.Connect(conn, &unix.SockaddrUnix{Name: path}); {
	case err == nil:
		return wire.Call(conn, request)
	case unix.Access(wire.ContainerDir, unix.F_OK) != nil:
		return nil, errors.New("this is not a container with the limit berth.io/fuse")
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ECONNREFUSED):
		return nil, wire.ErrNoReply
	default:
		return nil, fmt.Errorf("connect to berth's agent at %s: %w", path, err)
	}
}
