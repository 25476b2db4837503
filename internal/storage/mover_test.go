//go:build root

package storage_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/transfer"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

const (
	transferID = "0123456789abcdef"
	movedBytes = 24 * units.Mi
)

// mover does what a controller and its agents do for one transfer. A process that is to be killed uses it too, so it has no test.
type mover struct {
	from, to *storage.Engine
	sender   *volumes.Sender
	wish     volumes.Wish
	changed  chan struct{}
	hangUp   func()
}

// startTransfer sends a volume to a demand. Two engines talk over loopback.
func startTransfer(from, to *storage.Engine, name string, d placement.Demand, wish volumes.Wish) *mover {
	ctx, id := context.Background(), d.Incoming.Transfer
	m := &mover{from: from, to: to, wish: wish, changed: make(chan struct{}, 1), hangUp: func() {}}
	m.wish.Target = must(to.Volumes.Transfers.Receive(ctx, d, must(from.Volumes.Get(name)).SizeBytes))
	if from != to {
		server, near, far := &transfer.Server{Log: slog.New(slog.DiscardHandler)}, must(transfer.NewKey()), must(transfer.NewKey())
		address := must(server.Open(ctx, "127.0.0.1:0", id, transfer.Inlet{Own: far, Peer: near.Public, Target: m.wish.Target}))
		client := transfer.NewClient(id, address, near, far.Public)
		m.wish.Target, m.hangUp = client, func() { client.Close(); server.Close(id) }
	}
	m.sender = from.Volumes.Transfers.Send(volumes.Sending{ID: id, Volume: name, Move: d.Incoming.Of != "", OnChange: func() {
		select {
		case m.changed <- struct{}{}:
		default:
		}
	}})
	m.sender.Steer(m.wish)
	return m
}

// startMove moves a volume to the pool "q".
func startMove(from, to *storage.Engine, name string) *mover {
	return startTransfer(from, to, name, must(from.Volumes.Get(name)).Destination(transferID, "q"), volumes.Wish{})
}

// until waits for a status, and panics at a failure, which no test of it causes unawares.
func (m *mover) until(reached func(volumes.SendStatus) bool) volumes.SendStatus {
	for ; ; <-m.changed {
		if status := m.sender.Status(); reached(status) {
			return status
		} else if status.Stage == volumes.StageFailed || status.Retrying {
			panic(fmt.Sprintf("%+v", status))
		}
	}
}

func (m *mover) await(stage volumes.SendStage) volumes.SendStatus {
	return m.until(func(status volumes.SendStatus) bool { return status.Stage == stage })
}

func (m *mover) cutOver() {
	m.wish.Cutover = true
	m.sender.Steer(m.wish)
}

// fence cuts over while a pod has the volume, and returns once the sender waits for that.
func (m *mover) fence() {
	m.cutOver()
	m.until(func(status volumes.SendStatus) bool { return status.Reason != "" && !status.Retrying })
}

func (m *mover) send() copier.Digest {
	m.cutOver()
	return m.await(volumes.StageSent).Digest
}

func commitMove(from, to *storage.Engine) error {
	return errors.Join(to.Volumes.Transfers.Commit(context.Background(), transferID), from.Volumes.Transfers.Commit(context.Background(), transferID))
}

func releaseMove(from *storage.Engine, digest copier.Digest) error {
	if job := from.Volumes.Transfers.Release(transferID, digest); job != nil {
		return job.Wait(context.Background())
	}
	return nil
}

func undoMove(from, to *storage.Engine) error {
	from.Volumes.Transfers.Stop(transferID)
	return errors.Join(to.Volumes.Transfers.Undo(context.Background(), transferID), from.Volumes.Transfers.Undo(context.Background(), transferID))
}

// route is the kinds of the pools "p" and "q", and whether each is on a node of its own.
type route struct {
	from, to placement.Kind
	remote   bool
}

func (r route) String() string {
	return fmt.Sprintf("%s to %s%s", r.from, map[bool]string{true: "remote "}[r.remote], r.to)
}

var (
	localFiles  = route{placement.File, placement.File, false}
	remoteFiles = route{placement.File, placement.File, true}
)

// site is the nodes of a route, which may be one, with the volume "v" in the pool "p".
type site struct {
	t        *testing.T
	from, to *node
	fsType   string
	// places has each pool's directory or disk.
	places map[string]string
	disks  map[string]*testbed.Disk
}

