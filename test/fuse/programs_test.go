package fuse_test

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/fusepod"
)

// bind mounts /tmp/source at /tmp/m.
const bind = "mkdir -p /tmp/source /tmp/m; bindfs /tmp/source /tmp/m"

func TestUnchangedProgramsMountWithNoPrivilege(t *testing.T) {
	node := start(t)
	for _, program := range fusepod.Programs {
		beside(t, node, program.Name, func(t *testing.T, b *berthnode.Berth) {
			b.MustWith(program.Pod(), "apply", "-f", "-")
			phase := b.AwaitPod(program.Name, ended).Status.Phase
			contains(t, b.Must("logs", program.Name), "Uid:\t1000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2",
				" /tmp/m "+program.Type+" rw,nosuid,nodev,", "user_id=1000,group_id=1000", "bare: []", "read: kept")
			testbed.WantEqual(t, "the phase", phase, corev1.PodSucceeded)
		})
	}
	beside(t, node, "in a read-only image that has no fusermount, as a user that it does not know", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: bare}, spec: {volumes: [{name: tmp, emptyDir: {}}],
containers: [{name: main, image: %q, command: [sh, -c, %q], %s, volumeMounts: [{name: tmp, mountPath: /tmp}],
securityContext: {runAsUser: 4321, runAsGroup: 99, readOnlyRootFilesystem: true}}]}}`, berthnode.Image, fusepod.Idle, fusepod.Limit))
		contains(t, b.Shell("bare", bind+"; grep ' /tmp/m ' /proc/mounts; fusermount -u /tmp/m"), "user_id=4321,group_id=99")
	})
	beside(t, node, "a daemon that is told to stop unmounts, and one that is killed leaves a dead mount", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(idlePod("signals"))
		b.Shell("signals", bind)
		awaitMounts(t, b, "signals", "main /tmp/m Answering")
		b.Shell("signals", "killall bindfs")
		awaitMounts(t, b, "signals")
		b.Shell("signals", bind+"; killall -9 bindfs")
		awaitMounts(t, b, "signals", "main /tmp/m Dead")
		b.Shell("signals", "ln -s m /tmp/link; fusermount -u /tmp/link")
		awaitMounts(t, b, "signals")
	})
	beside(t, node, "auto_unmount", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(idlePod("auto"))
		b.Shell("auto", bind+" -o auto_unmount")
		awaitMounts(t, b, "auto", "main /tmp/m Answering")
		b.Shell("auto", "killall -9 bindfs")
		awaitMounts(t, b, "auto")
	})
	beside(t, node, "a mount in use is unmounted only lazily", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(idlePod("busy"))
		contains(t, run(b, "busy", "main", bind+"; exec 3>/tmp/m/file; fusermount -u /tmp/m"), "cannot unmount /tmp/m: device or resource busy", "status 1")
		testbed.WantEqual(t, "the file", b.Shell("busy", "exec 3>/tmp/m/file; fusermount -uz /tmp/m; echo late >&3; exec 3>&-; ls /tmp/m; cat /tmp/source/file"), "late")
	})
	beside(t, node, "SYS_ADMIN needs no helper, and keeps its options", func(t *testing.T, b *berthnode.Berth) {
		b.Apply(idlePod("admin", "securityContext: {runAsUser: 0, runAsNonRoot: false, capabilities: {add: [SYS_ADMIN]}, appArmorProfile: {type: Unconfined}}"))
		contains(t, b.Shell("admin", bind+"; OPTIONS=dev,suid fuse-tenant hang /mnt >/dev/null 2>&1 & until grep ' /mnt ' /proc/mounts; do sleep 0.1; done"), "fuse.tenant rw,relatime")
		awaitMounts(t, b, "admin")
		b.Shell("admin", "fusermount -u /tmp/m; fusermount -uz /mnt; ! grep -E ' (/mnt|/tmp/m) ' /proc/mounts")
	})
}

func TestTheHelperCanBeTurnedOff(t *testing.T) {
	b := start(t)
	b.Apply(idlePod("earlier"))
	b.Shell("earlier", bind)
	b.Detach()
	b.Start("--fuse-helper=false")
	awaitMounts(t, b, "earlier", "main /tmp/m Answering")
	contains(t, run(b, "earlier", "main", "mkdir /tmp/n; bindfs /tmp/source /tmp/n"), "the FUSE helper is turned off on this node")
	b.Apply(idlePod("p"))
	contains(t, run(b, "p", "main", "test -c /dev/fuse; test ! -e /dev/berth-fuse; "+bind+" --no-allow-other"), "fusermount: mount failed: Operation not permitted", "status 1")
	b.MustWith(fusepod.Pod("shared", fusepod.Volume, fusepod.Containers(fusepod.Container("main", fusepod.Idle, fusepod.Sharing))), "apply", "-f", "-")
	testbed.Eventually(t, func() error {
		return lacking(b.Run("", "why", "shared").Stdout, "the FUSE helper is turned off on this node")
	})
}
