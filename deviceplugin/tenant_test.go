//go:build root

package deviceplugin_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/stubkubelet"
)

// assertRefused waits until the pod's start fails for that reason. It must never succeed.
func (m *machine) assertRefused(g checkpoint.Grant, reason string) {
	m.t.Helper()
	testbed.Eventually(m.t, func() error {
		err := m.preStart(g)
		if err == nil {
			m.t.Fatalf("pod %s started", g.Pod)
		}
		if !strings.Contains(err.Error(), reason) {
			return fmt.Errorf("got %w, want %q", err, reason)
		}
		return nil
	})
}

func TestAContainerGetsAllItsDisksAtThePathsThatBerthDisksLists(t *testing.T) {
	m := newAgent(t, 3, v1alpha1.AfterUseWipe)
	g := m.mustAdmit("p", 2)
	ids := g.Devices.IDs()
	want := "/dev/berth/raw/" + ids[0] + ",/dev/berth/raw/" + ids[1]
	devices, envs := g.Response.Devices, g.Response.Envs
	if envs["BERTH_DISKS"] != want || envs["BERTH_DISKS_RAW"] != want || devices[0].ContainerPath+","+devices[1].ContainerPath != want {
		t.Errorf("got %v", g.Response)
	}
	if _, err := os.Stat(devices[0].HostPath); err == nil {
		t.Error("a disk can be reached before its pod is known")
	}
	if disks := m.start(t, g); len(disks) != 2 || disks[0] == disks[1] {
		t.Errorf("the container gets %v", disks)
	}
	if again, err := m.Allocate(raw, ids[1], ids[0]); err != nil || again.Envs["BERTH_DISKS"] != want {
		t.Errorf("a repeated call gave %v, %v", again, err)
	}
	m.Await(raw, 3, 0)
}

func TestTheNextTenantReadsZerosUnlessThePoolKeeps(t *testing.T) {
	for afterUse, want := range map[v1alpha1.AfterUse]string{v1alpha1.AfterUseWipe: "", v1alpha1.AfterUseKeep: "first"} {
		m := newAgent(t, 2, afterUse)
		first := m.mustAdmit("first", 2)
		fill(t, "first", m.start(t, first)...)
		m.remove(t, first)
		assertFull(t, want, m.start(t, m.mustAdmit("second", 2))...)
	}
}

func TestAPodKeepsItsDiskUnwipedThroughEveryRestart(t *testing.T) {
	m := newAgent(t, 1, v1alpha1.AfterUseWipe)
	g := m.mustAdmit("p", 1)
	fill(t, "p", m.start(t, g)...)
	for name, restart := range map[string]func(){
		"container": func() {},
		"admission": func() {
			_, err := m.Allocate(raw, g.Devices.IDs()...)
			check(t, err)
		},
		"kubelet": func() { m.Stop(); m.Kubelet = stubkubelet.Start(t, m.config.PluginDir) },
		"agent":   func() { m.stop(); m.startAgent() },
		"ledger": func() {
			m.stop()
			check(t, os.Remove(filepath.Join(m.config.Root, "storage", "ledger.db")))
			m.startAgent()
		},
	} {
		t.Log("restart:", name)
		restart()
		if ids := m.Await(raw, 1, 0); !slices.Equal(ids, g.Devices.IDs()) {
			t.Errorf("listed %v", ids)
		}
		assertFull(t, "p", m.start(t, g)...)
	}
}

func TestOwnersKeepTheirDisksWhenKernelNamesChangeInAReboot(t *testing.T) {
	m := newAgent(t, 2, v1alpha1.AfterUseWipe)
	pods := []checkpoint.Grant{m.mustAdmit("p", 1), m.mustAdmit("q", 1)}
	for _, g := range pods {
		fill(t, string(g.Pod), m.start(t, g)...)
	}
	m.stop()
	a, b := m.disks[0], m.disks[1]
	for old := a.Path; a.Path == old; {
		a.Unplug(t)
		b.Unplug(t)
		b.Attach(t)
		a.Attach(t)
	}
	m.startAgent()
	m.Await(raw, 2, 0)
	for _, g := range pods {
		assertFull(t, string(g.Pod), m.start(t, g)...)
	}
}

