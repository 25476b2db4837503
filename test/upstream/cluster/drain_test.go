package cluster_test

import (
	"os"
	"path/filepath"

	"berth.io/berth/internal/testbed"
)

func wholeDisksAndFilePoolsAreDrained(s *scene) {
	s.wholePool(s.name+"-whole", s.a)
	first := s.plug(s.a)
	s.awaitDisk(s.a, first, "Pooled")
	beneath, mount := testbed.NewDisk(s.root, 128<<20), filepath.Join(s.a.dir, s.name)
	s.check(os.Mkdir(mount, 0o700))
	testbed.Command(s.T, "mkfs.ext4", "-q", beneath.Path)
	testbed.Command(s.T, "mount", beneath.Path, mount)
	s.root.Cleanup(func() { testbed.Command(s.root, "umount", "--lazy", mount) })
	s.pool(s.name, fileSpec(s.name+"/volumes", "64Mi"), s.a)
	s.claim("data", "16Mi", marked(s.a))
	s.bound("data").write("mine")
	s.awaitDisk(s.a, beneath, "Foreign")

	for _, args := range [][]string{{"volume", "move", "data", "-n", s.name, "--pool", s.name + "-whole"}, {"disk", "drain", beneath.Path}} {
		if out, status := run(s.a.command(args...)); status != 2 || !hasAll(out, "--cluster") {
			s.Errorf("on the node, berth %q ended with %d:\n%s", args, status, out)
		}
	}

	drain := "disk drain --node node-a "
	s.wantOutput(drain+beneath.Path+" --pool "+s.name, 1, "on that disk too")
	s.wantOutput(drain+beneath.Path, 0, "moved to pool "+s.name+"-whole", "it holds no volume", "what is left to do")
	s.wantOutput(drain+beneath.Path+" --cancel", 0, "takes volumes again")

	s.wantOutput(drain+first.Path, 1, "cannot be drained", "1 disk missing")
	s.awaitDisk(s.a, first, "Held")
	second := s.plug(s.a)
	s.awaitDisk(s.a, second, "Pooled")
	s.wantOutput(drain+first.Path, 0, "moved to pool "+s.name+"-whole", "it can be pulled")
	s.awaitDisk(s.a, first, "Drained")
	s.awaitDisk(s.a, second, "Held")
	if s.bound("data").wantData("mine"); holds(first, "mine") {
		s.Error("the drained disk is not zeroed")
	}
	s.wantOutput("disk wipe --yes --node node-a "+first.Path, 0, "wiped")
}
