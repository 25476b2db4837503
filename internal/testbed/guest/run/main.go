// Command run boots the test guest, runs one program in it, and exits with that
// program's status. A path is a static program of the host, and a bare name is
// one of the guest's. It suits go test -exec.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
)

func main() {
	install := flag.Bool("install", false, "take a .deb in place of a program, and make the image that guests start from")
	drives := flag.String("drives", "", "have testbed.NewDrive hand out drives on this `bus`: nvme-4k, multipath or virtio")
	if flag.Parse(); flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: run [-drives BUS] PROGRAM [ARGUMENT...] | run -install PACKAGE.deb")
		os.Exit(2)
	}
	testbed.Run(func() (status int) {
		var err error
		if *install {
			err = guest.Install(context.Background(), os.TempDir(), flag.Arg(0))
		} else {
			status, err = run(guest.Bus(*drives), flag.Args())
		}
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return status
	})
}

// plugDrives returns the paths of as many drives as any test takes at once.
func plugDrives(g *guest.Guest, bus guest.Bus) (paths []string, _ error) {
	if !slices.Contains([]guest.Bus{guest.NVMe4K, guest.Multipath, guest.Virtio}, bus) {
		return nil, fmt.Errorf("-drives: there is no bus %q", bus)
	}
	for i, size := range []int64{16 * units.Mi, 16 * units.Mi, 16 * units.Mi, 256 * units.Mi, 256 * units.Mi, 2 * units.Gi} {
		d, err := g.NewDisk(bus, fmt.Sprint("drive-", i), size)
		if err != nil {
			return nil, err
		}
		paths = append(paths, g.Path(d))
	}
	return paths, nil
}

func run(drives guest.Bus, args []string) (status int, err error) {
	g, err := guest.New(os.TempDir())
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, g.Close()) }()
	command := guest.Command{Args: args, Stdout: os.Stdout, Stderr: os.Stderr}
	if dir, _ := os.Getwd(); strings.HasPrefix(dir+"/", testbed.Checkout()+"/") {
		command.Dir = dir
	}
	if strings.Contains(args[0], "/") {
		if args[0], err = g.Share(args[0]); err != nil {
			return 0, err
		}
	}
	binary := "/usr/bin/berth"
	if other := os.Getenv("BERTH_BINARY"); other != "" {
		if binary, err = g.Share(other); err != nil {
			return 0, err
		}
	}
	command.Env = []string{"BERTH_BINARY=" + binary}
	if drives != "" {
		paths, err := plugDrives(g, drives)
		if err != nil {
			return 0, err
		}
		command.Env = append(command.Env, testbed.DrivesVariable+"="+strings.Join(paths, " "))
	}
	if err := g.Boot(); err != nil {
		return 0, err
	}
	if status, err = g.Run(context.Background(), command); status != 0 || err != nil {
		fmt.Fprintf(os.Stderr, "the guest's console:\n%s", g.Console())
	}
	return status, err
}
