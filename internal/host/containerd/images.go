package containerd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/imagearchive"
)

// sandboxImage is built here from catatonit, so that pods start offline.
const sandboxImage = "localhost/berth-sandbox:1"

// Import loads the images of an archive in OCI or "docker save" format.
func (d *Daemon) Import(ctx context.Context, archive string) error {
	archive, err := filepath.Abs(archive)
	if err != nil {
		return err
	}
	if err := socket.WithShortPath(d.Socket(), func(address string) error {
		_, err := command.Run(ctx, "ctr", "--address", address, "--namespace", "k8s.io", "images", "import", archive)
		return err
	}); err != nil {
		return fmt.Errorf("load the images in %s: %w", archive, err)
	}
	return nil
}

func (d *Daemon) ensureSandboxImage(ctx context.Context) error {
	conn, err := socket.GRPC(d.Socket())
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, err := runtimeapi.NewImageServiceClient(conn).ImageStatus(ctx,
		&runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: sandboxImage}})
	if err != nil || reply.Image != nil {
		return err
	}
	archive, err := buildSandboxImage()
	if err != nil {
		return fmt.Errorf("build the sandbox image: %w", err)
	}
	path := filepath.Join(d.Dir, "sandbox.tar")
	if err := os.WriteFile(path, archive, 0o600); err != nil {
		return err
	}
	return errors.Join(d.Import(ctx, path), os.Remove(path))
}

func buildSandboxImage() ([]byte, error) {
	path, err := command.Find("catatonit")
	if err != nil {
		return nil, err
	}
	layer, err := imagearchive.ProgramLayer("catatonit", path)
	if err != nil {
		return nil, err
	}
	var archive bytes.Buffer
	image := imagearchive.Image{Name: sandboxImage, Entrypoint: []string{"/catatonit", "-P"}, User: "65535:65535"}
	err = imagearchive.Write(&archive, image, bytes.NewReader(layer), int64(len(layer)))
	return archive.Bytes(), err
}
