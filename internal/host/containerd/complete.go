package containerd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/files"
)

// A containerd that starts on a full disk leaves out the containers whose status it
// cannot rewrite, and serves the rest. A kubelet would start those a second time, or
// give their disks away. So the kubelet's socket leads only to one that lists them all.

// Socket is the path of the CRI endpoint.
func (d *Daemon) Socket() string { return filepath.Join(d.Dir, "cri.sock") }

// ownSocket is where containerd listens.
func (d *Daemon) ownSocket() string { return filepath.Join(d.Dir, "containerd.sock") }

// offerIfComplete makes Socket lead to containerd, or else ends it.
func (d *Daemon) offerIfComplete(ctx context.Context, client runtimeapi.RuntimeServiceClient) error {
	switch id, err := d.unlisted(ctx, client); {
	case err != nil:
		return err
	case id != "":
		return errors.Join(fmt.Errorf("containerd could not load container %.12s, as when its disk is full (see %s)", id, d.logPath()),
			files.Remove(d.Socket()), d.process.Signal(unix.SIGKILL), d.process.Wait(ctx))
	}
	if err := os.Symlink(filepath.Base(d.ownSocket()), d.Socket()); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// unlisted returns a container that may be running, and that CRI does not list.
func (d *Daemon) unlisted(ctx context.Context, client runtimeapi.RuntimeServiceClient) (id string, _ error) {
	stored, err := files.Names(filepath.Join(d.Dir, "root", criContainers))
	if files.IgnoreMissing(err) != nil {
		return "", err
	}
	reply, err := client.ListContainers(ctx, new(runtimeapi.ListContainersRequest))
	if err != nil {
		return "", err
	}
	for _, id := range stored {
		if !slices.ContainsFunc(reply.GetContainers(), func(c *runtimeapi.Container) bool { return c.GetId() == id }) && files.Exists(d.bundles(), id) {
			return id, nil
		}
	}
	return "", nil
}
