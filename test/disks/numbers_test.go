package disks_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// rawClaim is a pod that has a raw claim at /dev/data. The class is in YAML, and null is the default one.
func rawClaim(name, class string) string {
	return fmt.Sprintf(`---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %[1]s},
  spec: {storageClassName: %[2]s, volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}
%[3]s      volumeDevices: [{name: data, devicePath: /dev/data}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: %[1]s}}]
`, name, class, tenant(name, ""))
}

// byDRA is a pod that claims one device of the class, with that configuration.
func byDRA(name, class, config string) string {
	return fmt.Sprintf(`---
{apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, metadata: {name: %[1]s},
  spec: {spec: {devices: {requests: [{name: it, exactly: {deviceClassName: %[2]s}}], config: [%[3]s]}}}}
%[4]s  resourceClaims: [{name: it, resourceClaimTemplateName: %[1]s}]
`, name, class, config, strings.Replace(tenant(name, ""), "limits: {}", "claims: [{name: it}]", 1))
}

// byPath returns the flags that offer the disk as squat.ai/NAME, at /dev/data.
func byPath(name, fields string, d *testbed.Disk) []string {
	return []string{"--device", fmt.Sprintf("{name: %s, %s groups: [{paths: [{path: %q, mountPath: /dev/data}]}]}", name, fields, d.Link())}
}

const ownDisk = `disk=${BERTH_DISKS:-/dev/data};`

// nodeOf returns the host's node for the loop device that the pod has.
func nodeOf(t *testing.T, b *berthnode.Berth, pod string) string {
	t.Helper()
	var number blockdev.Number
	if _, err := fmt.Sscanf(b.Shell(pod, ownDisk+`stat -c '%t %T' $disk`), "%x %x", &number.Major, &number.Minor); err != nil {
		t.Fatal(err)
	}
	return "/dev/" + blockdev.Machine.Name(number)
}

func attached(node string) bool {
	_, err := os.Stat(filepath.Join("/sys/block", filepath.Base(node), "loop"))
	return err == nil
}

func awaitGuards(t *testing.T, node string, want int) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if guards := testbed.Guards(node); len(guards) != want {
			return fmt.Errorf("%s has the guards %v, want %d", node, guards, want)
		}
		return nil
	})
}

// everyWay starts a pod for each way of getting a device number, and returns them
// with their nodes, and the flags with which the node runs.
func everyWay(t *testing.T) (b *berthnode.Berth, nodes map[string]string, flags []string) {
	var disks [5]*testbed.Disk
	for i := range disks {
		disks[i] = testbed.NewDisk(t, diskBytes)
	}
	flags = append(byPath("plain", "", disks[3]), byPath("claimed", "via: DRA,", disks[4])...)
	b = berthnode.New(t).Start(flags...)
	b.Apply(strings.Replace(pool("raw", "Wipe", disks[:3]...), "DevicePlugin", "DevicePlugin, DRA", 1) + `---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: raw}, provisioner: csi.berth.io, parameters: {pool: raw}}
` + rawClaim("file", "null") + rawClaim("whole", "raw") + tenant("path", "squat.ai/plain: 1") + byDRA("dra-path", "device.berth.io", ""))
	b.Apply(tenant("limit", oneDisk))
	b.Apply(byDRA("dra", "disk.berth.io", `{opaque: {driver: dra.berth.io,
  parameters: {apiVersion: berth.io/v1alpha1, kind: DeviceParameters, devicePath: /dev/data}}}`))
	nodes = map[string]string{}
	for _, pod := range []string{"file", "whole", "limit", "dra", "path", "dra-path"} {
		nodes[pod] = nodeOf(t, b, pod)
		b.Shell(pod, ownDisk+`echo `+pod+` | dd of=$disk conv=fsync status=none`)
	}
	return b, nodes, flags
}

// wantKept has each pod detach its device, which must then still be its own.
func wantKept(t *testing.T, b *berthnode.Berth, nodes map[string]string) {
	t.Helper()
	for pod, node := range nodes {
		b.AwaitPod(pod, running)
		if b.Shell(pod, ownDisk+`losetup -d $disk`); !attached(node) {
			t.Errorf("pod %s freed the number of %s", pod, node)
		} else if got := b.Shell(pod, ownDisk+`head -n 1 $disk`); got != pod {
			t.Errorf("pod %s reads %q", pod, got)
		}
	}
	if t.Failed() {
		t.FailNow() // A number that was freed may be another test's by now.
	}
}

