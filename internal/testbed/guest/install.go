package guest

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/command"
)

// installedImage is the root disk that guests start from. It holds what differs from root.img.
const installedImage = "installed.qcow2"

// Install boots plain Debian, with its files in dir, and installs a package in it.
// Every later guest starts from the result.
func Install(ctx context.Context, dir, deb string) (err error) {
	g, err := newFrom(dir, built("root.img"), "raw")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	if deb, err = g.Share(deb); err != nil {
		return err
	}
	if err := g.Boot(); err != nil {
		return err
	}
	if _, err := g.Output(ctx, "dpkg", "--install", deb); err != nil {
		return fmt.Errorf("%w\n%s", err, g.Console())
	}
	if err := g.Shutdown(); err != nil {
		return err
	}
	// The name of root.img becomes relative, so that the checkout can move.
	if _, err := command.Run(ctx, built("qemu/run"), "qemu-img", "rebase", "-u", "-F", "raw", "-b", "root.img", g.path(rootFile)); err != nil {
		return err
	}
	_, err = command.Run(ctx, "mv", g.path(rootFile), built(installedImage))
	return err
}
