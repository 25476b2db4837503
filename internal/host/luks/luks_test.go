package luks_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/testbed"
)

func TestOnlyWhatProvablyHoldsNoDataMayBeFormatted(t *testing.T) {
	const headers, subsystem = 32 << 10, 208
	image := func(at int, text string) []byte {
		data := make([]byte, headers)
		copy(data[at:], text)
		return data
	}
	for name, c := range map[string]struct {
		data []byte
		want bool
	}{
		"zeros":                       {image(0, ""), true},
		"a format that was cut short": {image(subsystem, "berth-unfinished"), true},
		"a finished format":           {image(subsystem, "berth"), false},
		"another's subsystem":         {image(subsystem, "berth-unfinished-too"), false},
		"only the second header":      {image(16<<10, "SKUL"), false},
		"too short to tell":           {make([]byte, 512), false},
	} {
		path := filepath.Join(t.TempDir(), "volume")
		testbed.Check(t, os.WriteFile(path, c.data, 0o600))
		testbed.WantEqual(t, name, luks.Virgin(path), c.want)
		if !c.want {
			testbed.WantError(t, luks.Format(t.Context(), blockdev.Node{Path: path}, "key"), "may hold data")
		}
		testbed.Check(t, luks.Clear(path))
		testbed.WantEqual(t, name+", cleared", luks.Virgin(path), true)
	}
}

func TestAKeyIsNotPrinted(t *testing.T) {
	testbed.WantEqual(t, "the text", fmt.Sprintf("%v %+v", luks.Key("hunter2"), struct{ Key luks.Key }{"hunter2"}), "(secret) {Key:(secret)}")
}
