package fuse_test

import (
	"fmt"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/fusepod"
)

// asRoot has the capabilities that a runtime gives by default, which let it write nearly anywhere.
const asRoot = "securityContext: {runAsUser: 0, runAsNonRoot: false}"

func TestWhatTheAgentRefuses(t *testing.T) {
	node := start(t)
	// refused wants each script to print its text, and to leave no mount.
	refused := func(t *testing.T, b *berthnode.Berth, pod string, scripts map[string]string) {
		for script, text := range scripts {
			if err := lacking(run(b, pod, "main", script), text); err != nil {
				t.Errorf("%s: %v", script, err)
			}
		}
		awaitMounts(t, b, pod)
	}
	beside(t, node, "places, even to root", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(fusepod.Pod("root", "volumes: [{name: v, emptyDir: {}}]", fusepod.Containers(
			fusepod.Container("main", fusepod.Idle, fusepod.Limit, asRoot, "volumeMounts: [{name: v, mountPath: /srv/deep/v, readOnly: true}]"))))
		const kernels = "nothing may be mounted over /proc or /sys"
		refused(t, b, "root", map[string]string{
			"fuse-tenant hang /proc": kernels, "fuse-tenant hang /proc/sys": kernels, "fuse-tenant hang /proc/keys": kernels,
			"fuse-tenant hang /sys": kernels, "fuse-tenant hang /sys/firmware": kernels,
			"ln -s /proc/1 /tmp/link; fuse-tenant hang /tmp/link": kernels,
			"fuse-tenant hang /":                                               "would hide the one at",
			"fuse-tenant hang /dev":                                            "would hide the one at /dev/",
			"fuse-tenant hang /srv":                                            "would hide the one at /srv/deep/v",
			"fuse-tenant hang /dev/pts":                                        "over a filesystem of type devpts",
			"fuse-tenant hang /srv/deep/v":                                     "user 0 cannot write there: read-only file system",
			"fuse-tenant hang /dev/berth-fuse":                                 "read-only file system",
			"fuse-tenant hang /usr/bin/fusermount3":                            "read-only file system",
			"mkfifo /tmp/pipe; fuse-tenant hang /tmp/pipe":                     "neither a directory nor a regular file",
			"echo x > /usr/bin/fusermount3":                                    "Read-only file system",
			"rm /dev/berth-fuse/socket":                                        "Read-only file system",
			"fusermount -u /proc/keys":                                         "berth has mounted nothing there for this pod",
			"fusermount -uz /srv/deep/v":                                       "berth has mounted nothing there for this pod",
			"fuse-tenant mount /mnt":                                           "operation not permitted",
			"mkdir -m 1777 /tmp/st; chown 5 /tmp/st; fuse-tenant hang /tmp/st": "sticky directory",
		})
	})
	beside(t, node, "where the user cannot write, and options", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(idlePod("user"))
		b.Shell("user", "mkdir /tmp/m /tmp/source")
		refused(t, b, "user", map[string]string{
			"bindfs /tmp/source /mnt":                               "cannot mount on /mnt: user 1000 cannot write there: permission denied",
			"fuse-tenant hang /tmp":                                 "sticky directory",
			"bindfs -o blkdev,fsname=/dev/loop0 /tmp/source /tmp/m": `the mount option "blkdev" is not allowed`,
			"bindfs -o context=x /tmp/source /tmp/m":                `the mount option "context=x" is not allowed`,
			"OPTIONS=bind fuse-tenant hang /tmp/m":                  `the mount option "bind" is not allowed`,
			"fusermount /tmp/m":                                     "to unmount, add -u",
			"echo rubbish | fuse-tenant raw":                        "the request is not understood",
			"head -c 9000 /dev/zero | fuse-tenant raw":              "longer than the limit of 8192 bytes",
			`echo '{"mount": {"point": 999}}' | fuse-tenant raw`:    "open the caller's descriptor 999",
			`echo '{"mount": {"point": 0}}' | fuse-tenant raw`:      "it is not in the caller's container",
		})
		contains(t, b.Shell("user", `OPTIONS="suid,dev,user_id=0,fsname=a\,b$(printf '\302\240')c" fuse-tenant hang /tmp/m >/tmp/log 2>&1 &
until grep ' /tmp/m ' /proc/mounts; do sleep 0.1; done; cat /tmp/log`),
			"a,b%C2%A0c /tmp/m fuse.tenant rw,nosuid,nodev,", "user_id=1000", `the mount option "suid" is ignored`, `the mount option "dev" is ignored`)
		contains(t, run(b, "user", "main", "fuse-tenant hang /tmp/m"), "is mounted there already")
		contains(t, run(b, "user", "main", "mkdir /tmp/outer; bindfs /tmp/source /tmp/outer; mkdir /tmp/outer/in; fuse-tenant hang /tmp/outer/in"), "inside another FUSE filesystem")
	})
	beside(t, node, "in a volume", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(fusepod.Pod("volume", fusepod.Volume, fusepod.Containers(fusepod.Container("main", fusepod.Idle, fusepod.Limit, `volumeMounts: [
{name: data, mountPath: /data, mountPropagation: HostToContainer}, {name: data, mountPath: /private}, {name: data, mountPath: /ro, readOnly: true, mountPropagation: HostToContainer}]`),
			fusepod.Container("stranger", fusepod.Idle, fusepod.Limit, fusepod.Sharing, "securityContext: {runAsUser: 2000, runAsGroup: 2000}"))))
		const place = "must be on a directory in its volume's root, such as /data/mnt"
		refused(t, b, "volume", map[string]string{
			"fuse-tenant hang /data": place, "mkdir -p /data/a/b; fuse-tenant hang /data/a/b": place,
			"fuse-tenant hang /private/mnt":                        "give its volumeMount mountPropagation: HostToContainer",
			"fuse-tenant hang /ro/mnt":                             "the volume is read-only in this container",
			"mkdir '/data/a b'; fuse-tenant hang '/data/a b'":      "may have only letters",
			"mkdir -m 500 /data/shut; fuse-tenant hang /data/shut": "user 1000 cannot write there",
			"mkdir -m 700 /data/mine; mkdir /tmp/s; bindfs /tmp/s /data/mine; fusermount -u /data/mine; chmod 777 /data/mine": "Operation not permitted",
			"mv /data/mnt /data/other": "Operation not permitted",
		})
		contains(t, run(b, "volume", "stranger", "fuse-tenant hang /data/mine"), "user 2000 cannot write there")
		b.Shell("volume", "bindfs /tmp/s /data/mine")
		contains(t, run(b, "volume", "stranger", "fusermount -u /data/mine"), "it belongs to user 1000")
	})
	beside(t, node, "an emptyDir in place of the volume", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(fusepod.Pod("mistaken", "volumes: [{name: data, emptyDir: {}}]", fusepod.Containers(fusepod.Container("main", fusepod.Idle, fusepod.Limit, fusepod.Sharing))))
		refused(t, b, "mistaken", map[string]string{"mkdir /data/mnt; fuse-tenant hang /data/mnt": "use a volume with csi: {driver: fuse.berth.io}"})
		b.Shell("mistaken", bind)
	})
	beside(t, node, "a caller in a user namespace of its own", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(idlePod("nested", "securityContext: {seccompProfile: {type: Unconfined}, appArmorProfile: {type: Unconfined}}"))
		refused(t, b, "nested", map[string]string{"unshare -Ur fuse-tenant hang /mnt": "has a user namespace of its own"})
	})
	beside(t, node, "more mounts than a pod may have, counting those that are lazily unmounted", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(idlePod("many"))
		contains(t, run(b, "many", "main", "fuse-tenant many /tmp 70"), "the pod has 64 FUSE mounts, which is the limit", "refused after 64")
		// The dead mounts still count, and those that were unmounted no longer do.
		testbed.Eventually(t, func() error { return lacking(run(b, "many", "main", bind), "status 0") })
	})
	beside(t, node, "a flood, which costs another pod nothing", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(idlePod("flood") + idlePod("calm"))
		contains(t, b.Shell("flood", "for i in 1 2 3 4; do fuse-tenant flood 5000 & done; wait"), "passed the limit of 10 requests a second")
		b.Shell("calm", bind)
	})
	beside(t, node, "another pod's mounts, socket and disks", func(t *testing.T, b *berthnode.Berth) {
		sharing := func(name string) string {
			return fusepod.Pod(name, fusepod.Volume, fusepod.Containers(fusepod.Container("main", fusepod.Idle, fusepod.Limit, fusepod.Sharing, asRoot)))
		}
		b.Apply(sharing("owner") + sharing("other") + fusepod.Pod("none", fusepod.Containers(fusepod.Container("main", fusepod.Idle, asRoot))))
		b.Shell("owner", bind+"; echo secret > /tmp/source/file; bindfs /tmp/source /data/mnt")
		testbed.WantEqual(t, "what another pod sees", b.Shell("other", "grep -c ' fuse[ .]' /proc/mounts || true; ls /data/mnt; ls /dev/berth-fuse"), "0\nsocket")
		contains(t, run(b, "other", "main", "fusermount -u /data/mnt"), "berth has mounted nothing there for this pod")
		contains(t, run(b, "none", "main", "ls /dev/berth-fuse /dev/fuse"), "/dev/berth-fuse: No such file", "/dev/fuse: No such file")
		disk := testbed.NewDisk(t, 8<<20)
		contains(t, run(b, "other", "main", fmt.Sprintf("OPTIONS=blkdev,fsname=%s fuse-tenant hang /mnt", disk.Path)), `"blkdev" is not allowed`)
		awaitMounts(t, b, "owner", "main /data/mnt Answering", "main /tmp/m Answering")
	})
	beside(t, node, "a manifest that could not work", func(t *testing.T, b *berthnode.Berth) {
		for source, text := range map[string]string{
			"{driver: other.example.com}": "only fuse.berth.io has inline volumes", "{driver: fuse.berth.io, readOnly: true}": "give the FUSE program the option ro",
		} {
			volume := strings.Replace(fusepod.Volume, "{driver: fuse.berth.io}", source, 1)
			contains(t, b.Run(fusepod.Pod("bad", volume, fusepod.Containers(fusepod.Container("main", "true"))), "apply", "-f", "-").Stderr, "spec.volumes[0].csi.", text)
		}
	})
}
