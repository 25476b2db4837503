package main

import (
	"bytes"
	"io"
	"path"
	"path/filepath"
	"runtime"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sync/errgroup"

	"berth.io/berth/internal/host/imagearchive"
)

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
