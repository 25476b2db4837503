// Command berth gives pods a node's own volumes, disks and devices.
package main

import (
	"os"

	"berth.io/berth/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args, os.Stdin, os.Stdout, os.Stderr)) }
