//go:build root

package storage_test

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// holder is one way in which a disk of pool p comes to be berth's.
type holder struct {
	take func(*node, *testbed.Disk)
	// use does what writes to the disk next, or lets a pod do so.
	use func(*node, *testbed.Disk) error
	// labelled says that berth has put a filesystem on it.
	labelled bool
}

// stageOnce stages the volume v, and unstages it after use.
func (n *node) stageOnce(use func()) error {
	lease := must(n.Volumes.Lock(n.t.Context(), "v"))
	defer lease.Unlock()
	path := filepath.Join(n.dir, "staged")
	if err := lease.Stage(n.t.Context(), volumes.Staging{Path: path}); err != nil {
		return err
	}
	if use(); lease.FSType != "" {
		testbed.Command(n.t, "umount", path)
	}
	return lease.Detach(n.t.Context())
}

func holders() map[string]holder {
	stage := func(n *node, _ *testbed.Disk) error { return n.stageOnce(func() {}) }
	raw := rawDoors()
	return map[string]holder{
		"filesystem claim": {func(n *node, _ *testbed.Disk) { must(n.Volumes.Create(n.t.Context(), demand("v"))) }, stage, true},
		"raw claim": {func(n *node, d *testbed.Disk) {
			must(n.Volumes.Create(n.t.Context(), placement.Demand{Name: "v", Pool: "p"}))
			check(n.t, n.stageOnce(func() { writeAt(n.t, d.Path, 0) }))
		}, stage, false},
		"limit": {func(n *node, d *testbed.Disk) {
			check(n.t, raw["limit"](n, d))
			writeAt(n.t, d.Path, 0)
		}, raw["limit"], false},
		"ResourceClaim": {
			func(n *node, d *testbed.Disk) { check(n.t, n.grant(d, placement.Ext4)) },
			func(n *node, d *testbed.Disk) error { return n.grant(d, placement.Ext4) }, true,
		},
	}
}

// letGo ends every hold, so that the disk is due to be wiped.
func (n *node) letGo() {
	check(n.t, n.Volumes.Delete(n.t.Context(), "v"))
	check(n.t, n.Claims.Vacate(n.t.Context(), "claim"))
	check(n.t, os.RemoveAll(n.podDir("pod")))
}

// pull stops the node, lets go of what its pods had open, and unplugs the disk.
func (n *node) pull(d *testbed.Disk) {
	n.close()
	d.Unplug(n.t)
}

func sum(path string) [sha256.Size]byte { return sha256.Sum256(must(os.ReadFile(path))) }

func (n *node) wantAside(h holder, d *testbed.Disk) {
	n.t.Helper()
	before := sum(d.Path)
	n.wantFinding("set aside")
	n.open()
	if err := h.use(n, d); err == nil || n.disk(d).State != model.DiskSetAside || before != sum(d.Path) {
		n.t.Fatalf("using the disk gives %v, or wrote to it; it is %+v", err, n.disk(d))
	}
}

// overwrite changes what a file holds, and leaves it the same file.
func overwrite(t *testing.T, path string, data []byte) { check(t, os.WriteFile(path, data, 0o600)) }

func TestAnotherDiskWithAHeldDisksIDIsSetAside(t *testing.T) {
	formatted := func(size int64) func(*testing.T, string) {
		return func(t *testing.T, file string) {
			overwrite(t, file, make([]byte, size))
			testbed.Command(t, "mkfs.ext4", "-q", file)
		}
	}
	impostors := map[string]func(*testing.T, string){
		"larger": formatted(2 * diskBytes), "smaller": formatted(diskBytes / 2), "same size": formatted(diskBytes),
		"blank": func(t *testing.T, file string) { overwrite(t, file, make([]byte, diskBytes)) },
	}
	for name, h := range holders() {
		t.Run(name, func(t *testing.T) {
			disk := testbed.NewDisk(t, diskBytes)
			n := newNode(t, everyDoor(v1alpha1.AfterUseWipe, disk))
			h.take(n, disk)
			n.pull(disk)
			own := must(os.ReadFile(disk.File))
			for kind, become := range impostors {
				t.Log(kind)
				become(t, disk.File)
				disk.Attach(t)
				n.wantAside(h, disk)
				n.pull(disk)
			}
			overwrite(t, disk.File, own)
			disk.Attach(t)
			n.open()
			check(t, h.use(n, disk))
		})
	}
}

