package teardown

import (
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"

	"berth.io/berth/internal/testbed"
)

// A volume is staged and published, and a container has mounted in it and on it. Mount 8 has come to cover mount 7.
const mounts = `1 1 8:1 / / rw - ext4 root rw
2 1 7:0 / /stage rw shared:1 - ext4 volume rw
3 1 7:0 /sub /pod/v rw shared:1 - ext4 volume rw
4 3 0:40 / /pod/v/fuse rw - fuse daemon rw
5 2 0:40 / /stage/sub/fuse rw - fuse daemon rw
6 3 0:41 / /pod/v rw - tmpfs stacked rw
7 1 0:42 / /pod/v2/old rw - tmpfs hidden rw
8 1 0:43 / /pod/v2 rw - tmpfs cover rw
`

func parse(t *testing.T) table {
	all, err := mountinfo.GetMountsFromReader(strings.NewReader(mounts), nil)
	testbed.Check(t, err)
	return all
}

func TestAVolumesOwnMountIsTheLowestThatItsPathReaches(t *testing.T) {
	all := parse(t)
	for path, want := range map[string]int{"/stage": 2, "/pod/v": 3, "/pod/v2": 8, "/pod/v2/old": 0, "/pod": 0} {
		got := 0
		if m := all.base(path); m != nil {
			got = m.ID
		}
		testbed.WantEqual(t, path, got, want)
	}
}

func TestANeighbourWithALongerNameIsNotInsideAVolume(t *testing.T) {
	var ids []int
	for _, m := range parse(t).from("/pod/v") {
		ids = append(ids, m.ID)
	}
	testbed.WantEqual(t, "the mounts", ids, []int{3, 4, 6})
}

func TestThePropagatedCopiesOfAMountCountOnce(t *testing.T) {
	all := parse(t)
	testbed.WantEqual(t, "the FUSE mounts", all.places(all.of(superblock{0, 40})), 1)
	testbed.WantEqual(t, "the volume's mounts", all.places(all.of(superblock{7, 0})), 2)
}
