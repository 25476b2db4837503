//go:build vm

// Package vm tests what only a machine's outside can do: plug disks and cut the power.
package vm

import (
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
	"berth.io/berth/internal/testbed/guest/wire"
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == tenantCommand && wire.InGuest() {
		log.Fatal(tenant(os.Args[2:]))
	}
	if len(os.Args) > 2 && os.Args[1] == publishCommand && wire.InGuest() {
		if err := publish(os.Args[2]); err != nil {
			log.Fatal(err)
		}
		return
	}
	testbed.Main(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheGuestPlugsDisksForwardsPortsAndLosesOnlyUnsyncedWrites(t *testing.T) {
	g := guest.Start(t)
	awaitDisks := func(want string) {
		testbed.Eventually(t, func() error {
			got, err := g.Output(t.Context(), "sh", "-c", "echo $(lsblk --nodeps --noheadings --output SERIAL | grep -v fixed | sort)")
			if got = strings.TrimSpace(got); got != want {
				return errors.Join(fmt.Errorf("the disks are %q, want %q", got, want), err)
			}
			return err
		})
	}
	scsi, err := g.NewDisk(guest.SCSI, "one", 64<<20)
	must(t, err)
	nvme, err := g.NewDisk(guest.NVMe, "two", 64<<20)
	must(t, err)
	awaitDisks("one two")
	must(t, errors.Join(g.Unplug(scsi), g.Unplug(nvme)))
	awaitDisks("")
	must(t, g.Plug(scsi))

	g.Must(t, "sh", "-c", "cd /state; echo kept >synced; sync; echo lost >unsynced")
	g.CutPower()
	must(t, g.Boot())
	awaitDisks("one")
	g.Must(t, "test", "!", "-s", "/state/unsynced")

	must(t, g.Forward(8080))
	g.Must(t, "busybox", "httpd", "-p", "8080", "-h", guest.StateDir)
	reply, err := http.Get("http://127.0.0.1:8080/synced")
	must(t, err)
	defer reply.Body.Close()
	if got, err := io.ReadAll(reply.Body); string(got) != "kept\n" {
		t.Errorf("the synced file holds %q (%v)", got, err)
	}
}

func TestTheGuestIsAnOrdinaryServer(t *testing.T) {
	g := guest.Start(t)
	for script, want := range map[string]string{
		"systemctl is-system-running":                           "running",
		"systemctl is-active systemd-udevd multipathd apparmor": "active active active",
		"aa-enabled": "Yes",
		"stat --file-system --format %T /sys/fs/cgroup":                        "cgroup2fs",
		"dpkg-query --show --showformat '${Status}' berth":                     "install ok installed",
		"blockdev --getss " + guest.NVMeDisk:                                   "4096",
		"multipath -ll " + guest.MultipathDisk + " | grep -c 'active ready'":   "2",
		"lsblk --nodeps --noheadings --output TYPE,SERIAL " + guest.VirtioDisk: "disk",
	} {
		testbed.WantEqual(t, script, strings.Fields(g.Must(t, "sh", "-c", script)), strings.Fields(want))
	}
	must(t, g.Shutdown())
}
