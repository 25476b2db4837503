//go:build root

package storage_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
)

func TestLVMGrowthThatFailsInDoubtBlocksNoOther(t *testing.T) {
	n := newNode(t, lvmPool("", lvmDisks(t, 32)...))
	n.allocate("v", 8)

	// From lvextend on, lvm fails, so berth cannot learn whether the volume has grown.
	bin := t.TempDir()
	script := fmt.Sprintf("#!/bin/sh\n[ \"$1\" != lvextend ] || touch \"$0.broken\"\n[ ! -e \"$0.broken\" ] && exec %s \"$@\"\n", must(command.Find("lvm")))
	check(t, os.WriteFile(filepath.Join(bin, "lvm"), []byte(script), 0o700))
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	_, err := n.Volumes.Expand(t.Context(), "v", 12*units.Mi, 0)
	wantMessage(t, err, "has not finished growing")

	check(t, os.Remove(filepath.Join(bin, "lvm")))
	_, err = n.Volumes.Expand(t.Context(), "v", 36*units.Mi, 0)
	wantError(t, err, model.ErrOutOfRange)
	if v, err := n.Volumes.Expand(t.Context(), "v", 32*units.Mi, 0); err != nil || v.SizeBytes != 32*units.Mi {
		t.Errorf("the next growth gave %+v, %v", v, err)
	}
}
