package dra_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/podresources"
)

func TestTheExampleWritesToDisksChosenByCELAndWhoShowsTheClaim(t *testing.T) {
	dir := t.TempDir()
	disks := []*testbed.Disk{testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, 128<<20), testbed.NewDisk(t, diskBytes)}
	for i, d := range disks {
		check(t, os.Symlink(d.Link(), filepath.Join(dir, fmt.Sprint("disk-", i))))
	}
	text, err := os.ReadFile(filepath.Join(testbed.Checkout(), "examples", "dra.yaml"))
	check(t, err)
	example := strings.ReplaceAll(string(text), "/tmp/berth-example", dir)
	b := berthnode.New(t).Start()
	b.Apply(strings.ReplaceAll(example, "sleep 20", "sleep 3600"))
	b.Shell("chooser", "until [ -s /scratch/note ]; do sleep 0.1; done; sync /scratch/note")
	if !bytes.HasPrefix(content(t, disks[0]), []byte("raw\n")) || !bytes.HasPrefix(content(t, disks[2]), []byte("raw\n")) || !bytes.Contains(content(t, disks[1]), []byte("formatted\n")) {
		t.Error("the large disk lacks the note, or a small one its text")
	}

	held := berthnode.Items[usage.Holding](b, "who")
	for _, h := range held {
		if h.Pod != "chooser" || h.Container != "main" || h.Kind != usage.ResourceClaim || h.Resource != "scratch" || len(held) != 3 {
			t.Errorf("who lists %+v among %d", h, len(held))
		}
	}
	contains(t, b.Must("who"), disks[0].Path, disks[1].Path, disks[2].Path)
	pods, err := podresources.NewClient(kubeletdir.Dir(filepath.Join(b.Root, "kubelet")).PodResourcesSocket()).List(t.Context())
	check(t, err)
	if got := pods[0].Containers[0].DynamicResources[0].ClaimResources; len(got) != 3 || !strings.HasPrefix(got[0].CdiDevices[0].Name, "dra.berth.io/claim=") {
		t.Errorf("PodResources lists %v", got)
	}
	contains(t, b.Run("", "delete", "resourceclaim", "scratch").Stderr, "pod chooser uses ResourceClaim scratch")
	contains(t, b.Run("", "disk", "wipe", disks[0].Path, "--yes").Stderr, "default/scratch")

	b.MustWith(example, "delete", "-f", "-", "--grace-period=0")
	b.Stop()
	out := b.MustWith(strings.ReplaceAll(example, "sleep 20", "true"), "run", "--network", "none", "-")
	contains(t, out, "has 33554432 bytes", "/scratch/note says formatted")
	awaitWiped(t, b.Start(), disks...)
}

func TestAClaimKeepsItsDisksThroughACrashAndAReboot(t *testing.T) {
	first, second := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(documents(pool("Wipe", first, second),
		template("files", devices("mountPath: /data")), pod("files", "resourceClaimTemplateName: files"),
		template("raw", devices("devicePath: /dev/xvda")), pod("raw", "resourceClaimTemplateName: raw")))
	b.Shell("files", "echo kept > /data/note")
	b.Shell("raw", "echo kept | dd of=/dev/xvda conv=fsync")
	verify := func() {
		t.Helper()
		b.AwaitPod("files", health(corev1.ResourceHealthStatusHealthy))
		b.AwaitPod("raw", health(corev1.ResourceHealthStatusHealthy))
		b.AwaitPod("files", running)
		b.AwaitPod("raw", running)
		if files, raw := b.Shell("files", "cat /data/note"), b.Shell("raw", "head -c 4 /dev/xvda"); files != "kept" || raw != "kept" {
			t.Errorf("the disks hold %q and %q", files, raw)
		}
	}
	b.Kill()
	b.Start()
	verify()

	// The disks come back in the other order, and the specifications and the ledger are gone.
	b.Stop()
	first.Detach(t)
	second.Detach(t)
	second.Attach(t)
	first.Attach(t)
	check(t, os.RemoveAll(filepath.Join(b.Root, "kubelet", "cdi")))
	check(t, os.Remove(filepath.Join(b.Root, "storage", "ledger.db")))
	b.Start()
	verify()

	b.Must("delete", "pod", "files", "raw")
	awaitWiped(t, b, first, second)
}

func TestOneDiskPassesThroughTheDoorsAndEachTenantReadsZeros(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(documents(pool("Wipe", disk), claim("shared", devices("devicePath: /dev/xvda")), pod("one", "resourceClaimName: shared"), pod("two", "resourceClaimName: shared")))
	b.Shell("one", "echo secret | dd of=/dev/xvda conv=fsync")
	b.MustWith(idlePod("limit", "", "limits: {disk.berth.io/raw: 1}"), "apply", "-f", "-")
	b.Must("delete", "pod", "one")
	if got := b.Shell("two", "head -c 6 /dev/xvda"); got != "secret" {
		t.Errorf("the claim's other pod reads %q", got)
	}
	b.Must("delete", "pod", "two")

	b.AwaitPod("limit", running)
	if got := b.Shell("limit", `head -c 6 $BERTH_DISKS | tr -d '\0'; echo secret | dd of=$BERTH_DISKS conv=fsync`); got != "" {
		t.Errorf("the pod by limit reads %q", got)
	}
	b.MustWith(pod("three", "resourceClaimName: shared"), "apply", "-f", "-")
	b.AwaitPod("three", saying(`request "disk" needs 1 of class "disk.berth.io", and 0 that match are free`))
	b.Must("delete", "pod", "limit")
	b.AwaitPod("three", running)
	if got := b.Shell("three", `head -c 6 /dev/xvda | tr -d '\0'`); got != "" {
		t.Errorf("the next claim reads %q", got)
	}
}

