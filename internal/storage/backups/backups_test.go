//go:build root

package backups_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/restic"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/backups"
	"berth.io/berth/internal/storage/repository"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest/wire"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// node has a Worker, the file pool "files" and any more.
type node struct {
	*storage.Engine
	t            *testing.T
	worker       *backups.Worker
	access       backup.Access
	orders       int
	snapshotPool string
}

func newNode(t *testing.T, address string, secret map[string][]byte, pools ...v1alpha1.Pool) *node {
	dir := t.TempDir()
	secret["password"] = []byte("open sesame")
	n := &node{t: t, snapshotPool: "files", access: must(backup.Open(address, secret)).For("shop")}
	n.Engine = must(storage.Open(t.Context(), storage.Config{Root: filepath.Join(dir, "root"), Log: slog.New(slog.DiscardHandler), NoDeviceMapper: !wire.InGuest()}))
	n.worker = must(backups.New(n.Volumes, func() {}))
	stop := testbed.Background(t, func(ctx context.Context) { _ = n.Run(ctx) })
	t.Cleanup(func() {
		n.worker.Close()
		testbed.Eventually(t, func() error {
			if findings := must(n.View().Check(context.Background())); len(findings) > 0 {
				return fmt.Errorf("%+v", findings)
			}
			return nil
		})
		for _, v := range n.View().Records() {
			testbed.WantEqual(t, v.Name+" is temporary", v.Temporary(), false)
		}
		stop()
		testbed.Check(t, n.Close())
		testbed.AssertNoLeaks(t, dir)
	})
	testbed.Check(t, n.SetPools(t.Context(), append(pools, pool("files", v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: filepath.Join(dir, "pool")}}))))
	return n
}

func pool(name string, spec v1alpha1.PoolSpec) v1alpha1.Pool {
	return v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}
}

func demand(name, pool, fsType string) placement.Demand {
	return placement.Demand{Name: name, ClaimNamespace: "shop", ClaimName: name, Pool: pool, FSType: fsType, Bytes: 40 * units.Mi}
}

// stage returns the volume's data file or device, and what unstages it.
func (n *node) stage(name string) (path string, unstage func()) {
	l := must(n.Volumes.Lock(n.t.Context(), name))
	defer l.Unlock()
	dir := n.t.TempDir()
	testbed.Check(n.t, l.Stage(n.t.Context(), volumes.Staging{Path: dir, Key: "passphrase"}))
	if path = filepath.Join(dir, "data"); l.FSType == "" {
		path = must(l.Device()).Path
	}
	return path, func() {
		l := must(n.Volumes.Lock(n.t.Context(), name))
		defer l.Unlock()
		testbed.Check(n.t, filesystem.Unmount(dir), l.Detach(n.t.Context()))
	}
}

// fill makes a volume with random data, which is left staged if it has a filesystem.
func (n *node) fill(d placement.Demand) (data []byte, unstage func()) {
	must(n.Volumes.Create(n.t.Context(), d))
	data = make([]byte, 5*units.Mi)
	must(rand.Read(data[units.Mi+512 : 3*units.Mi]))
	path, unstage := n.stage(d.Name)
	if testbed.Check(n.t, os.WriteFile(path, data, 0o600)); d.FSType == "" {
		unstage()
		unstage = func() {}
	}
	return data, unstage
}

func (n *node) order(order v1alpha1.BackupOrder) {
	n.orders++
	order.ID, order.Namespace, order.AgentKey = backup.ID(fmt.Sprint(n.orders)), "shop", n.worker.Key()
	order.Access = must(n.access.Seal(order.AgentKey, order.ID))
	n.worker.Steer([]v1alpha1.BackupOrder{order})
}

func (n *node) carryOut(order v1alpha1.BackupOrder) (report v1alpha1.BackupReport, err error) {
	n.order(order)
	testbed.Eventually(n.t, func() error {
		if report = n.worker.Reports()[0]; report.Stage != v1alpha1.BackupStageDone && report.Stage != v1alpha1.BackupStageFailed {
			return fmt.Errorf("%+v", report)
		}
		return nil
	})
	if report.Stage == v1alpha1.BackupStageFailed {
		err = errors.New(report.Reason)
	}
	return report, err
}

func (n *node) take(exists bool, names ...string) (v1alpha1.BackupReport, error) {
	take := &v1alpha1.BackupTake{Name: "b", Policy: "p", SnapshotPool: n.snapshotPool, Exists: exists, IndexExists: exists}
	for _, name := range names {
		take.Claims = append(take.Claims, v1alpha1.BackupClaim{Name: name, Volume: name})
	}
	return n.carryOut(v1alpha1.BackupOrder{Take: take})
}

func (n *node) restore(report v1alpha1.BackupReport, claim int, d placement.Demand) error {
	c := report.Claims[claim]
	d.Bytes = max(d.Bytes, c.SizeBytes)
	d = must(d.From(backup.OriginOf(backup.Source{Policy: "p", ID: report.ID, Claim: c.Name}, c)))
	order := v1alpha1.BackupOrder{Restore: d.Name}
	if claim > 0 { // The first is looked up in the repository.
		order.Claim = &c
	}
	n.order(order)
	_, err := n.worker.Create(n.t.Context(), d)
	return err
}

func (n *node) repository() repository.Repository {
	return repository.New(restic.Program{Path: testbed.Built(n.t, "tools/restic")}, n.access)
}

