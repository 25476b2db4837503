//go:build root

package storage_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

func TestAPodsClaimsAreReservedTogetherOrNotAtAll(t *testing.T) {
	n := newNode(t, filePool("p", t.TempDir(), "40Mi"))
	_, err := n.Volumes.Reserve(t.Context(), []placement.Demand{demand("a"), demand("b"), demand("c")})
	if misfit, ok := errors.AsType[*placement.Misfit](err); !ok || misfit.MissingBytes != 8*units.Mi || len(must(n.View().Volumes())) > 0 {
		t.Errorf("got %v, and the volumes %v", err, must(n.View().Volumes()))
	}
	for range 2 {
		volumes := must(n.Volumes.Reserve(t.Context(), []placement.Demand{demand("a"), demand("b"), demand("a")}))
		if free := n.Capacity().Pools[0].FreeBytes(); len(volumes) != 3 || volumes[2].Name != "a" || free != 8*units.Mi {
			t.Errorf("reserved %v, leaving %d bytes", volumes, free)
		}
	}
	_, err = n.Volumes.Create(t.Context(), placement.Demand{Name: "a", Pool: "p"})
	wantError(t, err, model.ErrConflict)
}

func TestAClaimDeletedWhileItsVolumeIsMadeLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	n := newNode(t, filePool("p", dir, ""))
	changed := n.Changed()
	var creating sync.WaitGroup
	creating.Go(func() { must(n.Volumes.Create(t.Context(), demand("v"))) })
	<-changed
	check(t, n.Volumes.Delete(t.Context(), "v"))
	creating.Wait()
	if files, volumes := filesIn(dir), must(n.View().Volumes()); len(files)+len(volumes) > 0 {
		t.Errorf("it left %v and %v", files, volumes)
	}
}

func TestAFailedFormatLeavesNothing(t *testing.T) {
	dir, programs := t.TempDir(), t.TempDir()
	n := newNode(t, filePool("p", dir, ""))
	check(t, os.Symlink("/bin/false", filepath.Join(programs, "mkfs.ext4")))
	t.Setenv("PATH", programs)
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	if files, volumes := filesIn(dir), must(n.View().Volumes()); err == nil || len(files)+len(volumes) > 0 {
		t.Errorf("got %v, and it left %v and %v", err, files, volumes)
	}
}

func TestABurstFillsAPoolExactly(t *testing.T) {
	n := newNode(t, filePool("p", t.TempDir(), "10Mi"))
	errs := make([]error, 20)
	var burst sync.WaitGroup
	for i := range errs {
		burst.Go(func() {
			_, errs[i] = n.Volumes.Create(t.Context(), placement.Demand{Name: fmt.Sprint("v", i), Pool: "p"})
		})
	}
	burst.Wait()
	refusals := slices.DeleteFunc(errs, func(err error) bool { return err == nil })
	for _, err := range refusals {
		wantMisfit(t, err)
	}
	if len(refusals) != 10 {
		t.Errorf("%d of 20 were refused", len(refusals))
	}
}

func TestPlacementAndThePoolsAgreeOnWhatFits(t *testing.T) {
	// Two file pools share a filesystem that is small enough to fill.
	under, dir := testbed.NewDisk(t, 128*units.Mi), t.TempDir()
	testbed.Command(t, "mkfs.ext4", "-q", "-m", "0", "-b", "4096", under.Path)
	check(t, unix.Mount(under.Path, dir, "ext4", 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount(dir, 0)) })
	disks := []*testbed.Disk{testbed.NewDisk(t, 4*units.Mi), testbed.NewDisk(t, 17*units.Mi+512), testbed.NewDisk(t, 32*units.Mi)}
	n := newNode(t, filePool("capped", dir+"/capped", "40Mi"), filePool("open", dir+"/open", ""), wholePool("whole", v1alpha1.AfterUseWipe, disks...))

	random := rand.New(rand.NewPCG(1, 2))
	fitted, refused := 0, 0
	for round := range 80 {
		capacity := n.Capacity()
		var demands []placement.Demand
		for i := range 1 + random.IntN(3) {
			pool := capacity.Pools[random.IntN(len(capacity.Pools))]
			sizes := []int64{0, 1, 4097, random.Int64N(24 * units.Mi), pool.LargestBytes(), pool.LargestBytes() + 1}
			demands = append(demands, placement.Demand{
				Name: fmt.Sprintf("v%d-%d", round, i), Pool: pool.Name,
				Bytes: sizes[random.IntN(len(sizes))], FSType: []string{"", "", placement.Ext4}[random.IntN(3)],
			})
		}
		plan, misfit := placement.Fit(capacity, placement.Request{Claims: demands})
		if _, err := n.Volumes.Reserve(t.Context(), demands); (err == nil) != (misfit == nil) {
			t.Fatalf("for %+v in %+v, placement says %v and the pools say %v", demands, capacity, misfit, err)
		}
		for _, planned := range plan.Volumes {
			n.wantAsPlanned(planned, filepath.Join(dir, planned.Pool, planned.Name+".img"))
		}
		if fitted += len(plan.Volumes); misfit != nil {
			refused++
			n.deleteSome(random, disks)
		}
	}
	if fitted < 20 || refused < 20 {
		t.Errorf("only %d volumes fitted and %d requests were refused", fitted, refused)
	}
}

func (n *node) wantAsPlanned(planned placement.Volume, image string) {
	v := must(n.Volumes.Create(n.t.Context(), planned.Demand))
	if v.SizeBytes != planned.SizeBytes || v.Disk != planned.Disk || v.SizeBytes < planned.Bytes {
		n.t.Errorf("planned %+v, and made %+v", planned, v)
	}
	if v.Disk == "" && must(os.Stat(image)).Size() != planned.SizeBytes {
		n.t.Errorf("%s does not have %d bytes", image, planned.SizeBytes)
	}
}

func (n *node) deleteSome(random *rand.Rand, disks []*testbed.Disk) {
	for _, v := range must(n.View().Volumes()) {
		if random.IntN(2) == 0 {
			continue
		}
		check(n.t, n.Volumes.Delete(n.t.Context(), v.Name))
		for _, d := range disks {
			if string(ids(d)[0]) == v.Disk {
				n.await(d, model.DiskPooled)
			}
		}
	}
}
