//go:build vm

package vm

import (
	"fmt"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed/guest"
)

// newMachineOn has every kind of pool, each on a drive of that bus.
func newMachineOn(t *testing.T, bus guest.Bus) *machine {
	m := newMachine(t, "file", "whole", "thick", "thin")
	var paths []string
	for _, pool := range m.pools {
		paths = append(paths, m.Path(m.plug(bus, pool+"-a")))
	}
	m.Must(t, append([]string{"udevadm", "wait", "--settle"}, paths...)...)
	m.Must(t, "sh", "-ec", `mkfs.ext4 -q -m 0 "$0"; echo "$0 $1 ext4" >>/etc/fstab; mount "$1"; sync`, paths[0], filesDir)
	return m
}

func (m *machine) awaitPaths(want int) {
	m.t.Helper()
	m.await(func() error {
		// The guest's own multipath disk has no pool.
		out, err := m.Output(m.t.Context(), "multipath", "-ll")
		if got := strings.Count(out, "active ready"); err == nil && got != want*(len(m.pools)+1) {
			return fmt.Errorf("each disk should have %d paths:\n%s", want, out)
		}
		return err
	})
}

func TestNoWriteIsLostWhenEitherPathFails(t *testing.T) {
	m := newMachineOn(t, guest.Multipath)
	m.startAgent()
	m.startTenant()
	for path := range 2 {
		must(t, m.FailPath(path))
		m.awaitPaths(1)
		m.awaitWrites(20)
		m.Must(t, m.command("check")...)
		must(t, m.RestorePath(path))
		m.awaitPaths(2)
		m.awaitWrites(20)
	}
	m.Must(t, m.command("check")...)
	// The next tenant reads every record from the disks.
	m.cutPower()
	must(t, m.Boot())
	m.startAgent()
	m.startTenant()
	m.Must(t, m.command("check")...)
}
