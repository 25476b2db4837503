package dra_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestBadManifestsAreRefusedWithTheirCause(t *testing.T) {
	b, disk := berthnode.New(t), testbed.NewDisk(t, diskBytes)
	request := func(fields string) string {
		return fmt.Sprintf(`{devices: {requests: [{name: disk, exactly: {deviceClassName: disk.berth.io, %s}}]}}`, fields)
	}
	for spec, cause := range map[string]string{
		devices("colour: red"):                                               `unknown field "colour"`,
		devices("afterUse: Keep"):                                            "only the Pool says",
		devices("mountPath: /data/../../etc"):                                "must be an absolute path",
		devices("fsType: xfs"):                                               "fsType needs a mountPath",
		devices("configMap: {name: a, namespace: other}"):                    "only its own namespace",
		devices("configMap: {name: absent}"):                                 "ConfigMap default/absent does not exist",
		request("adminAccess: true"):                                         "adminAccess",
		request("count: 2"):                                                  "needs 2 of class",
		request("count: 33"):                                                 "count",
		request(`selectors: [{cel: {expression: "device.size >"}}]`):         "Syntax error",
		request(`selectors: [{cel: {expression: "device.attributes.a.b"}}]`): "no such key",
		strings.Replace(request(""), "disk.berth.io", "fast", 1):             "DeviceClass fast does not exist",
	} {
		result := b.Run(documents(pool("Wipe", disk), claim("bad", spec), pod("user", "resourceClaimName: bad")), "run", "--dry-run", "-")
		if contains(t, result.Stderr, "stdin:", cause); result.Status != 2 {
			t.Errorf("%s ends with %d", spec, result.Status)
		}
	}
}

func TestAClaimThatCannotBePreparedSaysWhyAndHoldsNothing(t *testing.T) {
	stays, goes := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(pool("Wipe", stays, goes))
	pair := func(parameters string) string {
		return strings.Replace(devices(parameters), "disk.berth.io}", "disk.berth.io, count: 2}", 1)
	}
	for parameters, cause := range map[string]string{
		"devicePath: /dev/xvda":           "several disks would be at /dev/xvda",
		"fsType: xfs, mountPath: /disks/": "xfs needs 300Mi",
		"readOnly: true":                  "cannot be kept read-only here",
	} {
		b.MustWith(documents(template("bad", pair(parameters)), pod("user", "resourceClaimTemplateName: bad")), "apply", "-f", "-")
		b.AwaitPod("user", saying(cause))
		awaitState(t, b, stays, model.DiskPooled)
		b.Must("delete", "pod", "user")
	}

	b.Apply(claim("both, annotations: {dra.berth.io/allocate: immediate}", pair("devicePath: /dev/disks/")))
	goes.Detach(t)
	b.MustWith(pod("user", "resourceClaimName: both"), "apply", "-f", "-")
	b.AwaitPod("user", saying("it has gone from the node"))
	awaitState(t, b, stays, model.DiskPooled)
	goes.Attach(t)
	b.AwaitPod("user", running)
	if got := b.Shell("user", "echo $BERTH_DISKS_DISK; test -b /dev/disks/1"); got != "/dev/disks/0,/dev/disks/1" {
		t.Errorf("the disks are at %q", got)
	}
	b.Must("delete", "pod", "user")
	b.Must("delete", "resourceclaim", "both", "--yes")
	awaitWiped(t, b, stays, goes)
}

func TestAConfiguredDeviceIsClaimedAndItsHealthReachesThePod(t *testing.T) {
	link := filepath.Join(t.TempDir(), "dice")
	check(t, os.Symlink("/dev/zero", link))
	b := berthnode.New(t).Start("--device", fmt.Sprintf(`{name: dice, via: DRA, groups: [{paths: [{path: %q, mountPath: /dev/dice}]}]}`, link))
	spec := `{devices: {requests: [{name: it, exactly: {deviceClassName: device.berth.io,
  selectors: [{cel: {expression: 'device.attributes["dra.berth.io"].resource == "dice"'}}]}}]}}`
	b.Apply(documents(template("dice", spec), pod("player", "resourceClaimTemplateName: dice")))
	if got := b.Shell("player", "head -c 5 /dev/dice | wc -c"); got != "5" {
		t.Errorf("the container read %q bytes of its device", got)
	}
	contains(t, b.Must("who"), "ResourceClaim", "player-it-")
	b.AwaitPod("player", health(corev1.ResourceHealthStatusHealthy))
	b.MustWith(pod("rival", "resourceClaimTemplateName: dice"), "apply", "-f", "-")
	b.AwaitPod("rival", saying("other claims have more"))

	check(t, os.Remove(link))
	check(t, os.Symlink(link+".gone", link))
	b.AwaitPod("player", health(corev1.ResourceHealthStatusUnhealthy))
}
