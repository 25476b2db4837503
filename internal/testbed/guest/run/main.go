// Command run boots the test guest, runs one program in it, and exits with that
// program's status. A path is a static program of the host, and a bare name is
// one of the guest's. It suits go test -exec.
//
// With -install it makes the image that guests start from, with that package in it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
)

func main() {
	if len(os.Args) < 2 {
		fmt.Fprintln(os.Stderr, "usage: run PROGRAM [ARGUMENT...] | run -install PACKAGE.deb")
		os.Exit(2)
	}
	testbed.Run(func() int {
		status, err := run(os.Args[1:])
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return status
	})
}

func run(args []string) (status int, err error) {
	if len(args) == 2 && args[0] == "-install" {
		return 0, guest.Install(context.Background(), os.TempDir(), args[1])
	}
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
	if binary := os.Getenv("BERTH_BINARY"); binary != "" {
		if binary, err = g.Share(binary); err != nil {
			return 0, err
		}
		command.Env = []string{"BERTH_BINARY=" + binary}
	}
	if err := g.Boot(); err != nil {
		return 0, err
	}
	if status, err = g.Run(context.Background(), command); status != 0 || err != nil {
		fmt.Fprintf(os.Stderr, "the guest's console:\n%s", g.Console())
	}
	return status, err
}
