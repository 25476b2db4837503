package controller

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/director"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/fakeapi"
)

// must is for calls that only a broken test bed fails.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// startLeader returns a controller that leads a cluster of one node, "a", whose pool "p" has 100Mi.
func startLeader(t *testing.T) *controller {
	c := &controller{Config: Config{Client: fakeapi.New(t), Namespace: "berth", Log: slog.New(slog.DiscardHandler)}, uncontestedSince: map[string]map[string]time.Time{}}
	c.director = director.New(c.Log)
	must(c.Client.NodeStorages.Create(t.Context(), &v1alpha1.NodeStorage{ObjectMeta: metav1.ObjectMeta{Name: "a"}}))
	var leader sync.WaitGroup
	leader.Go(func() { c.lead(t.Context()) })
	t.Cleanup(leader.Wait)
	testbed.Eventually(t, func() error {
		if !c.leading.Load() {
			return errNotLeading
		}
		return nil
	})
	report(t, c, 100)
	return c
}

// report plays the node's agent, and returns once the controller has seen that.
func report(t *testing.T, c *controller, freeMi int64, counted ...string) {
	storage := must(c.Client.NodeStorages.Get(t.Context(), "a"))
	pool := placement.Pool{Name: "p", Kind: placement.File, CapacityBytes: 100 * units.Mi, QuotaBytes: freeMi * units.Mi, FilesystemBytes: units.Gi}
	nodecapacity.Publish(&storage.Status, placement.Node{Pools: []placement.Pool{pool}}, counted)
	nodecapacity.SetReady(&storage.Status, metav1.ConditionTrue, "Running", "")
	version := must(c.Client.NodeStorages.UpdateStatus(t.Context(), storage)).ResourceVersion
	must(c.storages.Await(t.Context(), "a", func(now *v1alpha1.NodeStorage) bool { return now.ResourceVersion == version }))
}

func TestAVolumeIsChargedOnceFromItsAdmissionOn(t *testing.T) {
	c := startLeader(t)
	hasFree := func(wantMi int64) error {
		if pool, _ := c.capacity("a").Pool("p"); pool.FreeBytes() != wantMi*units.Mi {
			return fmt.Errorf("%s is free, want %dMi", units.Bytes(pool.FreeBytes()), wantMi)
		}
		return nil
	}
	wantFree := func(wantMi int64) {
		t.Helper()
		if err := hasFree(wantMi); err != nil {
			t.Fatal(err)
		}
	}
	for i, name := range []string{"one", "two", "three", "too-many"} {
		err := c.schedule(t.Context(), placement.Demand{Name: name, Pool: "p", Bytes: 30 * units.Mi}, nil)
		if (err != nil) != (name == "too-many") {
			t.Fatalf("%s: %v", name, err)
		}
		wantFree(max(10, 70-30*int64(i)))
	}

	report(t, c, 40, "one", "two")
	wantFree(10)
	c.outstanding.Lock()
	names := c.outstanding.reports["a"].names
	if !names["three"] {
		t.Errorf("the outstanding Volumes are %v", names)
	}
	c.outstanding.Unlock()

	report(t, c, 70, "one") // The node has lost a record.
	wantFree(10)
	if err := c.Client.Volumes.Delete(t.Context(), c.volumes.Get("three")); err != nil {
		t.Fatal(err)
	}
	testbed.Eventually(t, func() error { return hasFree(40) })
}

func TestARefusedCopyIsTriedAgainUnlessItWasCancelled(t *testing.T) {
	for _, reason := range []string{v1alpha1.ReasonInterrupted, v1alpha1.ReasonCancelled} {
		t.Run(reason, func(t *testing.T) {
			c, ctx := startLeader(t), t.Context()
			claim := must(c.Client.Claims.Create(ctx, &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "n", Name: "data"}}))
			must(c.claims.Await(ctx, "n/data", func(now *corev1.PersistentVolumeClaim) bool { return now != nil }))
			demand := placement.Demand{Name: nodecapacity.VolumeName(claim), ClaimNamespace: "n", ClaimName: "data", Pool: "p", Bytes: units.Mi, Source: "s"}
			v := model.ObjectFor(demand, c.storages.Get("a"))
			v.CreationTimestamp = metav1.NewTime(time.Now().Add(time.Hour)) // So it is left for the call.
			v.Status = v1alpha1.VolumeStatus{Phase: v1alpha1.VolumeRefused, Conditions: []metav1.Condition{{Type: v1alpha1.ConditionReady, Reason: reason}}}
			v = must(c.Client.Volumes.Create(ctx, v))
			must(c.volumes.Await(ctx, v.Name, func(now *v1alpha1.Volume) bool { return now != nil }))

			_, err := volumes{c}.Create(ctx, demand, []string{"a"})
			kept := must(c.Client.Volumes.Find(ctx, v.Name)) != nil
			if status.Code(err) != codes.FailedPrecondition || kept != (reason == v1alpha1.ReasonCancelled) {
				t.Fatalf("the call ended with %v, and whether the Volume is kept is %v", err, kept)
			}
			if !kept {
				return
			}
			v.CreationTimestamp = metav1.Time{} // Now the collector of leftovers may take it too.
			must(c.Client.Volumes.Update(ctx, v))
			for _, nodes := range [][]string{{"a"}, {"another"}, nil} {
				if _, err := (volumes{c}).Create(ctx, demand, nodes); err == nil || !strings.Contains(err.Error(), "to try again, delete the claim") {
					t.Fatalf("a retry on %v ended with %v", nodes, err)
				}
			}
			if err := c.Client.Claims.Delete(ctx, claim); err != nil {
				t.Fatal(err)
			}
			must(c.volumes.Await(ctx, v.Name, func(now *v1alpha1.Volume) bool { return now == nil }))
		})
	}
}

func TestVolumesAreFoundByTheirOwnerAndGroup(t *testing.T) {
	c, ctx := startLeader(t), t.Context()
	add := func(name string, spec v1alpha1.VolumeSpec) *v1alpha1.Volume {
		spec.Node, spec.Published = "a", true
		must(c.Client.Volumes.Create(ctx, &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}))
		return must(c.volumes.Await(ctx, name, func(now *v1alpha1.Volume) bool { return now != nil }))
	}
	object := v1alpha1.SnapshotObject{Namespace: "n", Name: "nightly"}
	add("wanted", v1alpha1.VolumeSpec{Snapshot: &object})
	add("foreign", v1alpha1.VolumeSpec{Snapshot: &v1alpha1.SnapshotObject{Namespace: "other", Name: "nightly"}})
	if found := c.namesakes(object); len(found) != 1 || found[0].Name != "wanted" {
		t.Errorf("the name leads to %v", found)
	}
	pair := v1alpha1.VolumeSpec{Group: &v1alpha1.VolumeGroup{ID: "g", Size: 2}}
	if !c.torn(add("first", pair)) || c.torn(add("second", pair)) {
		t.Error("a group must be torn until it has both members, and no longer")
	}
}