func TestAPodThatDetachesItsDeviceKeepsItsNumberUntilItIsDeleted(t *testing.T) {
	b, nodes, flags := everyWay(t)
	wantKept(t, b, nodes)
	b.Kill()
	b.Start(flags...)
	wantKept(t, b, nodes)
	b.Must("check")
	if listed := b.Must("disks"); strings.Contains(listed, "loop:/dev/") {
		t.Errorf("a guard is listed as a disk:\n%s", listed)
	}
	var guards []blockdev.Guard
	for pod, node := range nodes {
		guards = append(guards, testbed.Guards(node)...)
		keepAttached(t, node)
		b.Must("delete", "pod", pod)
	}
	awaitRemoved(t, guards)
}

// awaitRemoved goes by the guards' owner, since their numbers may be another test's by now.
func awaitRemoved(t *testing.T, guards []blockdev.Guard) {
	t.Helper()
	if len(guards) == 0 {
		t.Fatal("nothing was guarded")
	}
	testbed.Eventually(t, func() error {
		left, err := blockdev.Machine.Holders(func(g blockdev.Guard) bool { return g.Owner == guards[0].Owner })
		if len(left) > 0 {
			return fmt.Errorf("left behind: %v", left)
		}
		return err
	})
}

// keepAttached calls off a detach that waits for the device's last close.
func keepAttached(t *testing.T, node string) {
	t.Helper()
	device, err := os.Open(node)
	if err != nil {
		t.Fatal(err)
	}
	status, err := unix.IoctlLoopGetStatus64(int(device.Fd()))
	if err == nil {
		status.Flags &^= unix.LO_FLAGS_AUTOCLEAR
		err = unix.IoctlLoopSetStatus64(int(device.Fd()), status)
	}
	if err = errors.Join(err, device.Close()); err != nil {
		t.Fatal(err)
	}
}

func TestPodsThatRunUnguardedAreReportedAndThenGuarded(t *testing.T) {
	b, nodes, flags := everyWay(t)
	b.Detach()
	for _, node := range nodes {
		if err := testbed.RemoveGuards(node); err != nil {
			t.Fatal(err)
		}
	}
	if report := b.Run("", "check"); report.Status != 1 || strings.Count(report.Stdout, "no guard") != len(nodes) {
		t.Errorf("check exits with %d:\n%s", report.Status, report.Stdout)
	}
	b.Start(flags...)
	b.Must("check")
	wantKept(t, b, nodes)
	var guards []blockdev.Guard
	for _, node := range nodes {
		guards = append(guards, testbed.Guards(node)...)
		keepAttached(t, node)
	}
	b.Stop()
	awaitRemoved(t, guards)
}

func TestAPoolWaitsForADiskThatAPodHasByPath(t *testing.T) {
	for via, pod := range map[string]string{"": tenant("db", "squat.ai/disk: 1"), "via: DRA,": byDRA("db", "device.berth.io", "")} {
		t.Run(strings.Trim(via, ","), func(t *testing.T) {
			disk := testbed.NewDisk(t, diskBytes)
			flags := byPath("disk", via, disk)
			b := berthnode.New(t).Start(flags...)
			b.Apply(pod)
			b.MustWith(pool("raw", "Wipe", disk), "apply", "-f", "-")
			stillHas := func(when string) {
				t.Helper()
				b.AwaitPod("db", running)
				if d := describe(b, disk); d.State != model.DiskForeign || !strings.Contains(d.Reason, "a pod has it") {
					t.Fatalf("%s the disk is %s: %s", when, d.State, d.Reason)
				}
				ends(t, b.Run("", "disk", "wipe", disk.Path, "--yes"), 1, "in use")
				b.Shell("db", "head -c 1 /dev/data")
			}
			stillHas("at first")
			b.Kill()
			b.Start(flags...)
			stillHas("after berth was killed")
			b.Stop()
			awaitGuards(t, disk.Path, 0)
			b.Start(flags...)
			stillHas("after the node stopped")

			b.Must("delete", "pod", "db")
			awaitText(t, func() string { return string(describe(b, disk).State) }, string(model.DiskPooled))
		})
	}
}