func TestAClaimThatLosesItsDiskToAnotherDoorGetsAnother(t *testing.T) {
	lost, other := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(documents(pool("Wipe", lost), claim("early, annotations: {dra.berth.io/allocate: immediate}", devices("devicePath: /dev/xvda"))))
	var id model.DiskID
	testbed.Eventually(t, func() error {
		disk := berthnode.Items[model.Disk](b, "disks", lost.Path)[0]
		if id = disk.ID; !strings.Contains(disk.Reason, "allocated") {
			return fmt.Errorf("the disk is not allocated: %s", disk.Reason)
		}
		return nil
	})
	b.Stop()

	// This is a limit that comes between the claim's allocation and its record.
	core, err := storage.Open(t.Context(), storage.Config{Root: b.Root})
	check(t, err)
	check(t, core.Pods.Reserve(t.Context(), v1alpha1.DoorDevicePlugin, "raw", []model.DiskID{id}))
	check(t, core.Close())

	b.Start()
	b.Apply(documents(pool("Wipe", lost, other), pod("user", "resourceClaimName: early")))
	b.Shell("user", "echo mine > /dev/xvda; sync")
	contains(t, string(content(t, other)), "mine")
}

func TestAnImmediateClaimKeepsItsDiskAndDataBetweenPods(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(documents(pool("Wipe", disk),
		`{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {mountPath: /stored, readOnly: "true"}}`,
		`{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: disk.berth.io}, spec: {config: `+opaque("devicePath: /dev/xvda")+`}}`,
		claim("early, annotations: {dra.berth.io/allocate: immediate}", devices("configMap: {name: settings}, readOnly: false"))))
	testbed.Eventually(t, func() error {
		if reason := berthnode.Items[model.Disk](b, "disks", disk.Path)[0].Reason; !strings.Contains(reason, "has been allocated") {
			return fmt.Errorf("the disk says: %s", reason)
		}
		return nil
	})
	for i, name := range []string{"one", "two"} {
		b.Apply(pod(name, "resourceClaimName: early"))
		if got := b.Shell(name, "echo run >> /stored/runs; wc -l < /stored/runs"); got != fmt.Sprint(i+1) {
			t.Errorf("pod %s counts %s runs", name, got)
		}
		b.Must("delete", "pod", name)
	}
	plain := claim("early", devices("configMap: {name: settings}, readOnly: false"))
	contains(t, b.Run(plain, "apply", "-f", "-").Stderr, "dra.berth.io/allocate")
	contains(t, b.MustWith(plain, "delete", "-f", "-"), "kept", "--yes")
	contains(t, b.Must("delete", "resourceclaim", "early"), "kept", "--yes")
	awaitState(t, b, disk, model.DiskHeld)
	b.Must("delete", "resourceclaim", "early", "--yes")
	awaitWiped(t, b, disk)
}

func TestALostStoreSetsAsideTheDiskOfAnImmediateClaim(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(documents(pool("Wipe", disk), claim("early, annotations: {dra.berth.io/allocate: immediate}", devices("devicePath: /dev/xvda")),
		pod("writer", "resourceClaimName: early")))
	b.Shell("writer", "echo precious > /dev/xvda; sync")
	b.Stop()
	check(t, os.Remove(filepath.Join(b.Root, "objects.db")))
	b.Start()
	b.Apply(pool("Wipe", disk))
	awaitState(t, b, disk, model.DiskSetAside)
	contains(t, string(content(t, disk)), "precious")
	b.Must("disk", "wipe", disk.Path, "--yes")
}

func TestAPodHasItsClaimedDiskAgainAfterALostStore(t *testing.T) {
	first, second := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	manifests := documents(pool("Wipe", first, second), template("own", devices("devicePath: /dev/xvda")),
		pod("writer", "resourceClaimTemplateName: own"))
	b.Apply(manifests)
	b.Shell("writer", "echo precious > /dev/xvda; sync")
	for _, end := range []func(){b.Kill, b.Stop} {
		end()
		check(t, os.Remove(filepath.Join(b.Root, "objects.db")))
		b.Start().Apply(manifests)
		contains(t, b.Shell("writer", "head -n 1 /dev/xvda"), "precious")
	}
	b.Must("delete", "pod", "writer")
}

func TestAKeptDiskIsNeverFormattedAgain(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	use := func(name, parameters string) {
		b.MustWith(documents(template(name, devices(parameters)), pod(name, "resourceClaimTemplateName: "+name)), "apply", "-f", "-")
	}
	b.Apply(pool("Keep", disk))
	for _, step := range [][4]string{
		{"writer", "mountPath: /data", "echo kept > /data/note; cat /data/note", "kept"},
		{"reader", "mountPath: /data, readOnly: true", "touch /data/other || cat /data/note; ls /data", "kept\nnote"},
		{"raw", "devicePath: /dev/xvda", "grep -c kept /dev/xvda", "1"},
	} {
		use(step[0], step[1])
		b.AwaitPod(step[0], running)
		if got := b.Shell(step[0], step[2]); got != step[3] {
			t.Errorf("pod %s says %q, want %q", step[0], got, step[3])
		}
		b.Must("delete", "pod", step[0])
	}
	use("late", "mountPath: /data")
	b.AwaitPod("late", saying("keeps its last tenant's data, in another form"))
	awaitState(t, b, disk, model.DiskKept)
}