func TestARawDiskIsKnownByItsDataAndItsBackingFile(t *testing.T) {
	for name, replace := range map[string]func(*testing.T, string){
		"other data": func(t *testing.T, file string) { scribble(t, file) },
		"other file": func(t *testing.T, file string) {
			overwrite(t, file+".other", must(os.ReadFile(file)))
			check(t, os.Rename(file+".other", file))
		},
	} {
		t.Run(name, func(t *testing.T) {
			n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
			h := holders()["raw claim"]
			h.take(n, disk)
			n.pull(disk)
			replace(t, disk.File)
			disk.Attach(t)
			n.wantAside(h, disk)
			check(t, n.ConfirmDisk(t.Context(), disk.Path))
			check(t, h.use(n, disk))
		})
	}
}

// lockedLog may be read while a node writes to it.
type lockedLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *lockedLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *lockedLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func TestAWipeThatIsDueSparesAnotherDiskWithTheID(t *testing.T) {
	for name, h := range holders() {
		t.Run(name, func(t *testing.T) {
			disk := testbed.NewDisk(t, diskBytes)
			n := newNode(t, everyDoor(v1alpha1.AfterUseWipe, disk))
			h.take(n, disk)
			n.pull(disk)
			own := must(os.ReadFile(disk.File))
			n.open()
			n.letGo()
			n.close()
			testbed.Command(t, "mkfs.ext4", "-q", "-F", disk.File)
			theirs := sum(disk.File)
			disk.Attach(t)
			log := new(lockedLog)
			n.config.Log = slog.New(slog.NewTextHandler(log, nil))
			n.open()
			n.run()
			testbed.Eventually(t, func() error {
				if !strings.Contains(log.String(), "a disk must wait") {
					return fmt.Errorf("the disk is %+v", n.disk(disk))
				}
				return nil
			})
			if n.pull(disk); sum(disk.File) != theirs {
				t.Fatal("the other disk was written to")
			}
			overwrite(t, disk.File, own)
			disk.Attach(t)
			n.open()
			n.run()
			n.await(disk, model.DiskPooled)
			wantZeros(t, disk.Path)
		})
	}
}

// backUp stops the node, and returns ways to put its root back as it is now.
func (n *node) backUp() map[string]func() {
	n.close()
	backup := filepath.Join(n.dir, "backup")
	testbed.Command(n.t, "cp", "-a", n.config.Root, backup)
	return map[string]func(){
		"in its place": func() {
			check(n.t, os.RemoveAll(n.config.Root))
			testbed.Command(n.t, "cp", "-a", backup, n.config.Root)
		},
		"over its files": func() { testbed.Command(n.t, "cp", "-a", backup+"/.", n.config.Root) },
	}
}

func TestARestoredRootKeepsOffADiskThatHasChangedHands(t *testing.T) {
	for name, h := range holders() {
		for _, how := range []string{"in its place", "over its files"} {
			t.Run(name+", "+how, func(t *testing.T) {
				disk := testbed.NewDisk(t, diskBytes)
				n := newNode(t, everyDoor(v1alpha1.AfterUseWipe, disk))
				h.take(n, disk)
				restore := n.backUp()[how]
				n.open()
				n.letGo()
				n.run()
				n.await(disk, model.DiskPooled)
				must(n.Volumes.Create(t.Context(), placement.Demand{Name: "later", Pool: "p"}))
				writeAt(t, disk.Path, 0)
				n.close()

				restore()
				n.wantAside(h, disk)
				n.letGo()
				// Even a mistaken word of the operator's makes no wipe of that.
				_ = n.ConfirmDisk(t.Context(), disk.Path)
				if d := n.disk(disk); d.State != model.DiskSetAside {
					t.Errorf("the disk is %+v", d)
				}
				wantData(t, disk.Path)
				n.wipe(disk)
			})
		}
	}
}

