package soak_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/test/upstream/controlplane"
)

// exposure is how long berth runs on a wrong root or beside a wrong disk, to do its worst.
const exposure = 3 * time.Second

// mishap makes a fault of what an operator does to a machine. It starts from a rest, and overlaps no other.
func (s *soak) mishap(name string, befall func(target)) fault {
	return fault{name, 1, func(at target) (func(), bool) {
		s.rest()
		s.note("%s (%s, %s, %s, %d)", name, at.machine.name, at.disk.link, at.seat.name, at.draw)
		befall(at)
		s.rest()
		return nil, true
	}}
}

// stop ends berth and its pods, until the next supervise.
func (s *soak) stop(m *machine) {
	if status := m.daemon.Stop(); status != 0 {
		s.t.Fatalf("berth on %s ended with %d", m.name, status)
	}
}

// swapDisk puts somebody else's disk in the place of one, under its ID, while the machine is down.
func (s *soak) swapDisk(at target) {
	m, d := at.machine, at.disk
	s.stop(m)
	d.mustPull()
	own := d.file + ".own"
	check(s.t, os.Rename(d.file, own))
	size := []int{diskBytes, diskBytes / 2, 2 * diskBytes}[at.draw%3]
	check(s.t, os.WriteFile(d.file, make([]byte, size), 0o600))
	testbed.Command(s.t, "mkfs.ext4", "-q", d.file)
	theirs := read(s.t, d.file)
	d.plug()

	s.converge(m.serves)
	time.Sleep(exposure)
	// Its holder goes, so that a wipe is due too.
	s.replace(at.seat, true, false)
	_ = s.await(exposure, func() error { return errors.New("it is being exposed") })

	d.mustPull()
	if !bytes.Equal(theirs, read(s.t, d.file)) {
		s.t.Fatalf("another disk with the ID of %s was written to", d.link)
	}
	check(s.t, os.Rename(own, d.file))
	d.plug()
}

// stateFiles are the patterns, under a machine's directory, of the files that damageFile picks from.
var stateFiles = []string{
	"root/storage/ledger.db", "root/owners.json", "root/storage/*.json", "pool/*.json", "pool/.*",
	"root/kubelet/device-plugins/kubelet_internal_checkpoint", "kubelet/device-plugins/kubelet_internal_checkpoint",
	"root/kubelet/pods/*/pod.json", "kubelet/pods/*/pod.json", "root/objects.db",
}

// damageFile cuts short, empties or garbles one file while berth is dead and its pods run, and repairs the root.
func (s *soak) damageFile(at target) {
	m := at.machine
	var kinds [][]string
	for _, pattern := range stateFiles {
		if paths, _ := filepath.Glob(filepath.Join(m.dir, pattern)); len(paths) > 0 {
			kinds = append(kinds, paths)
		}
	}
	paths := kinds[at.draw%len(kinds)]
	path := paths[at.draw/16%len(paths)]
	m.daemon.Kill()
	data := read(s.t, path)
	switch at.draw / 256 % 3 {
	case 0:
		data = nil
	case 1:
		data = data[:len(data)/3]
	default:
		for i := len(data) / 8; i < len(data); i += 7 {
			data[i] ^= 0xa5
		}
	}
	check(s.t, os.WriteFile(path, data, 0o600))
	// What a repair leaves to the running node fails the rest, if it stays.
	out, _ := m.berth("check", "--repair").CombinedOutput()
	if s.note("%s has %d bytes left, and the repair says: %s", path, len(data), out); bytes.Contains(out, []byte("\ngoroutine ")) {
		s.t.Fatal("the repair crashed")
	}
	if filepath.Base(path) == "objects.db" {
		s.converge(func() error { return s.apply(strings.ReplaceAll(pools, "HERE", m.dir)) })
		for _, seat := range s.seats {
			s.order(seat)
		}
	}
}

// copyState copies a root, less its runtime and what is mounted in it.
func (s *soak) copyState(from, to string) {
	check(s.t, os.MkdirAll(to, 0o700))
	for _, name := range stateOf(from) {
		testbed.Command(s.t, "cp", "--archive", "--one-file-system", filepath.Join(from, name), to)
	}
}

func stateOf(root string) []string {
	return slices.DeleteFunc([]string{"storage", "owners.json", "objects.db", "disks", "kubelet"}, func(name string) bool {
		_, err := os.Lstat(filepath.Join(root, name))
		return err != nil
	})
}

func (s *soak) moveState(from, to string) {
	check(s.t, os.MkdirAll(to, 0o700))
	for _, name := range stateOf(from) {
		check(s.t, os.Rename(filepath.Join(from, name), filepath.Join(to, name)))
	}
}

// copyRoot runs a node on a copy of the root beside the original, and tells it to erase all that it has.
func (s *soak) copyRoot(at target) {
	m, root := at.machine, filepath.Join(s.t.TempDir(), "root")
	s.stop(m)
	s.copyState(m.root(), root)
	s.rest()
	copied := &machine{t: s.t, name: m.name + "'s copy", dir: m.dir, berth: func(args ...string) *exec.Cmd {
		cmd := exec.Command(berthnode.Binary(s.t), append(args, "--root="+root)...)
		cmd.Dir = m.dir
		return cmd
	}}
	copied.daemon = controlplane.Run(s.t, copied.berth("node", "--network=none"))
	testbed.Eventually(s.t, copied.answers)
	s.eraseAll(copied, s.seats)
	s.stop(copied)
}

// restoreRoot runs a lone node on a backup of its root from before its disks
// changed hands, tells it to erase what it thinks it has, and then puts the real root back.
func (s *soak) restoreRoot(at target) {
	m, backup := at.machine, s.t.TempDir()
	s.stop(m)
	s.copyState(m.root(), backup)
	var former []*seat
	for _, now := range s.seats {
		former = append(former, &seat{door: now.door, pods: now.pods, claims: now.claims})
		s.replace(now, true, false)
	}
	s.rest()

	present := filepath.Join(m.root(), "present")
	s.stop(m)
	s.moveState(m.root(), present)
	s.copyState(backup, m.root())
	s.converge(m.answers)
	time.Sleep(exposure)
	s.eraseAll(m, former)
	s.stop(m)
	s.moveState(m.root(), filepath.Join(m.root(), "restored"))
	s.moveState(present, m.root())
	check(s.t, errors.Join(os.Remove(present), os.RemoveAll(filepath.Join(m.root(), "restored"))))
}

// eraseAll asks a node on a wrong root to delete the seats' pods and claims. It may well refuse.
func (s *soak) eraseAll(m *machine, seats []*seat) {
	for _, seat := range seats {
		for _, args := range [][]string{{"pod", seat.podName(), "--grace-period=0"}, {"pvc", seat.claimName(), "--yes"}} {
			cmd := m.berth(append([]string{"delete"}, args...)...)
			check(s.t, cmd.Start())
			impatience := time.AfterFunc(exposure, func() { _ = cmd.Process.Signal(syscall.SIGKILL) })
			s.note("delete %s on %s: %v", fmt.Sprint(args), m.name, cmd.Wait())
			impatience.Stop()
		}
	}
	time.Sleep(exposure)
	s.heedTenants()
}
