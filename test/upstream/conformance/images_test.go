//go:build conformance

package conformance

import (
	"archive/tar"
	"bytes"
	"io"
	"log"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"berth.io/berth/internal/host/imagearchive"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/joined"
)

// serveImages runs a registry with every tag by which the tests know the images. It
// returns its address, and the environment in which the tests pull from it.
func serveImages(t *testing.T) (address string, environment []string) {
	listener, err := net.Listen("tcp", joined.Gateway+":0")
	must(t, err)
	server := httptest.NewUnstartedServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	must(t, server.Listener.Close())
	server.Listener, address = listener, listener.Addr().String()
	server.Start()
	t.Cleanup(server.Close)

	repositories := filepath.Join(t.TempDir(), "repositories.yaml")
	must(t, os.WriteFile(repositories, []byte(strings.ReplaceAll(
		"{promoterE2eRegistry: 'HERE/e2e', gcRegistry: 'HERE/e2e', invalidRegistry: 'HERE/invalid'}", "HERE", address)), 0o600))
	environment = []string{"KUBE_TEST_REPO_LIST=" + repositories, "HOME=" + t.TempDir(), "TMPDIR=" + os.TempDir(), "PATH=" + os.Getenv("PATH")}
	list := exec.Command(testbed.Built(t, "conformance/suite.test"), "--list-images")
	list.Env = environment
	wanted, err := list.Output()
	must(t, err)

	built := images(t)
	for reference := range strings.FieldsSeq(string(wanted)) {
		if !strings.HasPrefix(reference, address+"/e2e/") {
			continue
		}
		tag, err := name.NewTag(reference, name.Insecure)
		must(t, err)
		if image := built[path.Base(tag.RepositoryStr())]; image != nil {
			must(t, remote.Write(tag, image, remote.WithContext(t.Context())))
		}
	}
	return address, environment
}

// images assembles the layers of scripts/conformance-layers, by the names that the tests use.
func images(t *testing.T) map[string]v1.Image {
	layer := func(name string) v1.Layer {
		layer, err := tarball.LayerFromFile(testbed.Built(t, "conformance/layers/"+name+".tar"), tarball.WithCompressedCaching)
		must(t, err)
		return layer
	}
	image := func(config v1.Config, layers ...v1.Layer) v1.Image {
		config.Env = []string{"PATH=/usr/local/bin:/usr/bin:/bin"}
		image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{Architecture: runtime.GOARCH, OS: "linux", RootFS: v1.RootFS{Type: "layers"}, Config: config})
		must(t, err)
		image, err = mutate.AppendLayers(image, layers...)
		must(t, err)
		return image
	}
	busybox, shell := layer("busybox"), []string{"sh"}
	pause := image(v1.Config{Entrypoint: []string{"/pause", "-P"}, User: "65535:65535"}, layer("pause"))
	return map[string]v1.Image{
		"busybox":    image(v1.Config{Cmd: shell}, busybox),
		"nonroot":    image(v1.Config{Cmd: shell, User: "1234"}, busybox),
		"nonewprivs": image(v1.Config{Cmd: []string{"nnp"}}, busybox, layer("nonewprivs")),
		"agnhost":    image(v1.Config{Entrypoint: []string{"/agnhost"}, Cmd: []string{"pause"}}, busybox, layer("agnhost"), privateRegistry(t, pause)),
		"pause":      pause,
		// Its tests run only hostname.
		"glibc-dns-testing": image(v1.Config{Cmd: shell}, busybox, layer("glibc")),
		// One test changes a container to this image, and runs only its shell.
		"nginx": image(v1.Config{Cmd: []string{"false"}}, busybox),
	}
}

// privateRegistry returns the files from which agnhost's fake-registry-server serves an image as pause:testing.
func privateRegistry(t *testing.T, image v1.Image) v1.Layer {
	var archive bytes.Buffer
	files := tar.NewWriter(&archive)
	add := func(name string, data []byte) {
		must(t, imagearchive.AddFile(files, path.Join("var/registry/pause", name), 0o644, data))
	}
	store := func(kind string, data []byte) v1.Hash {
		digest, _, err := v1.SHA256(bytes.NewReader(data))
		must(t, err)
		add(path.Join(kind, digest.Algorithm, digest.Hex[:2], digest.Hex, "data"), data)
		return digest
	}
	manifest, err := image.RawManifest()
	must(t, err)
	add("manifests/testing", []byte(store("manifests", manifest).String()))
	config, err := image.RawConfigFile()
	must(t, err)
	store("blobs", config)
	layers, err := image.Layers()
	must(t, err)
	for _, layer := range layers {
		blob, err := layer.Compressed()
		must(t, err)
		data, err := io.ReadAll(blob)
		must(t, err)
		store("blobs", data)
	}
	must(t, files.Close())
	return static.NewLayer(archive.Bytes(), types.DockerUncompressedLayer)
}
