package nodesync

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage/jobs"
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

// node carries out Volumes in a file pool, with one worker. Its copies stay queued until release is called.
type node struct {
	*adapter
	t             *testing.T
	client        *kube.Client
	dir           string
	release, stop func()
}

// newNode returns a node that has the volume "source".
func newNode(t *testing.T) *node {
	n := &node{t: t, client: fakeapi.New(t), dir: t.TempDir()}
	n.start()
	t.Cleanup(func() { n.stop() })
	n.add("source", v1alpha1.VolumeSpec{})
	n.await("source", v1alpha1.VolumeReady, "Present")
	return n
}

func (n *node) start() {
	ctx, cancel := context.WithCancel(n.t.Context())
	a := &adapter{log: slog.New(slog.DiscardHandler), statusWork: kube.NewQueue("status"), volumeWork: kube.NewQueue("volume")}
	a.Client, a.Agent = n.client, agent.Config{Root: filepath.Join(n.dir, "root"), KubeletDir: n.dir, NodeID: "a", NoDeviceMapper: true, Log: a.log}
	a.Agent.Eviction = &model.Eviction{} // The tests' own disk may be nearly full.
	a.core, a.report = must(agent.Open(ctx, a.Agent)), must(openReport(ctx, a.Client, "a", "a"))
	pool := v1alpha1.FilePool{Directory: filepath.Join(n.dir, "pool"), Size: new(resource.MustParse("64Mi")), Reserve: new(resource.Quantity)}
	n.check(a.core.SetPools(ctx, []v1alpha1.Pool{{ObjectMeta: metav1.ObjectMeta{Name: "p"}, Spec: v1alpha1.PoolSpec{File: &pool}}}))

	held, release := context.WithCancel(ctx)
	var slots sync.WaitGroup
	for _, kind := range []model.JobKind{model.JobClone, model.JobSnapshot} {
		for i := range jobs.PerKind {
			slots.Add(1)
			a.core.Jobs.Start(jobs.Spec{Kind: kind, Key: fmt.Sprint("slot ", i), End: func(err error) error { return err }, Run: func(ctx context.Context, _ jobs.Progress) error {
				slots.Done()
				select {
				case <-held.Done():
				case <-ctx.Done():
				}
				return nil
			}})
		}
	}
	slots.Wait()

	a.storage = a.Client.NodeStorages.Cache(kube.CacheOptions[*v1alpha1.NodeStorage]{})
	a.volumes = a.Client.Volumes.Cache(kube.CacheOptions[*v1alpha1.Volume]{Index: groupOf, OnChange: a.volumeChanged})
	n.check(kube.Follow(ctx, &a.tasks, a.storage, a.volumes))
	working, stopWork := context.WithCancel(ctx)
	var worker sync.WaitGroup
	worker.Go(func() { a.volumeWork.Work(working, a.log, 1, a.reconcile) })
	n.adapter, n.release, n.stop = a, release, func() {
		stopWork()
		worker.Wait()
		a.core.Jobs.Close()
		cancel()
		a.tasks.Wait()
		a.statusWork.ShutDown()
		n.check(a.core.Close())
	}
}

func (n *node) check(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) add(name string, spec v1alpha1.VolumeSpec) {
	spec.Node, spec.Pool, spec.Bytes = "a", "p", units.Mi
	must(n.client.Volumes.Create(n.t.Context(), &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}))
}

// begin asks for a clone of the source, or a snapshot, and returns its job's ID once that is listed.
func (n *node) begin(name string, kind model.JobKind) string {
	n.t.Helper()
	spec, id := v1alpha1.VolumeSpec{Source: "source"}, jobs.ID(kind, name)
	if kind == model.JobSnapshot {
		spec.Snapshot = &v1alpha1.SnapshotObject{}
	}
	n.add(name, spec)
	n.awaitJob(id, true)
	return id
}

func (n *node) awaitJob(id string, want bool) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if list := n.core.Jobs.List(); slices.ContainsFunc(list, func(j model.Job) bool { return j.ID == id }) != want {
			return fmt.Errorf("the jobs are %v; whether %s should be one is %v", list, id, want)
		}
		return nil
	})
}

func (n *node) object(name string) *v1alpha1.Volume {
	return must(n.client.Volumes.Get(n.t.Context(), name))
}

func (n *node) edit(name string, change func(*v1alpha1.VolumeSpec)) {
	v := n.object(name)
	change(&v.Spec)
	must(n.client.Volumes.Update(n.t.Context(), v))
}

