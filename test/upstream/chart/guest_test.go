//go:build vm

package chart_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/imagearchive"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
	"berth.io/berth/test/upstream/controlplane"
)

const (
	nodeName = "guest"
	// server is the address of the Service kubernetes.
	server = "10.96.0.1"
)

// machine is a guest that is a node of the cluster.
type machine struct {
	*guest.Guest
	t *testing.T
}

// joinGuest boots a guest, and starts containerd and upstream kubelet in it. The
// kubelet has its own directory, as under k0s, and the chart's image and those of the archive at hand.
func (c *cluster) joinGuest(t *testing.T, kubeletDir, archive string) machine {
	images := imageStore(t, sandboxImage(t), archive, testbed.Built(t, "image.tar"))
	m := machine{guest.Start(t), t}
	check(t, m.Plug(&guest.Disk{Bus: guest.NVMe, Serial: "images", File: images}))
	t.Cleanup(func() {
		if t.Failed() {
			logs, err := m.Output(context.Background(), "sh", "-c", "cd /var/log; tail -n 40 containerd kubelet pods/*/*/*; cat /proc/mounts")
			t.Log(logs, err)
		}
	})
	identity := c.plane.User(t, "system:node:"+nodeName, "system:nodes")
	port := must(url.Parse(identity.Host)).Port()
	identity.Host = "https://" + server
	kubeconfig := must(m.Share(controlplane.Kubeconfig(t, identity)))
	m.Must(t, "sh", "-e", inCheckout("test/upstream/chart/testdata/join.sh"), testbed.Checkout(), server, guest.Host+":"+port, kubeconfig, kubeletDir)
	return m
}

// imageStore returns a filesystem for containerd's root, with the archives unpacked in
// it. Unpacking them in the guest would take most of the test's time.
func imageStore(t *testing.T, archives ...string) string {
	dir := t.TempDir()
	root, socket, store := filepath.Join(dir, "root"), "/run/images/socket", filepath.Join(dir, "store")
	daemon := controlplane.Launch(t, "tools/containerd2/containerd", "--config=testdata/unpack.toml", "--root="+root, "--state=/run/images", "--address="+socket)
	testbed.Eventually(t, func() error { _, err := os.Stat(socket); return err })
	for _, archive := range archives {
		testbed.Command(t, testbed.Built(t, "tools/containerd2/ctr"), "--address="+socket, "--namespace=k8s.io", "images", "import", "--local", archive)
	}
	daemon.Stop()
	testbed.Command(t, "mkfs.ext4", "-q", "-O", "^has_journal", "-E", "lazy_itable_init=0", "-d", root, store, "2G")
	return store
}

// sandboxImage writes an image that only waits.
func sandboxImage(t *testing.T) string {
	var layer, archive bytes.Buffer
	files := tar.NewWriter(&layer)
	check(t, errors.Join(imagearchive.AddFile(files, "busybox", 0o755, must(os.ReadFile(must(command.Find("busybox"))))), files.Close()))
	sandbox := imagearchive.Image{Name: "localhost/sandbox:1", Entrypoint: []string{"/busybox", "sleep", "86400"}}
	path := filepath.Join(t.TempDir(), "sandbox.tar")
	check(t, imagearchive.Write(&archive, sandbox, &layer, int64(layer.Len())))
	check(t, os.WriteFile(path, archive.Bytes(), 0o600))
	return path
}

func (m machine) await(what string, condition func() error) {
	m.t.Helper()
	guest.Await(m.t, what, condition)
}

// awaitSilence waits until a script prints nothing.
func (m machine) awaitSilence(what, script string) {
	m.t.Helper()
	m.await(what, func() error {
		out, err := m.Output(m.t.Context(), "sh", "-c", script+" || true")
		if out = strings.TrimSpace(out); out != "" {
			return fmt.Errorf("%s prints:\n%s", script, out)
		}
		return err
	})
}
