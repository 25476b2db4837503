// Command berth-fusermount is the fusermount of containers that have the limit berth.io/fuse. The agent also
// runs it, as root, to carry out each of their requests. It is apart from berth so that it starts in a moment.
package main

import (
	"os"

	"berth.io/berth/internal/driver/fuse/fusermount"
	"berth.io/berth/internal/driver/fuse/mounter"
)

func main() {
	if len(os.Args) == 3 && os.Args[1] == mounter.Flag {
		os.Exit(mounter.Main(os.Args[2]))
	}
	os.Exit(fusermount.Main(os.Args, os.Stdout, os.Stderr))
}
