package disks_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestTheNextTenantReadsZerosUnlessThePoolKeeps(t *testing.T) {
	for afterUse, want := range map[string]string{"Wipe": "", "Keep": "secret"} {
		t.Run(afterUse, func(t *testing.T) {
			disk := testbed.NewDisk(t, diskBytes)
			b := berthnode.New(t).Start()
			b.Apply(pool("raw", afterUse, disk) + tenant("first", oneDisk))
			b.Shell("first", writeSecret)
			b.Must("delete", "pod", "first")
			b.Apply(tenant("second", oneDisk))
			if got := b.Shell("second", readAll); got != want {
				t.Errorf("the second tenant read %q, want %q", got, want)
			}
		})
	}
}

func TestAPodKeepsItsDiskThroughEveryRestart(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(pool("raw", "Wipe", disk) + tenant("db", oneDisk))
	b.Shell("db", writeSecret)
	path := b.Shell("db", "echo $BERTH_DISKS")
	restartContainer := func() {
		status := func(pod *corev1.Pod) corev1.ContainerStatus { return pod.Status.ContainerStatuses[0] }
		was := status(b.AwaitPod("db", running)).ContainerID
		b.Run("", "exec", "db", "--", "touch", "/tmp/end") // The container may end before this does.
		b.AwaitPod("db", func(pod *corev1.Pod) bool { return running(pod) && status(pod).ContainerID != was })
	}
	stillHas := func(after string) {
		t.Helper()
		b.AwaitPod("db", running)
		if got := b.Shell("db", "echo $BERTH_DISKS;"+readAll); got != path+"\nsecret" {
			t.Fatalf("after %s the pod sees %q", after, got)
		}
	}

	restartContainer()
	stillHas("a container restart")

	b.Kill()
	b.Start()
	stillHas("berth was killed")

	b.Stop()
	var other *testbed.Disk
	for was := disk.Path; disk.Path == was; {
		disk.Detach(t)
		other = testbed.NewDisk(t, diskBytes) // It takes the old name, unless a lower one is free.
		disk.Attach(t)
	}
	b.Start()
	stillHas("the disk got a new kernel name")
	if !isBlank(t, other) {
		t.Error("another disk was written")
	}
}

func TestARawClaimFollowsItsDiskToANewNameAtTheNextStart(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(pool("raw", "Wipe", disk) + `---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: raw}, provisioner: csi.berth.io, parameters: {pool: raw}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
  spec: {storageClassName: raw, volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
` + tenant("db", "") + `      volumeDevices: [{name: data, devicePath: /dev/data}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]`)
	b.Shell("db", "BERTH_DISKS=/dev/data;"+writeSecret)
	was := b.AwaitPod("db", running).Status.ContainerStatuses[0].ContainerID
	for name := disk.Path; disk.Path == name; {
		disk.Detach(t)
		testbed.NewDisk(t, diskBytes) // It takes the old name, unless a lower one is free.
		disk.Attach(t)
	}
	b.Run("", "exec", "db", "--", "touch", "/tmp/end") // The container may end before this does.
	b.AwaitPod("db", func(pod *corev1.Pod) bool { return running(pod) && pod.Status.ContainerStatuses[0].ContainerID != was })
	if got := b.Shell("db", "BERTH_DISKS=/dev/data;"+readAll); got != "secret" {
		t.Errorf("the new container reads %q", got)
	}
}

func running(pod *corev1.Pod) bool {
	return len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].State.Running != nil
}

func TestAHeldDiskIsNeitherWipedNorTakenWithItsPool(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(pool("raw", "Wipe", disk) + tenant("db", oneDisk))
	b.Shell("db", writeSecret)
	ends(t, b.Run("", "disk", "wipe", disk.Path, "--yes"), 1, "held by pod")
	ends(t, b.Run(pool("rival", "Wipe", disk), "apply", "-f", "-"), 0, "pool rival", `belongs to Pool "raw"`)
	b.Must("delete", "pool", "raw")
	if got := b.Shell("db", readAll); got != "secret" {
		t.Errorf("the pod reads %q", got)
	}
	b.Stop()
	ends(t, b.Run("", "disk", "wipe", disk.Path, "--yes"), 1, "held by pod")
	contains(t, string(read(t, disk.Path)[7<<20:][:6]), "secret")
}
