//go:build vm

package resources_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// systemd is process 1 of namespaces of its own. It knows only the units that it is given.
type systemd struct {
	t   *testing.T
	pid string
	// root is the directory of the cgroup that it takes for the machine's.
	root  string
	units string
}

func startSystemd(t *testing.T, units map[string]string) *systemd {
	group := cgroup.Top(cgroup.Cgroupfs, "machine")
	set(t, hugePagesOn(0), "2") // It fails outside the guest, before anything else is written.
	check(t, group.Make(t.Context(), cgroup.Limits{Shares: 1024}))
	s := &systemd{t: t, root: group.Dir(), units: t.TempDir()}
	units["sysinit.target"], units["basic.target"] = "[Unit]\nDefaultDependencies=no\n", "[Unit]\nDefaultDependencies=no\n"
	for name, text := range units {
		s.write(name, text)
	}
	dir, err := os.Open(s.root)
	check(t, err)
	defer dir.Close()
	cmd := exec.Command("unshare", "--cgroup", "sh", "-ec", `mount --make-rprivate /; mount -t proc proc /proc; mount -t tmpfs tmpfs /run
		umount /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup; mount --make-rshared /
		exec /usr/lib/systemd/systemd --unit=basic.target --log-target=console`)
	cmd.Env = []string{"container=test", "SYSTEMD_UNIT_PATH=" + s.units + ":/run/systemd/transient", "PATH=" + os.Getenv("PATH")}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNS, UseCgroupFD: true, CgroupFD: int(dir.Fd())}
	check(t, cmd.Start())
	s.pid = fmt.Sprint(cmd.Process.Pid)
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // Its namespace has ended with it.
		testbed.Eventually(t, func() error { return group.Remove(context.Background()) })
	})
	s.await()
	return s
}

func (s *systemd) await() {
	testbed.Eventually(s.t, func() error {
		if _, err := os.Stat("/proc/" + s.pid + "/root/run/systemd/private"); err != nil {
			return err
		}
		_, err := s.try("systemctl", "is-active", "basic.target")
		return err
	})
}

func (s *systemd) write(name, text string) {
	path := filepath.Join(s.units, name)
	check(s.t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)))
}

func (s *systemd) try(args ...string) (string, error) {
	out, err := command.Run(s.t.Context(), "nsenter", append([]string{"--target", s.pid, "--mount", "--pid", "--cgroup"}, args...)...)
	return strings.TrimSpace(string(out)), err
}

func (s *systemd) must(args ...string) string {
	s.t.Helper()
	out, err := s.try(args...)
	check(s.t, err)
	return out
}

// runBerth runs the shipped unit with these flags.
func (s *systemd) runBerth(b *berthnode.Berth, log string, flags ...string) {
	s.write("berth.service.d/test.conf", fmt.Sprintf("[Service]\nEnvironment=BERTH_ROOT=%s \"BERTH_FLAGS=%s\" PATH=%s:/usr/sbin:/usr/bin\nStandardOutput=append:%s\n",
		b.Root, strings.Join(flags, " "), filepath.Dir(berthnode.Binary(s.t)), log))
	s.must("systemctl", "daemon-reload")
	s.restartBerth(b)
}

func (s *systemd) restartBerth(b *berthnode.Berth) {
	s.must("systemctl", "restart", "berth")
	testbed.Eventually(s.t, func() error {
		if restarts := s.must("systemctl", "show", "--value", "--property=NRestarts", "berth"); restarts != "0" {
			s.t.Fatalf("berth has failed %s times", restarts)
		}
		_, err := os.Stat(kubeletDir(b).APISocket())
		return err
	})
}

const (
	busConfig = `<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen><auth>EXTERNAL</auth>
<policy context="default"><allow user="root"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>`
	containerdConfig = `version = 2
root = "%[1]s/root"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/berth-sandbox:1"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
  SystemdCgroup = true
`
)

