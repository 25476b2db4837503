//go:build vm

package vm

import (
	"bytes"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed/guest"
)

func TestADiskIsDrainedUnderLoadOntoOneThatWasJustPluggedIn(t *testing.T) {
	m := newMachine(t, "thick")
	old := m.plug(guest.SCSI, "thick-old")
	m.startAgent()
	path := m.awaitJoined(old.Serial).Path
	m.startTenant()
	if _, err := m.Output(t.Context(), m.command("disk", "drain", path)...); err == nil || !strings.Contains(err.Error(), "no space") {
		t.Errorf("with nowhere to go, the drain gave %v", err)
	}
	m.awaitJoined(m.plug(guest.NVMe, "thick-new").Serial)
	before := m.synced.Load()
	if out := m.Must(t, m.command("disk", "drain", path)...); !strings.Contains(out, "can be pulled") || m.synced.Load() == before {
		t.Errorf("the drain said %q, and %d records were written meanwhile", out, m.synced.Load()-before)
	}
	must(t, m.Unplug(old))
	if data, err := os.ReadFile(old.File); err != nil || bytes.Count(data, []byte{0}) != len(data) {
		t.Errorf("the drained disk is not all zeros (%v)", err)
	}
	m.awaitWrites(20)

	// A disk that is pulled with no warning takes nothing from the others.
	spare := m.plug(guest.SCSI, "thick-spare")
	id := m.awaitJoined(spare.Serial).ID
	must(t, m.Unplug(spare))
	m.awaitWrites(20)
	m.Must(t, m.command("disk", "drain", string(id))...)
	m.Must(t, m.command("check")...)
	m.cutPower()
	must(t, m.Boot())
	m.startAgent()
	m.startTenant()
}

func TestEverySyncedWriteSurvivesTwentyPowerCutsWhileDisksDrain(t *testing.T) {
	m, random := newMachine(t, "thick", "thin"), rand.New(rand.NewPCG(1, 2))
	for _, pool := range m.pools {
		m.plug(guest.SCSI, pool+"-a")
		m.plug(guest.NVMe, pool+"-b")
	}
	m.cutPower() // The disks are there from the first start on.
	for cut := 1; cut <= 20; cut++ {
		must(t, m.Boot())
		m.startAgent()
		m.startTenant()
		m.stir(m.pools[cut%2])
		m.awaitWrites(5 + random.Int64N(60))
		m.cutPower()
		t.Logf("cut %d came after %d records", cut, m.synced.Load())
	}
	must(t, m.Boot())
	m.startAgent()
	m.startTenant()
	for _, d := range m.disks() {
		if d.State == model.DiskDraining {
			m.Must(t, m.command("disk", "drain", d.Path)...)
		}
	}
	m.awaitWrites(5)
	m.Must(t, m.command("check")...)
}

// stir keeps a pool's volume moving between its two disks, and waits for nothing.
func (m *machine) stir(pool string) {
	disks := m.disks()
	a, b := disks[pool+"-a"], disks[pool+"-b"]
	m.t.Logf("%s: %s; %s", pool, a.Reason, b.Reason)
	for _, d := range []model.Disk{a, b} {
		var args []string
		switch {
		case d.State == model.DiskDrained:
			args = []string{"disk", "wipe", d.Path, "--yes"}
		case a.State == model.DiskHeld && b.State == model.DiskHeld && strings.Contains(d.Reason, "1 volume"):
			args = []string{"disk", "drain", d.Path}
		default:
			continue
		}
		m.tasks.Go(func() {
			if status, err := m.Run(m.t.Context(), guest.Command{Args: m.command(args...)}); err == nil && status != 0 {
				m.t.Errorf("berth %q exited with %d", args, status)
			}
		})
	}
}
