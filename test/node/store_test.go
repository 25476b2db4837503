package node_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// application has a workload and a bare pod, with data in each place where a pod can have any.
func application(disk *testbed.Disk) string {
	const ephemeral = "ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}}"
	return fmt.Sprintf(`{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: raw}, spec: {disks: {paths: [%s]}, whole: {via: [DevicePlugin], afterUse: Wipe}}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {word: correct}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: web}, spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {
volumes: [{name: e}, {name: s, %s}, {name: c, configMap: {name: settings}}], %s}}}}
`, disk.Path, ephemeral, only(idle, "resources: {limits: {disk.berth.io/raw: 1}}",
		"volumeMounts: [{name: e, mountPath: /e}, {name: s, mountPath: /s}, {name: c, mountPath: /c}]")) + claim("data", "16Mi") + usingClaim("db", "data", idle)
}

func TestALostOrDamagedStoreStopsNoPodAndWipesNothing(t *testing.T) {
	manifests := application(testbed.NewDisk(t, 16<<20))
	b := berthnode.New(t).Start()
	b.Apply(manifests)
	b.Shell("web-0", "echo empty > /e/f; echo ephemeral > /s/f; echo disk | dd of=$BERTH_DISKS conv=fsync")
	b.Shell("db", "echo rows > /data/f")
	intact := func() {
		t.Helper()
		equal(t, "the data", b.Shell("web-0", "cat /e/f /s/f; head -n 1 $BERTH_DISKS; cat /c/word")+b.Shell("db", "cat /data/f"), "empty\nephemeral\ndisk\ncorrectrows")
	}
	pods, path := []*corev1.Pod{b.AwaitPod("web-0", podspec.Ready), b.AwaitPod("db", podspec.Ready)}, filepath.Join(b.Root, "objects.db")
	for _, spoil := range []func(sound []byte) []byte{
		func([]byte) []byte { return nil },
		func(sound []byte) []byte { return sound[:4*os.Getpagesize()] },
		func(sound []byte) []byte {
			return bytes.ReplaceAll(sound, []byte(`"kind":"Deployment"`), []byte(`"kind":"ReplicaSet"`))
		},
		func(sound []byte) []byte { return bytes.ReplaceAll(sound, []byte("correct"), []byte("garbled")) },
	} {
		b.Kill()
		sound, err := os.ReadFile(path)
		check(t, err)
		write(t, path, string(spoil(sound)))
		contains(t, b.Run("", "check").Stdout, "is damaged")
		fails(t, b.Run(pod("p", once, only("true")), run(t, "-")...), 1, path, "berth check --repair")
		contains(t, b.Must("check", "--repair"), "is kept as "+path+".corrupt-")
		b.Start().Apply(manifests)
		undisturbed(t, b, pods[0])
		undisturbed(t, b, pods[1])
		intact()
	}

	b.Kill()
	check(t, os.Remove(path))
	contains(t, b.Run("", "check").Stdout, "it is missing")
	undisturbed(t, b.Start(), pods[0])
	undisturbed(t, b, pods[1])
	intact()
	b.Detach()
	b.Start().Apply(manifests)
	undisturbed(t, b, pods[0])
	undisturbed(t, b, pods[1])

	b.Stop()
	check(t, os.Remove(path))
	b.Start().Apply(manifests)
	intact()
	b.Must("delete", "deployment", "web")
	equal(t, "the ephemeral volume exists", hasVolume(b, "web-0-s"), false)
}

func TestAMissingStoreLeavesARunningPodAlone(t *testing.T) {
	b := berthnode.New(t).Start()
	manifest := pod("p", "volumes: [{name: e}]", only(idle, "volumeMounts: [{name: e, mountPath: /e}]"))
	b.Apply(manifest)
	before, path := b.AwaitPod("p", podspec.Ready), filepath.Join(b.Root, "objects.db")
	b.Kill()
	check(t, os.Remove(path))
	b.Start().Apply(manifest)
	undisturbed(t, b, before)

	check(t, os.Truncate(path, 0))
	b.Apply(claim("later", "16Mi"))
	b.Kill()
	contains(t, b.Start().Apply(manifest+claim("later", "16Mi")), "p unchanged", "later unchanged")
}