func TestGuestUnderSystemd(t *testing.T) {
	b, dir := newBerth(t), t.TempDir()
	log, images := dir+"/log", dir+"/images.tar"
	s := startSystemd(t, map[string]string{
		"berth.service": read(t, testbed.Checkout(), "packaging/berth.service"),
		"bus.conf":      busConfig, "containerd.toml": fmt.Sprintf(containerdConfig, dir),
		"dbus.socket": "[Socket]\nListenStream=/run/dbus/system_bus_socket\n",
	})
	s.write("dbus.service", "[Unit]\nRequires=dbus.socket\n[Service]\nExecStart=/usr/bin/dbus-daemon --nofork --address=systemd: --config-file="+s.units+"/bus.conf\nStandardOutput=append:"+log)
	s.write("containerd.service", "[Service]\nType=notify\nDelegate=yes\nExecStart=/usr/bin/containerd --log-level warn --config "+s.units+"/containerd.toml\nStandardOutput=append:"+log)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(read(t, log))
		}
	})
	const policy, onHost = "--numa-policy=best-effort", "hostNetwork: true"
	// survives checks the limits after all that makes systemd write to cgroups, or take them apart.
	survives := func(podDir func(uid string) string) {
		t.Helper()
		b.Apply(pod("other", onHost, only("")) + pod("pinned", onHost, only(wholeCPU)) + pod("limited", onHost, only("limits: {cpu: 200m}")))
		before, limited := b.AwaitPod("pinned", running), b.AwaitPod("limited", running)
		s.must("systemctl", "daemon-reload")
		s.must("systemctl", "daemon-reexec")
		s.await()
		s.restartBerth(b)
		reported(t, b, "pinned", "[]", "[1] memory=64Mi@1")
		equal(t, "the container", containerID(b.AwaitPod("pinned", running)), containerID(before))
		s.must("systemctl", "daemon-reload")
		has(t, one(t, podDir(string(before.UID))), "memory.max=67108864", "cpuset.mems=1", "hugetlb.2MB.max=0")
		has(t, one(t, filepath.Dir(podDir(""))+"/*burstable*/*"+string(limited.UID)[:8]+"*"), "cpu.max=20000 100000")
		allowed(t, b, "pinned", "main", "1 on 1")
		allowed(t, b, "other", "main", "0 on 0-1")
		submit(b, pod("hog", onHost, "restartPolicy: Never", "containers: ["+container("main", hog, "limits: {memory: 32Mi}")+"]"))
		oomKilled(t, b, "hog")
		b.Must("delete", "pod", "pinned", "limited", "hog")
		none(t, podDir("*"))
		allowed(t, b, "other", "main", "0-1 on 0-1")
	}
	stop := func() {
		t.Helper()
		s.must("systemctl", "stop", "berth")
		equal(t, "how berth stopped", s.must("systemctl", "show", "--value", "--property=Result", "berth"), "success")
		none(t, s.root+"/kubepods*")
	}

	s.runBerth(b, log, policy, "--network=none", "--image-archive="+testbed.Built(t, "example.tar"))
	survives(func(uid string) string { return s.root + "/kubepods_*/pod" + uid })
	s.must("ctr", "--address", b.Root+"/containerd/containerd.sock", "--namespace", "k8s.io", "images", "export", images, "localhost/berth-sandbox:1", berthnode.Image)
	stop()

	s.must("systemctl", "start", "dbus", "containerd")
	s.must("ctr", "--namespace", "k8s.io", "images", "import", images)
	s.runBerth(b, log, policy, "--cri-socket=/run/containerd/containerd.sock")
	survives(func(uid string) string {
		return s.root + "/kubepods_*.slice/kubepods_*-pod" + strings.ReplaceAll(uid, "-", "_") + ".slice"
	})
	contains(t, read(t, log), "driver=systemd")
	b.Must("delete", "pod", "other")
	stop()
	equal(t, "slices that are left", s.must("systemctl", "list-units", "--no-legend", "kubepods*"), "")
}
