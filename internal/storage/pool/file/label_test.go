package file

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestALabelPastTheLimitIsRefused(t *testing.T) {
	const text = `{"berthLabel": 1, "name": "v", "pool": "p", "sizeBytes": 1}`
	for size, sound := range map[int]bool{maxLabelBytes: true, maxLabelBytes + 1: false} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "v"+labelSuffix), []byte(strings.Repeat(" ", size-len(text))+text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := readLabel(dir, "v"); (err == nil) != sound {
			t.Errorf("a label of %d bytes gave %v", size, err)
		}
	}
}