// roundTrip backs up the first of each pair at one moment, and restores it as the second.
func (n *node) roundTrip(pairs ...[2]placement.Demand) {
	var names []string
	var written [][]byte
	for _, pair := range pairs {
		data, unstage := n.fill(pair[0])
		defer unstage()
		names, written = append(names, pair[0].Name), append(written, data)
	}
	report := must(n.take(false, names...))
	for i, pair := range pairs {
		testbed.Check(n.t, n.restore(report, i, pair[1]))
		path, unstage := n.stage(pair[1].Name)
		got := must(os.ReadFile(path))
		if unstage(); !bytes.HasPrefix(got, written[i]) || !pair[1].Encrypted && len(bytes.Trim(got[len(written[i]):], "\x00")) > 0 {
			n.t.Errorf("%s lacks the data of %s", pair[1].Name, pair[0].Name)
		}
	}
}

func TestEveryKindOfVolumeReturnsOverSFTP(t *testing.T) {
	address, secret := testbed.ServeSFTP(t, t.TempDir())
	var paths []string
	for range 3 {
		paths = append(paths, testbed.NewDisk(t, 320*units.Mi).Path)
	}
	n := newNode(t, address, secret, pool("disks", v1alpha1.PoolSpec{Disks: &v1alpha1.DiskSelector{Paths: paths}, Whole: &v1alpha1.WholePool{}}))
	n.roundTrip(
		[2]placement.Demand{demand("raw", "files", ""), demand("raw-2", "disks", "")},
		[2]placement.Demand{demand("btrfs", "files", "btrfs"), demand("btrfs-2", "disks", "xfs")},
		[2]placement.Demand{demand("xfs", "disks", "xfs"), demand("xfs-2", "files", "btrfs")},
	)
	n.access.Credentials[backup.KnownHostsKey] = "elsewhere " + string(bytes.SplitN(secret[backup.KnownHostsKey], []byte(" "), 2)[1])
	_, err := n.take(true, "raw")
	testbed.WantError(t, err, "ssh cannot log in")
}

func TestAFaultyRepositoryFailsLoudlyAndLosesNothing(t *testing.T) {
	dir := t.TempDir()
	testbed.Check(t, unix.Mount("small", dir, "tmpfs", 0, "size=3m"))
	t.Cleanup(func() { testbed.Check(t, unix.Unmount(dir, 0)) })
	n := newNode(t, dir, map[string][]byte{})
	_, unstage := n.fill(demand("data", "files", "ext4"))
	defer unstage()
	n.fill(demand("more", "files", ""))

	_, err := n.take(true, "data")
	testbed.WantError(t, err, "though there have been backups")
	testbed.WantError(t, n.repository().Prepare(t.Context(), false, true), "_namespaces, though there have been backups")
	good := must(n.take(false, "data"))
	_, err = n.take(true, "data", "more")
	testbed.WantError(t, err, "no space left on device")
	_, err = n.carryOut(v1alpha1.BackupOrder{Forget: []string{good.ID}})
	testbed.WantError(t, err, "the repository has no later one")
	if listed := must(n.repository().List(t.Context())); len(listed) != 1 || listed[0].ID != good.ID {
		t.Errorf("the repository lists %+v", listed)
	}

	garbled := filepath.Join(dir, "shop/snapshots", fmt.Sprintf("%064d", 0))
	testbed.Check(t, os.WriteFile(garbled, make([]byte, 100), 0o400))
	_, err = n.repository().List(t.Context())
	testbed.WantError(t, err, "cannot be listed in full")
	testbed.Check(t, os.Remove(garbled))

	for _, pack := range must(filepath.Glob(filepath.Join(dir, "shop/data/*/*"))) {
		if text := must(os.ReadFile(pack)); len(text) > 1<<20 {
			text[len(text)/2]++
			testbed.Check(t, os.WriteFile(pack, text, 0o400))
		}
	}
	testbed.WantError(t, n.restore(good, 0, demand("restored", "files", "ext4")), "restore backup "+good.ID)
	testbed.WantEqual(t, "the volumes", n.View().VolumeNames(), []string{"data", "more"})
	testbed.WantError(t, n.repository().Verify(t.Context()), "repository contains errors")
}

func TestARepositoryThatDoesNotAnswerIsGivenUp(t *testing.T) {
	secret := map[string][]byte{"password": []byte("p"), backup.AccessKeyID: []byte("key"), backup.SecretKey: []byte("hunter2")}
	// Nothing listens in the test bed's network.
	r := repository.New(restic.Program{Path: testbed.Built(t, "tools/restic"), Cache: t.TempDir()}, must(backup.Open("s3:http://127.0.0.1:9/bucket", secret)).For("shop"))
	r.Patience = time.Second
	testbed.WantError(t, r.Prepare(t.Context(), false, false), "cannot be reached")
	testbed.WantError(t, r.Dump(t.Context(), "latest", "", io.Discard), "cannot be reached")
	r.Address, r.Patience = "s3:http://127.0.0.1:9/bk", 5*time.Second
	testbed.WantError(t, r.Reach(t.Context()), "Bucket name cannot be shorter")
}

func TestAnOrderReachesOnlyItsNamespacesVolumes(t *testing.T) {
	n := newNode(t, t.TempDir(), map[string][]byte{})
	other := demand("theirs", "files", "")
	other.ClaimNamespace = "bank"
	n.fill(other)
	_, err := n.take(false, "theirs")
	testbed.WantError(t, err, `no volume "theirs" of its namespace`)
}
