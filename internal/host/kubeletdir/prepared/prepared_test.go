package prepared_test

import (
	"os"
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/host/kubeletdir/prepared"
	"berth.io/berth/internal/testbed"
)

func TestADamagedSpecificationHidesNoOtherClaimsDevices(t *testing.T) {
	dir := t.TempDir()
	const spec = `{"devices": [{"containerEdits": {"mounts": [{"hostPath": "/srv/firmware"}, null],
		"deviceNodes": [{"hostPath": "/dev/ttyUSB0"}, {"hostPath": "/links/disk", "type": "b"}, null]}}]}`
	for path, text := range map[string]string{
		prepared.File(dir, "damaged"): "{", prepared.File(dir, "sound"): spec,
		prepared.File(dir, "draft") + ".new": spec, filepath.Join(dir, "vendor.json"): spec,
	} {
		testbed.Check(t, os.WriteFile(path, []byte(text), 0o600))
	}
	claims, err := prepared.Read(dir)
	testbed.WantError(t, err, prepared.File(dir, "damaged"))
	testbed.WantEqual(t, "the claims", claims, map[types.UID]prepared.Paths{"sound": {Nodes: []string{"/dev/ttyUSB0"}, Mounts: []string{"/srv/firmware"}}})

	_, err = prepared.Read(filepath.Join(dir, "never made"))
	testbed.Check(t, err)
}
