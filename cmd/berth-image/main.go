// Command berth-image assembles and pushes the image that the chart runs. It needs
// no container engine, and runs nothing from the image.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"runtime"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sync/errgroup"

	"berth.io/berth/internal/host/imagearchive"
)

const usage = `usage: berth-image build ARCHIVE NAME TREE PROGRAM...
       berth-image push ARCHIVE NAME`

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) >= 5 && args[0] == "build":
		err = build(args[1], args[2], args[3], args[4:])
	case len(args) == 3 && args[0] == "push":
		err = push(context.Background(), args[1], args[2])
	default:
		fmt.Fprintln(os.Stderr, usage)
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "berth-image:", err)
		os.Exit(1)
	}
}

// parseTag refuses a name with no registry, which would otherwise mean Docker Hub.
func parseTag(text string) (name.Tag, error) {
	tag, err := name.NewTag(text, name.StrictValidation)
	if err != nil {
		return tag, fmt.Errorf("the image's name %q must be REGISTRY/REPOSITORY:TAG: %w", text, err)
	}
	return tag, nil
}

// build writes the archive whole or not at all, in the format of "docker save".
func build(archive, imageName, tree string, programs []string) error {
	tag, err := parseTag(imageName)
	if err != nil {
		return err
	}
	image, err := assemble(tree, programs)
	if err != nil {
		return err
	}
	partial := archive + ".tmp"
	if err := tarball.WriteToFile(partial, tag, image); err != nil {
		return errors.Join(err, os.RemoveAll(partial))
	}
	return os.Rename(partial, archive)
}

// push uses the credentials of "docker login" or "podman login", and prints the image's name with its digest.
func push(ctx context.Context, archive, imageName string) error {
	tag, err := parseTag(imageName)
	if err != nil {
		return err
	}
	image, err := tarball.ImageFromPath(archive, nil)
	if err != nil {
		return fmt.Errorf("read %s: %w", archive, err)
	}
	digest, err := image.Digest()
	if err != nil {
		return fmt.Errorf("read %s: %w", archive, err)
	}
	if err := remote.Write(tag, image, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return fmt.Errorf("push %s: %w", tag, err)
	}
	_, err = fmt.Printf("%s@%s\n", tag, digest)
	return err
}

// assemble returns an image of the tar file tree, with the programs in /usr/bin. Each
// has a layer of its own, so that an upgrade pulls only those that changed.
func assemble(tree string, programs []string) (v1.Image, error) {
	layers := make([]v1.Layer, 1+len(programs))
	var compressing errgroup.Group
	compressing.SetLimit(runtime.GOMAXPROCS(0))
	compressing.Go(func() (err error) {
		layers[0], err = tarball.LayerFromFile(tree, tarball.WithCompressedCaching)
		return err
	})
	for i, program := range programs {
		compressing.Go(func() (err error) {
			layers[1+i], err = programLayer(program)
			return err
		})
	}
	if err := compressing.Wait(); err != nil {
		return nil, err
	}
	base, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		Architecture: runtime.GOARCH,
		OS:           "linux",
		RootFS:       v1.RootFS{Type: "layers"},
		Config:       v1.Config{Entrypoint: []string{"berth"}, Env: []string{"PATH=/usr/sbin:/usr/bin"}},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layers...)
}

func programLayer(program string) (v1.Layer, error) {
	layer, err := imagearchive.ProgramLayer(path.Join("usr/bin", filepath.Base(program)), program)
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(layer)), nil }
	return tarball.LayerFromOpener(open, tarball.WithCompressedCaching)
}