func TestARestoredRootUsesTheDisksThatProveThemselves(t *testing.T) {
	for name, h := range holders() {
		t.Run(name, func(t *testing.T) {
			disk := testbed.NewDisk(t, diskBytes)
			n := newNode(t, everyDoor(v1alpha1.AfterUseWipe, disk))
			h.take(n, disk)
			restore := n.backUp()["in its place"]
			// The kernel's count shows that nothing has written to it since.
			restore()
			n.open()
			check(t, h.use(n, disk))

			// After a reboot, only a label can.
			n.pull(disk)
			restore()
			if disk.Attach(t); h.labelled {
				n.open()
			} else {
				n.wantAside(h, disk)
				check(t, n.ConfirmDisk(t.Context(), disk.Path))
			}
			check(t, h.use(n, disk))
		})
	}
}

func TestARestoredRootFormatsNoDiskThatALaterRawClaimHas(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	restore := n.backUp()["in its place"]
	n.open()
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "later", Pool: "p"}))
	writeAt(t, disk.Path, unsampled)
	n.close()

	restore()
	n.open()
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	wantMisfit(t, err)
	wantData(t, disk.Path)
	n.wipe(disk)
}

func TestARestoredRootWithNothingToProveADiskByGoesOnWithNoWipe(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.close()
	// This is all that release 0.1.0 stored of a disk that was due to be wiped.
	state := ledger.NewState()
	state.PutDisk(ledger.Disk{ID: ids(disk)[0], Pool: "p", SizeBytes: diskBytes, Content: ledger.Wiping})
	check(t, ledger.Create(n.ledgerPath(), state))
	overwrite(t, filepath.Join(n.config.Root, "owners.json"), must(json.Marshal(state.Owners())))
	restore := n.backUp()["in its place"]
	scribble(t, disk.Path)
	restore()
	n.open()
	n.run()
	n.await(disk, model.DiskSetAside)
	wantData(t, disk.Path)
	n.wipe(disk)
}

func TestARunningNodeWritesADamagedMirrorAgain(t *testing.T) {
	n, disk := nodeWithDisk(t, v1alpha1.AfterUseWipe)
	n.start("pod", disk)
	overwrite(t, filepath.Join(n.config.Root, "owners.json"), []byte("junk"))
	n.wantFinding("owners.json")
	n.run()
	n.awaitSound()
}

func TestACopiedRootTouchesNoneOfItsOriginalsDisks(t *testing.T) {
	held, blank, member := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, 2*diskBytes), lvmDisks(t, 32)[0]
	group := lvmPool("", member)
	group.Name = "group"
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, held, blank), group)
	must(n.Volumes.Create(t.Context(), demand("v")))
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "logical", Pool: "group", Bytes: diskBytes}))
	n.close()
	before := [...][sha256.Size]byte{sum(held.Path), sum(blank.Path), sum(member.Path)}

	copied := &node{t: t, dir: t.TempDir()}
	copied.config = configIn(copied.dir)
	testbed.Command(t, "cp", "-a", n.config.Root, copied.config.Root)
	for range 2 {
		copied.open()
		copied.run()
		for _, name := range []string{"v", "logical"} {
			if _, err := copied.Volumes.Get(name); err == nil && copied.View().Unerasable(name) == "" {
				t.Errorf("deleting %s passes for erasing it", name)
			}
			check(t, copied.Volumes.Delete(t.Context(), name))
		}
		_, err := copied.Volumes.Create(t.Context(), demand("new"))
		wantMisfit(t, err)
		for _, d := range []*testbed.Disk{held, blank, member} {
			copied.await(d, model.DiskSetAside)
		}
		copied.close()
	}
	// An original that is no longer where it was may only have moved.
	check(t, os.Rename(n.config.Root, n.config.Root+".moved"))
	copied.open()
	copied.run()
	copied.setPools(wholePool("p", v1alpha1.AfterUseWipe, held, blank), group)
	check(t, copied.ConfirmDisk(t.Context(), held.Path))
	for _, d := range []*testbed.Disk{held, blank, member} {
		copied.await(d, model.DiskSetAside)
	}
	copied.close()
	check(t, os.Rename(n.config.Root+".moved", n.config.Root))
	if before != [...][sha256.Size]byte{sum(held.Path), sum(blank.Path), sum(member.Path)} {
		t.Error("the copy wrote to a disk")
	}
}
