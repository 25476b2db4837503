//go:build root

package standalone

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/testbed"
)

// lvmNode is a node with no kubelet, whose Pool has two disks of 32Mi. Its volumes have no devices.
func lvmNode(t *testing.T) *Node {
	first, second := testbed.NewDisk(t, 32*units.Mi+lvm2.HeaderBytes), testbed.NewDisk(t, 32*units.Mi+lvm2.HeaderBytes)
	n := openNode(t, t.TempDir())
	t.Cleanup(func() { _ = n.Close() })
	if err := applyText(t, n, fmt.Sprintf(`---
{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: fast}, spec: {lvm: {}, disks: {paths: [%q, %q]}}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: fast}, provisioner: csi.berth.io,
  parameters: {pool: fast}, allowVolumeExpansion: true, volumeBindingMode: Immediate}
`, first.Link(), second.Link())+rawClaim("16Mi")); err != nil {
		t.Fatal(err)
	}
	return n
}

func rawClaim(size string) string {
	return `---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data},
  spec: {storageClassName: fast, volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: ` + size + `}}}}`
}

func wantClaimSize(t *testing.T, n *Node, size string) {
	t.Helper()
	claim, _ := store.Get[*corev1.PersistentVolumeClaim](n.store.Snapshot(), "default", "data")
	if asks, has := claim.Spec.Resources.Requests.Storage().String(), claim.Status.Capacity.Storage().String(); asks != size || has != size {
		t.Errorf("the stored claim asks for %s and has %s, want %s", asks, has, size)
	}
}

func TestAGrowthThatFitsOnlyOnAnotherDiskIsNotStored(t *testing.T) {
	n := lvmNode(t)
	if err := applyText(t, n, rawClaim("40Mi")); err == nil {
		t.Error("the growth was accepted")
	}
	wantClaimSize(t, n, "16Mi")
	if err := applyText(t, n, rawClaim("32Mi")); err != nil {
		t.Error(err)
	}
	wantClaimSize(t, n, "32Mi")
}

func TestAGrowthThatLVMRefusesIsNotStored(t *testing.T) {
	n, bin := lvmNode(t), t.TempDir()
	installed, err := command.Find("lvm")
	if err != nil {
		t.Fatal(err)
	}
	script := fmt.Sprintf("#!/bin/sh\n[ \"$1\" != lvextend ] && exec %s \"$@\"\necho not today >&2\nexit 5\n", installed)
	if err := os.WriteFile(filepath.Join(bin, "lvm"), []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	path := os.Getenv("PATH")
	t.Setenv("PATH", bin+":"+path)
	if err := applyText(t, n, rawClaim("32Mi")); err == nil || !strings.Contains(err.Error(), "not today") {
		t.Errorf("got %v, want lvm's refusal", err)
	}
	wantClaimSize(t, n, "16Mi")
	t.Setenv("PATH", path)
	if err := applyText(t, n, rawClaim("24Mi")); err != nil {
		t.Error(err)
	}
	wantClaimSize(t, n, "24Mi")
}
