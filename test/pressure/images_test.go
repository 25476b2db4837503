package pressure_test

import (
	"fmt"
	"io"
	"log"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// publish serves an image for each name, which takes 8 MiB more than berthnode.Image
// once unpacked. It also writes each to an archive.
func publish(t *testing.T, names ...string) (host, archives string) {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	host, archives = server.Listener.Addr().String(), t.TempDir()
	base, err := tarball.ImageFromPath(testbed.Built(t, "example.tar"), nil)
	check(t, err)
	for _, each := range names {
		layer, err := random.Layer(4*mi, types.DockerLayer)
		check(t, err)
		image, err := mutate.AppendLayers(base, layer)
		check(t, err)
		tag, err := name.NewTag(host + "/" + each + ":1")
		check(t, err)
		check(t, remote.Write(tag, image))
		check(t, tarball.WriteToFile(filepath.Join(archives, each), tag, image))
	}
	return host, archives
}

func runtimeOf(t *testing.T, b *berthnode.Berth) (runtimeapi.RuntimeServiceClient, runtimeapi.ImageServiceClient) {
	conn, err := socket.GRPC(filepath.Join(b.Root, "containerd", "containerd.sock"))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return runtimeapi.NewRuntimeServiceClient(conn), runtimeapi.NewImageServiceClient(conn)
}

// awaitImages waits until the node has just these, by the last part of their names, in order.
func awaitImages(t *testing.T, b *berthnode.Berth, want string) {
	t.Helper()
	_, images := runtimeOf(t, b)
	testbed.Eventually(t, func() error {
		reply, err := images.ListImages(t.Context(), &runtimeapi.ListImagesRequest{})
		var names []string
		for _, image := range reply.GetImages() {
			names = append(names, strings.TrimSuffix(filepath.Base(strings.Join(image.RepoTags, "")), ":1"))
		}
		if slices.Sort(names); err == nil && strings.Join(names, " ") != want {
			err = fmt.Errorf("the node has %q, want %q", names, want)
		}
		return err
	})
}

func TestOnlyPulledImagesAreRemovedTheLeastRecentlyUsedFirst(t *testing.T) {
	host, archives := publish(t, "archived", "old", "older", "recent", "running", "saved", "evicted")
	using := func(image string) string {
		return strings.Replace(pod(image, scratch, idle, "imagePullPolicy: Always"), berthnode.Image, host+"/"+image+":1", 1)
	}
	b, d := onSmallDisk(t, 256*mi)
	b.Start("--image-archive", filepath.Join(archives, "archived"))
	for _, image := range []string{"archived", "saved", "running", "recent", "old", "older"} {
		b.Apply(using(image))
	}
	for _, image := range []string{"archived", "saved", "older", "old", "recent"} {
		b.MustWith(using(image), "delete", "-f", "-")
	}
	b.Stop()

	// Removal begins below 30Mi, and ends at 40Mi.
	b.Start("--image-archive", filepath.Join(archives, "saved"), "--min-free-disk=20Mi").Apply(using("running"))
	b.Apply(strings.Replace(using("evicted"), "emptyDir: {}", "emptyDir: {sizeLimit: 1Mi}", 1))
	b.Shell("evicted", "fallocate -l 2M /v/f")
	awaitEviction(t, b, "evicted", "sizeLimit")
	d.leave(26 * mi) // The evicted pod's 2Mi may be freed before this or after.
	// An image leaves the list before its space is free, and is logged after.
	b.AwaitLog("/old:1]")
	awaitImages(t, b, "archived berth-example berth-sandbox evicted recent running saved")
	d.leave(4 * mi)
	b.AwaitLog("no pod is evicted")
	awaitImages(t, b, "archived berth-example berth-sandbox evicted running saved")
}

func TestAPodThatWentWhileBerthWasDownLeavesNothing(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(pod("running", scratch, "echo hello; "+idle))
	b.Kill()
	// As if it was killed just after it had stored the pod's deletion.
	check(t, store.Create(filepath.Join(b.Root, "objects.db"), store.Contents{State: store.Complete}))
	runtime, _ := runtimeOf(t, b.Start())
	testbed.Eventually(t, func() error {
		files, _ := filepath.Glob(filepath.Join(b.Root, "kubelet", "pod[s-]*", "*-*-*-*-*"))
		sandboxes, err := runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
		check(t, err)
		containers, err := runtime.ListContainers(t.Context(), &runtimeapi.ListContainersRequest{})
		if err == nil && len(files)+len(sandboxes.Items)+len(containers.Containers) > 0 {
			err = fmt.Errorf("there are still %v, %v and %v", files, sandboxes, containers)
		}
		return err
	})
}
