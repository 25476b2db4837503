//go:build vm

package vm

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed/guest"
)

const (
	root      = guest.StateDir + "/berth"
	poolsFile = guest.StateDir + "/pools.yaml"
	filesDir  = "/mnt"
	diskBytes = 256 * units.Mi
	// patience allows for emulation on a busy machine.
	patience = 8 * time.Minute
)

// machine is a guest that runs berth agent and a tenant, with some of poolSpecs.
type machine struct {
	*guest.Guest
	t     *testing.T
	tests string
	pools []string
	// synced is how many records the tenant has said are durable.
	synced atomic.Int64
	// tasks end when the power is cut, and ended has how each did.
	tasks sync.WaitGroup
	ended chan error
}

// poolSpecs are the pools that a machine can have. The file pool is in filesDir.
var poolSpecs = map[string]string{
	"thick": "disks: {serial: 'thick-*'}, lvm: {}",
	"thin":  "disks: {serial: 'thin-*'}, lvm: {thin: {}}",
	"whole": "disks: {serial: 'whole-*'}, whole: {}",
	"file":  "file: {directory: " + filesDir + "/pool, reserve: 0}",
}

func newMachine(t *testing.T, pools ...string) *machine {
	m := &machine{Guest: guest.Start(t), t: t, pools: pools}
	t.Cleanup(m.cutPower)
	self, err := os.Executable()
	must(t, err)
	m.tests, err = m.Share(self)
	must(t, err)
	var manifests strings.Builder
	for _, pool := range pools {
		fmt.Fprintf(&manifests, "---\n{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: %s}, spec: {%s}}\n", pool, poolSpecs[pool])
	}
	m.Must(t, "sh", "-c", `printf %s "$0" >"$1"; sync`, manifests.String(), poolsFile)
	return m
}

func (m *machine) plug(bus guest.Bus, serial string) *guest.Disk {
	d, err := m.NewDisk(bus, serial, diskBytes)
	must(m.t, err)
	return d
}

// background runs a program that must last until the power is cut.
func (m *machine) background(stdout io.Writer, args ...string) {
	m.tasks.Go(func() {
		var stderr bytes.Buffer
		status, err := m.Run(m.t.Context(), guest.Command{Args: args, Stdout: stdout, Stderr: &stderr})
		if m.t.Log(stderr.String()); err == nil {
			m.ended <- fmt.Errorf("%q exited with %d", args, status)
		}
	})
}

func (m *machine) startAgent() {
	m.ended = make(chan error, 2)
	m.background(nil, "berth", "agent", "--root", root, "--kubelet-dir", kubeletDir, "--pools", poolsFile)
	m.await(func() error {
		_, err := m.Output(m.t.Context(), "sh", "-c", `for i in 1 2 3 4 5 6 7 8; do test -S "$0" && exit; sleep 1; done; false`, csi.Socket(kubeletDir))
		return err
	})
}

// startTenant returns once the tenant has checked all that was synced, and has written more.
func (m *machine) startTenant() {
	lines, stdout := io.Pipe()
	go func() {
		for counts := bufio.NewScanner(lines); counts.Scan(); {
			if count, err := strconv.ParseInt(counts.Text(), 10, 64); err == nil {
				m.synced.Store(count)
			}
		}
	}()
	m.t.Cleanup(func() { stdout.Close() })
	m.background(stdout, append([]string{m.tests, tenantCommand, fmt.Sprint(m.synced.Load())}, m.pools...)...)
	m.awaitWrites(1)
}

func (m *machine) awaitWrites(more int64) {
	m.t.Helper()
	want := m.synced.Load() + more
	for m.synced.Load() < want {
		seen := m.synced.Load()
		m.await(func() error {
			if m.synced.Load() == seen {
				return fmt.Errorf("the tenant is stuck at %d records", seen)
			}
			return nil
		})
	}
}

// await is Eventually at the guest's pace, and fails at once if the agent or the tenant has.
func (m *machine) await(check func() error) {
	m.t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			m.t.Fatalf("after %v: %v", patience, err)
		}
		select {
		case err := <-m.ended:
			m.t.Fatal(err)
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func (m *machine) cutPower() {
	m.CutPower()
	m.tasks.Wait()
}

func (m *machine) command(args ...string) []string {
	return append([]string{"berth", "--root", root}, args...)
}

// disks returns the disks by serial.
func (m *machine) disks() map[string]model.Disk {
	var list struct{ Items []model.Disk }
	must(m.t, json.Unmarshal([]byte(m.Must(m.t, m.command("disks", "-o", "json")...)), &list))
	disks := map[string]model.Disk{}
	for _, d := range list.Items {
		disks[d.Serial] = d
	}
	return disks
}

func (m *machine) awaitJoined(serial string) (d model.Disk) {
	m.t.Helper()
	m.await(func() error {
		if d = m.disks()[serial]; !strings.Contains(d.Reason, "unallocated") {
			return fmt.Errorf("disk %s is %+v", serial, d)
		}
		return nil
	})
	return d
}
