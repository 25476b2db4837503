package containerd

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/apparmor"
	"berth.io/berth/internal/host/cgroup"
)

// defaultHandler runs the pods that name none. No RuntimeClass can have this name, so no flag changes it.
const defaultHandler = "berth_default"

// CheckHandler says why a name and an absolute path cannot be among Config.Handlers.
func CheckHandler(name, path string) error {
	if len(validation.IsDNS1123Label(name)) > 0 {
		return fmt.Errorf("a handler's name has up to 63 lower-case letters, digits and inner hyphens, unlike %q", name)
	}
	switch info, err := os.Stat(path); {
	case err != nil:
		return err
	case !info.Mode().IsRegular() || info.Mode()&0o111 == 0:
		return fmt.Errorf("%s is not a program", path)
	case strings.HasPrefix(filepath.Base(path), "containerd-shim"):
		return fmt.Errorf("%s is a shim, not an OCI runtime; configure it in a containerd of your own, and give --cri-socket", path)
	}
	return nil
}

// wrapperName names the wrapper and the state of the runtime at path, or of crun if that is empty. A container
// records both, so it is stopped by the runtime that started it even if its handler has changed or gone.
func wrapperName(path string) string {
	if path == "" {
		return "crun"
	}
	sum := sha256.Sum256([]byte(path))
	return fmt.Sprintf("oci-%x", sum[:6])
}

const handlerTemplate = `
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.%[1]s]
  runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.%[1]s.options]
  BinaryName = "/run/containerd/bin/%s"
  Root = "/run/containerd/%s"
  SystemdCgroup = false
`

func (c Config) handlerConfig() (text []byte) {
	handlers := map[string]string{defaultHandler: "", "crun": "", "runc": ""}
	maps.Copy(handlers, c.Handlers)
	for _, name := range slices.Sorted(maps.Keys(handlers)) {
		wrapper, state := wrapperName(handlers[name]), "crun"
		if handlers[name] != "" {
			state = "state/" + wrapper
		}
		text = fmt.Appendf(text, handlerTemplate, name, wrapper, state)
	}
	return text
}

// wrapperTemplate runs an OCI runtime. With no cgroup manager, "kill --all" would signal
// nothing, so it signals the container's first process, which takes the rest of
// its PID namespace with it. Debian 12's crun refuses the version number that
// containerd 1.7 and later put on a bundle, though it reads the bundle.
//
// With no cgroup, "ps" would fail, so it lists that first process. containerd 1.7 asks as it
// starts, and forgets a container that lists none, which a kubelet would then start a second time.
//
// With no cgroup, nothing filters devices, so the root of a container that is not
// privileged is remounted nodev. crun clears that flag when it makes a root read-only, so
// the remount does that too. crun 1.8 cannot open a plain "/" as a target. A pod
// cannot forge the patterns, since JSON escapes its quotes.
//
// containerd takes a container for running until its runtime has both killed and deleted it. So a
// signal that the runtime fails to send goes straight to the first process, if that is still the
// shim's child. If the runtime cannot run at all, as when it has been uninstalled, the other calls
// of a stop succeed without it. The FIFO "log" is the shim's, and leads to containerd's log.
const wrapperTemplate = `#!/bin/sh
manager=%[1]s
verb= pid=
edit='s/"ociVersion":"1\.[1-9][^"]*"/"ociVersion":"1.0.2"/g'
[ $manager != disabled ] || edit=$edit'
/{"allow":true,"access":"rwm"}/b
s|"mounts":\[|&{"destination":"/.","type":"none","source":"none","options":["remount","nodev"]},|
/"root":{"path":"rootfs","readonly":true}/!b
s//"root":{"path":"rootfs"}/
s/"options":\["remount","nodev"/&,"ro"/'
for arg; do
	shift
	[ "${last-}" != --bundle ] || sed -i "$edit" "$arg/config.json" || exit
	case $arg in kill | delete | ps) verb=$arg ;; esac
	id=${last-} last=$arg
	[ "$manager $arg" = "disabled --all" ] || set -- "$@" "$arg"
done
[ "$verb" = kill ] || id=$last
[ -z "$verb" ] || read -r pid 2>/dev/null <"/run/containerd/state/io.containerd.runtime.v2.task/k8s.io/$id/init.pid"
[ "$manager $verb" != "disabled ps" ] || { echo "[$pid]"; exit; }
%[2]s[ -n "$verb" ] || exec %[3]s "$@"
%[3]s "$@" && exit
status=$?
note() { [ ! -p log ] || echo "berth: the OCI runtime failed to $verb container $id, with status $status, so berth did without it" 1<>log; }
if [ $verb = kill ] && [ -e "/proc/$pid/status" ] && grep -qsx "PPid:.$PPID" "/proc/$pid/status"; then
	note
	kill "-$last" "$pid"
	exit
fi
%[3]s --version >/dev/null 2>&1 && exit $status
note
[ $verb != ps ] || echo "[$pid]"
`

// shedProfile keeps crun out of AppArmor 4's profile "crun", which allows everything. From 1.14, crun
// stacks a profile of its own on that of a container with no-new-privileges. The container's processes
// then fail its rules for peers, and cannot signal each other. They still get their own profile.
const shedProfile = "echo 'exec unconfined' >/proc/self/attr/apparmor/exec\n"

// managerOption is crun's alone. Other runtimes always use cgroups.
const managerOption = " --cgroup-manager=$manager"

// HasCgroups reports whether the containerd of dir was last started with Cgroups.
func HasCgroups(dir string) bool {
	wrapper, _ := os.ReadFile(filepath.Join(dir, "bin", "crun")) // It is missing before the first start.
	return bytes.Contains(wrapper, []byte("\nmanager="+cgroup.Cgroupfs+"\n"))
}

// writeRuntimes gives each runtime a wrapper.
func (d *Daemon) writeRuntimes(ctx context.Context) error {
	crun, err := command.Find("crun")
	if err != nil {
		return err
	}
	err = d.wrap("crun", crun, inside+"/bin/crun.real", true)
	for handler, path := range d.Handlers {
		// A runtime may go by the name that it is called by, and no path of the user's is put in a script.
		name := wrapperName(path)
		call := `"$(readlink ` + inside + "/bin/" + name + `.real)"`
		likeCrun := isCrun(ctx, path)
		if !likeCrun && !d.Cgroups {
			d.Log.Warn("a handler's pods may not start, because pods have no cgroups here and its runtime is not crun", "handler", handler)
		}
		err = errors.Join(err, d.wrap(name, path, call, likeCrun))
	}
	return err
}

// isCrun also knows a program that hands its arguments on to crun.
func isCrun(ctx context.Context, path string) bool {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	version, _ := command.Run(ctx, path, "--version") // One that cannot run says so for each pod.
	return bytes.Contains(version, []byte("crun version"))
}

// wrap writes bin/NAME, which ends in call, and the link bin/NAME.real, which leads to program.
func (d *Daemon) wrap(name, program, call string, likeCrun bool) error {
	manager, prelude := cgroup.Driver("disabled"), ""
	if d.Cgroups {
		manager = cgroup.Cgroupfs
	}
	if likeCrun {
		call += managerOption
	}
	if likeCrun && apparmor.OnlyNames("crun") {
		prelude = shedProfile
	}
	link := filepath.Join(d.Dir, "bin", name+".real")
	err := d.write("bin/"+name, fmt.Appendf(nil, wrapperTemplate, manager, prelude, call), 0o700)
	if target, _ := os.Readlink(link); err != nil || target == program {
		return err
	}
	_ = os.Remove(link) // Symlink reports a link that is still there.
	return os.Symlink(program, link)
}
