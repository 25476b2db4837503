package node_test

import (
	"testing"

	"berth.io/berth/internal/testbed/berthnode"
)

func TestTheCopyExampleKeepsFilesAndOwnersAndOverwritesNothing(t *testing.T) {
	b := berthnode.New(t)
	const describe = "cd /data; stat -c '%n %u %a' . base base/table; cat link"
	fill := "cd /data; mkdir -m 700 base; echo rows > base/table; ln -s base/table link; chown -R 999 .; "
	old := b.MustWith(claim("data-old", "16Mi")+claim("data", "32Mi")+usingClaim("fill", "data-old", fill+describe, once), run(t, "-")...)
	contains(t, old, "base 999 700", "rows")

	contains(t, b.Must(run(t, example("copy.yaml"))...), "copied 1 files")
	equal(t, "the copy", b.MustWith(usingClaim("read", "data", describe, once), run(t, "-")...), old)
	again := b.Run("", run(t, example("copy.yaml"))...)
	fails(t, again, 1)
	contains(t, again.Stdout, "not empty")
}