func TestAHeldDiskThatVanishesStaysListedAndReturnsWithItsData(t *testing.T) {
	m := newAgent(t, 2, v1alpha1.AfterUseWipe)
	g, other := m.mustAdmit("p", 1), m.mustAdmit("q", 1)
	disk := m.start(t, g)[0]
	fill(t, "p", disk)
	disk.Unplug(t)
	m.assertRefused(g, "missing")
	if _, err := os.Lstat(g.Response.Devices[0].HostPath); err == nil {
		t.Error("the link outlived its disk")
	}
	m.start(t, other)
	m.stop()
	m.startAgent()
	m.Await(raw, 2, 0)
	disk.Attach(t)
	assertFull(t, "p", m.start(t, g)...)
}

func TestAForceDeletedPodKeepsItsDiskUntilItStopsWriting(t *testing.T) {
	m := newAgent(t, 1, v1alpha1.AfterUseWipe)
	first := m.mustAdmit("first", 1)
	disk := m.start(t, first)[0]
	fill(t, "first", disk)
	m.forget(first)
	second := m.mustAdmit("second", 1)
	m.assertRefused(second, "in use by pod first")

	writer, err := os.OpenFile(disk.Path, os.O_WRONLY, 0)
	check(t, err)
	defer writer.Close()
	check(t, os.Remove(m.podDirectory(first)))
	m.assertRefused(second, disk.Path+" is in use")
	assertFull(t, "first", disk)

	check(t, writer.Close())
	assertFull(t, "", m.start(t, second)...)
}

func TestADoubtfulCheckpointFailsTheStartAndWipesNothing(t *testing.T) {
	m := newAgent(t, 1, v1alpha1.AfterUseWipe)
	g := m.mustAdmit("p", 1)
	fill(t, "p", m.start(t, g)...)
	path := filepath.Join(m.config.PluginDir, checkpoint.FileName)
	rival, outside := g, g
	rival.Pod, outside.Pod = "q", "../pods"
	for reason, spoil := range map[string]func() error{
		"is corrupt":   func() error { return os.WriteFile(path, []byte("{"), 0o600) },
		"no such file": func() error { return os.Remove(path) },
		"to no pod":    func() error { return checkpoint.Write(m.config.PluginDir, nil) },
		"both p and q": func() error { return checkpoint.Write(m.config.PluginDir, []checkpoint.Grant{g, rival}) },
		"invalid UID":  func() error { return checkpoint.Write(m.config.PluginDir, []checkpoint.Grant{outside}) },
	} {
		check(t, spoil())
		m.assertRefused(g, reason)
	}
	initContainer := g
	initContainer.Container = "init"
	check(t, checkpoint.Write(m.config.PluginDir, []checkpoint.Grant{initContainer, g}))
	assertFull(t, "p", m.start(t, g)...)
}

func TestADiskWithDataIsNeitherOfferedNorGranted(t *testing.T) {
	m := newMachine(t, 3)
	testbed.Command(t, "mkswap", m.disks[0].Path)
	m.startAgent()
	m.setPools(m.pool("raw", v1alpha1.AfterUseWipe, m.disks...))
	ids := m.Await(raw, 2, 0)
	// No event announces this, so only the probe at the moment of taking can see it.
	fill(t, "someone", m.disks[1])
	if _, err := m.Allocate(raw, ids...); err == nil {
		t.Fatal("a disk with data was granted")
	}
	m.Await(raw, 1, 0)
	assertFull(t, "someone", m.disks[1])
	testbed.Eventually(t, func() error {
		if m.agent.Capacity().Pools[0].FreeBytes() != diskSize {
			return errors.New("the refused call kept the blank disk")
		}
		return nil
	})
}