// await waits for a Volume's status, and checks that only a ready one holds space.
func (n *node) await(name string, phase v1alpha1.VolumePhase, reason string) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if status := n.object(name).Status; status.Phase != phase || meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionReady).Reason != reason {
			return fmt.Errorf("the status of %s is %+v, want %s for the reason %s", name, status, phase, reason)
		}
		return nil
	})
	if found, absent := n.core.Volumes.Get(name); (absent == nil) != (phase == v1alpha1.VolumeReady) {
		n.t.Fatalf("%s is %s, and its record is %+v", name, phase, found)
	}
}

func TestCopiesHoldNoWorker(t *testing.T) {
	n := newNode(t)
	for i := range 20 {
		n.begin(fmt.Sprint("copy-", i), []model.JobKind{model.JobClone, model.JobSnapshot}[i%2])
	}
	n.add("other", v1alpha1.VolumeSpec{})
	n.await("other", v1alpha1.VolumeReady, "Present")
	n.release()
	for i := range 20 {
		n.await(fmt.Sprint("copy-", i), v1alpha1.VolumeReady, "Present")
	}
}

func TestACopyEndsWhenItIsCancelledOrErased(t *testing.T) {
	for _, kind := range []model.JobKind{model.JobClone, model.JobSnapshot} {
		n := newNode(t)
		n.begin("by-spec", kind)
		n.edit("by-spec", func(spec *v1alpha1.VolumeSpec) { spec.Cancelled = true })
		n.await("by-spec", v1alpha1.VolumeRefused, v1alpha1.ReasonCancelled)

		id := n.begin("on-node", kind)
		n.check(n.core.Jobs.Cancel(t.Context(), id))
		n.check(n.awaitCancellation(t.Context(), id))
		if status := n.object("on-node").Status; status.Phase != v1alpha1.VolumeRefused {
			t.Errorf("the command has succeeded, and the status is %+v", status)
		}
		n.await("on-node", v1alpha1.VolumeRefused, v1alpha1.ReasonCancelled)

		id = n.begin("erased", kind)
		n.edit("erased", func(spec *v1alpha1.VolumeSpec) { spec.Erase = true })
		n.await("erased", v1alpha1.VolumeErased, "Erased")
		n.awaitJob(id, false)
	}
}

func TestDeletingAVolumeCancelsOnlyAnUnfinishedCopy(t *testing.T) {
	n := newNode(t)
	id := n.begin("copy", model.JobClone)
	n.check(n.client.Volumes.Delete(t.Context(), n.object("copy")))
	n.awaitJob(id, false)

	// The provisioner may ask again, and that is no cancellation.
	n.begin("copy", model.JobClone)
	n.release()
	n.await("copy", v1alpha1.VolumeReady, "Present")
	n.check(n.client.Volumes.Delete(t.Context(), n.object("copy")))
	n.add("later", v1alpha1.VolumeSpec{})
	n.await("later", v1alpha1.VolumeReady, "Present")
	if !n.finished("copy") {
		t.Error("a finished copy was erased because its Volume was missing")
	}
}

func TestNoCopyGoesOnByItselfAfterARestart(t *testing.T) {
	n := newNode(t)
	n.begin("snapshot", model.JobSnapshot)
	n.begin("clone", model.JobClone)
	n.begin("cancelled", model.JobClone)
	n.stop()
	n.edit("cancelled", func(spec *v1alpha1.VolumeSpec) { spec.Cancelled = true })
	n.start()
	n.release()
	n.await("snapshot", v1alpha1.VolumeRefused, v1alpha1.ReasonInterrupted)
	n.await("clone", v1alpha1.VolumeRefused, v1alpha1.ReasonInterrupted)
	n.await("cancelled", v1alpha1.VolumeRefused, v1alpha1.ReasonCancelled)
}

func TestACancellationThatComesTooLateErasesNothing(t *testing.T) {
	n := newNode(t)
	n.begin("copy", model.JobClone)
	n.release()
	n.await("copy", v1alpha1.VolumeReady, "Present")
	n.stop()
	// The agent died before it had reported the copy.
	v := n.object("copy")
	v.Spec.Cancelled, v.Status = true, v1alpha1.VolumeStatus{Phase: v1alpha1.VolumePending}
	must(n.client.Volumes.Update(t.Context(), v))
	n.start()
	n.await("copy", v1alpha1.VolumeReady, "Present")
}
