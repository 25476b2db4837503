//go:build root

package smart

import (
	"errors"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestSmartctlAcceptsTheArgumentsAndFindsNoHealthInALoopDevice(t *testing.T) {
	disk := testbed.NewDisk(t, 1<<20)
	for _, protocol := range []Protocol{ATA, SCSI, NVMe, USB} {
		for _, spins := range []bool{false, true} {
			_, err := Read(t.Context(), Drive{disk.Path, protocol, spins})
			if err == nil || !errors.Is(err, ErrAsleep) && !strings.HasPrefix(err.Error(), "smartctl ended with") {
				t.Fatalf("%s gives %v", protocol, err)
			}
			if text := strings.ToUpper(err.Error()); strings.Contains(text, "=======>") || strings.Contains(text, "NO JSON") {
				t.Errorf("%s gives %v", protocol, err)
			}
			t.Log(protocol, spins, err)
		}
	}
}
