package spare_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/spare"
	"berth.io/berth/internal/testbed"
)

func TestTheCopyStandsInForADamagedFileAndNeverForARemovedOne(t *testing.T) {
	garble := func(path, text string) error { return os.WriteFile(path, []byte(text), 0o600) }
	for name, c := range map[string]struct {
		spoil   func(path string) error
		failure string
	}{
		"damaged":      {func(path string) error { return garble(path, "junk") }, ""},
		"copy damaged": {func(path string) error { return garble(spare.Path(path), "junk") }, ""},
		"both damaged": {func(path string) error { _ = garble(spare.Path(path), "other"); return garble(path, "junk") }, "junk"},
		"removed":      {os.Remove, "no such file"},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "file")
			testbed.Check(t, spare.Write(path, []byte("old")), spare.Write(path, []byte("new")), c.spoil(path))
			data, err := spare.Read(path, func(data []byte) error {
				if len(data) != len("new") {
					return fmt.Errorf("it has %s", data)
				}
				return nil
			})
			if testbed.WantError(t, err, c.failure); err == nil && string(data) != "new" {
				t.Errorf("read %q", data)
			}
		})
	}
}

func TestRemoveLeavesNoCopyAndMayBeRepeated(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "file")
	testbed.Check(t, spare.Write(path, []byte("secret")), spare.Remove(path), spare.Remove(path))
	if left, err := os.ReadDir(dir); len(left) > 0 || err != nil {
		t.Errorf("%v is left (%v)", left, err)
	}
}