func newSite(t *testing.T, r route, fsType string) *site {
	s := &site{t: t, fsType: fsType, places: map[string]string{}, disks: map[string]*testbed.Disk{}}
	source, target := s.pool("p", r.from), s.pool("q", r.to)
	if r.remote {
		s.from, s.to = newNode(t, source), newNode(t, target)
	} else {
		s.from = newNode(t, source, target)
		s.to = s.from
	}
	for _, n := range s.nodes() {
		n.run()
	}
	must(s.from.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", Bytes: movedBytes, FSType: fsType, ClaimNamespace: "ns", ClaimName: "data"}))
	return s
}

func (s *site) pool(name string, kind placement.Kind) v1alpha1.Pool {
	if kind == placement.Whole {
		s.disks[name] = testbed.NewDisk(s.t, movedBytes)
		return wholePool(name, v1alpha1.AfterUseWipe, s.disks[name])
	}
	s.places[name] = s.t.TempDir()
	return filePool(name, s.places[name], "1Gi")
}

func (s *site) nodes() []*node {
	if s.from == s.to {
		return []*node{s.from}
	}
	return []*node{s.from, s.to}
}

func (s *site) start() *mover { return s.own(startMove(s.from.Engine, s.to.Engine, "v")) }

func (s *site) own(m *mover) *mover {
	s.t.Cleanup(m.hangUp)
	return m
}

func (s *site) commit() { s.t.Helper(); check(s.t, commitMove(s.from.Engine, s.to.Engine)) }
func (s *site) undo()   { s.t.Helper(); check(s.t, undoMove(s.from.Engine, s.to.Engine)) }

// finish takes a move whose pod has stopped to its end.
func (s *site) finish(m *mover) {
	s.t.Helper()
	m.send()
	s.commit()
	check(s.t, releaseMove(s.from.Engine, ""))
}

// startPod stages a volume, publishes it if it is raw, and returns the file or device that has its data.
func startPod(e *storage.Engine, dir, name string) (data string, _ error) {
	ctx, path := context.Background(), filepath.Join(dir, name)
	v, err := e.Volumes.Lock(ctx, name)
	if err != nil {
		return "", err
	}
	defer v.Unlock()
	if err := v.Stage(ctx, volumes.Staging{Path: path}); err != nil || v.FSType != "" {
		return filepath.Join(path, "data"), err
	}
	device := must(v.Device()).Path
	return device, errors.Join(os.WriteFile(path, nil, 0o600), unix.Mount(device, path, "", unix.MS_BIND, ""))
}

func stopPod(e *storage.Engine, dir, name string) error {
	v, err := e.Volumes.Lock(context.Background(), name)
	if errors.Is(err, model.ErrNotFound) {
		return filesystem.Release(filepath.Join(dir, name))
	} else if err != nil {
		return err
	}
	defer v.Unlock()
	return errors.Join(filesystem.Release(filepath.Join(dir, name)), v.Detach(context.Background()))
}

func (n *node) startPod(name string) (data string) {
	n.t.Helper()
	data, err := startPod(n.Engine, n.dir, name)
	check(n.t, err)
	n.t.Cleanup(func() { check(n.t, filesystem.Release(filepath.Join(n.dir, name))) })
	return data
}

func (n *node) stopPod() { n.t.Helper(); check(n.t, stopPod(n.Engine, n.dir, "v")) }

// reopen starts the node again, if need be with no ledger.
func (n *node) reopen(loseLedger bool) {
	n.t.Helper()
	if n.close(); loseLedger {
		check(n.t, os.Remove(n.ledgerPath()))
	}
	n.open()
	n.run()
}

// store has a pod put a word in the volume, and leaves that running.
func (s *site) store() {
	data := s.from.startPod("v")
	if s.fsType != "" {
		check(s.t, os.WriteFile(data, nil, 0o600))
	}
	writeAt(s.t, data, 0)
}

// stageable returns the nodes on which a pod can have the volume.
func (s *site) stageable() (nodes []*node) {
	for _, n := range s.nodes() {
		if v, err := n.Volumes.Lock(s.t.Context(), "v"); err == nil {
			err = v.Stage(s.t.Context(), volumes.Staging{Path: filepath.Join(n.dir, "v")})
			if v.Unlock(); err == nil {
				nodes = append(nodes, n)
				n.stopPod()
			}
		}
	}
	return nodes
}

// wantIn expects that pool to have the only copy, and calls read with its data.
func (s *site) wantIn(pool string, read func(data string)) {
	s.t.Helper()
	n, other, epoch := s.from, "q", int64(0)
	if pool == "q" {
		n, other, epoch = s.to, "p", 1
	}
	if v := must(n.Volumes.Get("v")); v.Pool != pool || v.Epoch != epoch || v.State != model.VolumeReady || v.ClaimName != "data" {
		s.t.Errorf("the volume is %+v", v)
	}
	read(n.startPod("v"))
	n.stopPod()
	for _, each := range s.nodes() {
		if _, err := each.Volumes.Get("v"); each != n && err == nil || len(each.Volumes.Transfers.Copies()) > 0 {
			s.t.Errorf("a node is left with %v", each.View().VolumeNames())
		}
	}
	s.wantEmpty(other)
}

func (s *site) wantEmpty(pool string) {
	s.t.Helper()
	if disk := s.disks[pool]; disk != nil {
		map[string]*node{"p": s.from, "q": s.to}[pool].await(disk, model.DiskPooled)
		wantZeros(s.t, disk.Path)
	} else if left := filesIn(s.places[pool]); len(left) > 0 {
		s.t.Errorf("pool %s is left with %v", pool, left)
	}
}

func (s *site) hasWord(data string) { s.t.Helper(); wantData(s.t, data) }

// wantPages expects a scribe's data, in a file or at the start of a device, to end with that write or a later one.
func wantPages(t *testing.T, data string, least uint64) {
	t.Helper()
	file := filepath.Join(t.TempDir(), "pages")
	check(t, os.WriteFile(file, must(os.ReadFile(data))[:pages*pageBytes], 0o600))
	wantOneMoment(t, file, least)
}

// goOn waits for some more of a scribe's writes.
func (s *scribe) goOn(t *testing.T) {
	t.Helper()
	least := s.written.Load() + 16
	testbed.Eventually(t, func() error {
		if s.written.Load() < least {
			return errors.New("the scribe is stuck")
		}
		return nil
	})
}
