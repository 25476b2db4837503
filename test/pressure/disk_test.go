package pressure_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestADiskThatOthersFillCostsNoPod(t *testing.T) {
	b, d := onSmallDisk(t, 256*mi)
	b.Start().Apply(database)
	b.Shell("db-0", "head -c 40000000 /dev/zero >/data/rows; sync")
	db := b.AwaitPod("db-0", podspec.Ready)
	d.leave(8 * mi)
	b.AwaitLog("low on disk, and no pod is evicted")
	b.Apply(pod("new", scratch, idle))
	untouched(t, b, db)
}

func TestThePodThatFillsTheDiskIsEvictedAndItsClaimStays(t *testing.T) {
	b, d := onSmallDisk(t, 256*mi)
	b.Start("--pressure-period=2s").Apply(database + pod("bystander", scratch, idle))
	bystander, capacity := b.AwaitPod("bystander", podspec.Ready), d.free()
	b.Shell("db-0", "echo precious >/data/row")

	// It takes the last block, and any that is freed.
	b.Shell("db-0", "(while :; do cat /dev/zero >>/v/spill || sleep 0.05; done) >/dev/null 2>&1 &")
	first := awaitEviction(t, b, "db-0", "low on disk space", "the pod was using")
	if !disrupted(first) {
		t.Errorf("the conditions are %v", first.Status.Conditions)
	}
	b.AwaitPod("db-0", func(pod *corev1.Pod) bool { return pod.UID != first.UID && podspec.Ready(pod) })
	if got := b.Shell("db-0", "cat /data/row; ls /v"); got != "precious" {
		t.Errorf("the new pod has %q", got)
	}

	layer := pod("layer", scratch, "cat /dev/zero >/spill; "+idle)
	b.MustWith(layer, "apply", "-f", "-")
	awaitEviction(t, b, "layer", "low on disk space")
	testbed.Eventually(t, func() error {
		if free := d.free(); free < capacity-8*mi {
			return fmt.Errorf("%d bytes are free of %d", free, capacity)
		}
		return nil
	})
	untouched(t, b, bystander)
}

func TestAPodThatLeavesNothingToStopItWithIsEvicted(t *testing.T) {
	for resource, script := range map[string]string{
		"inodes":     "while :; do i=$((i+1)); true >/v/$i || sleep 0.05; done",
		"disk space": "fallocate -l $(($(stat -f -c %a /v) * 4096 - 2000000)) /v/f; while :; do i=$((i+1)); echo >/v/$i || sleep 0.05; done",
	} {
		t.Run(resource, func(t *testing.T) {
			b, _ := onSmallDisk(t, 96*mi)
			b.Start("--pressure-period=2s").Apply(pod("hog", scratch, "exec 2>/dev/null; until [ -e /v/go ]; do sleep 0.1; done; "+script))
			b.Run("", "exec", "hog", "--", "touch", "/v/go") // The hog may leave no space for it to end well.
			awaitEviction(t, b, "hog", "low on "+resource)
			b.Apply(pod("next", scratch, idle))
		})
	}
}

func TestAPodOverItsOwnLimitIsEvicted(t *testing.T) {
	const (
		limit = "resources: {limits: {ephemeral-storage: 2Mi}}"
		write = "fallocate -l 3M " // At once, so that no check sees a part.
		claim = "{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: c}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}\n"
	)
	b := berthnode.New(t).Start()
	b.Apply(claim + pod("claim", "{name: v, persistentVolumeClaim: {claimName: c}}", write+"/v/f; "+idle, limit) +
		pod("memory", "{name: v, emptyDir: {medium: Memory}}", write+"/v/f; "+idle, limit))
	spared := []*corev1.Pod{b.AwaitPod("claim", podspec.Ready), b.AwaitPod("memory", podspec.Ready)}
	dir := pod("dir", "{name: v, emptyDir: {sizeLimit: 1Mi}}", write+"/v/f; "+idle)
	b.MustWith(dir+pod("layer", scratch, write+"/f; "+idle, limit)+pod("sum", scratch, write+"/v/f; "+idle, limit)+
		pod("log", scratch, "yes 123456789 | head -n 100000; "+idle, limit), "apply", "-f", "-")
	for name, message := range map[string]string{
		"dir":   `emptyDir "v" holds 3Mi, over its sizeLimit of 1Mi`,
		"layer": "container c has written 3Mi of files and logs, over its ephemeral-storage limit of 2Mi",
		"log":   "container c has written",
		"sum":   "take 3Mi, over its containers' ephemeral-storage limits of 2Mi",
	} {
		if disrupted(awaitEviction(t, b, name, message)) {
			t.Errorf("pod %s is not blamed", name)
		}
	}
	for _, was := range spared {
		untouched(t, b, was)
	}
	if out := b.MustWith(dir, "apply", "-f", "-"); !strings.Contains(out, "replaced") {
		t.Errorf("applying an evicted pod again says %q", out)
	}
}

func TestBadThresholdsAreRefusedByName(t *testing.T) {
	b := berthnode.New(t)
	for flag, value := range map[string]string{"--min-free-disk": "100%", "--min-free-memory": "1GB", "--pressure-period": "0s"} {
		if result := b.Run("", "node", flag, value); result.Status != 2 || !strings.Contains(result.Stderr, flag) {
			t.Errorf("%s %s: %+v", flag, value, result)
		}
	}
}
