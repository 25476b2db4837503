package cluster_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/testbed"
)

// scene is one test's use of the cluster. Its name is also that of its
// namespace, its Pool and its StorageClass.
type scene struct {
	*testing.T
	*cluster
	ctx     context.Context
	name    string
	a, b, c *node
}

func newScene(t *testing.T, c *cluster) *scene {
	c.scenes++
	s := &scene{T: t, cluster: c, ctx: c.root.Context(), name: fmt.Sprint("s", c.scenes), a: c.nodes[0], b: c.nodes[1], c: c.nodes[2]}
	must(c.admin.CoreV1().Namespaces().Create(s.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: s.name}}, metav1.CreateOptions{}))
	s.eventually(func() error {
		_, err := c.admin.CoreV1().ServiceAccounts(s.name).Get(s.ctx, "default", metav1.GetOptions{})
		return err
	})
	t.Cleanup(s.strike)
	return s
}

// strike deletes what the scene made, and checks that every node is left empty and sound.
func (s *scene) strike() {
	if s.Failed() {
		s.Logf("controller:\n%s\nprovisioner:\n%s", s.leader.controller.Log(), s.leader.provisioner.Log())
		for _, n := range s.nodes {
			s.Logf("%s:\n%s", n.name, n.agent.Log())
		}
	}
	s.clear()
	for _, n := range s.nodes {
		if out, status := run(n.command("check")); status != 0 {
			s.Errorf("berth check on %s: %s", n.name, out)
		}
	}
}

// clear deletes the scene's workloads, claims and Pools, and waits for every node to have no volume.
func (s *scene) clear() {
	now, all := metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}, metav1.ListOptions{}
	s.check(s.admin.AppsV1().StatefulSets(s.name).DeleteCollection(s.ctx, now, all))
	s.eventually(func() error {
		s.check(s.admin.CoreV1().Pods(s.name).DeleteCollection(s.ctx, now, all))
		s.check(s.admin.CoreV1().PersistentVolumeClaims(s.name).DeleteCollection(s.ctx, now, all))
		return s.hasVolumes(0)
	})
	s.eventually(func() error {
		for _, storage := range must(s.api.NodeStorages.List(s.ctx)) {
			if len(storage.Status.Counted) > 0 || slices.ContainsFunc(storage.Status.Disks, func(d v1alpha1.DiskStatus) bool { return d.State == "Wiping" }) {
				return fmt.Errorf("%s is not empty: %+v", storage.Name, storage.Status)
			}
		}
		return nil
	})
	for _, move := range must(s.api.Moves.List(s.ctx)) {
		s.check(s.api.Moves.Delete(s.ctx, move))
	}
	for _, pool := range must(s.api.Pools.List(s.ctx)) {
		if pool.Name != "charted" {
			s.check(s.api.Pools.Delete(s.ctx, pool))
		}
	}
}

func (s *scene) check(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *scene) eventually(check func() error) {
	s.Helper()
	testbed.Eventually(s.T, check)
}

func (s *scene) hasVolumes(want int) error {
	if volumes := must(s.api.Volumes.List(s.ctx)); len(volumes) != want {
		return fmt.Errorf("the Volumes are %+v, want %d", volumes, want)
	}
	return nil
}

func selecting(nodes []*node) *metav1.LabelSelector {
	term := metav1.LabelSelectorRequirement{Key: v1alpha1.TopologyKey, Operator: metav1.LabelSelectorOpIn}
	for _, n := range nodes {
		term.Values = append(term.Values, n.id)
	}
	return &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{term}}
}

// pool makes a Pool on those nodes, and a class of the same name that waits for a pod.
func (s *scene) pool(name string, spec v1alpha1.PoolSpec, nodes ...*node) {
	s.Helper()
	spec.NodeSelector = selecting(nodes)
	must(s.api.Pools.Create(s.ctx, &v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec}))
	s.class(name, func(class *storagev1.StorageClass) { class.Parameters["pool"] = name })
	for _, n := range nodes {
		s.eventually(func() error {
			status := n.storage(s.T).Status
			if !slices.ContainsFunc(status.Pools, func(p v1alpha1.PoolRoom) bool { return p.Name == name }) {
				return fmt.Errorf("%s has the pools %+v", n.name, status.Pools)
			}
			// A claim that is refused loses the node that a scene has marked on it.
			if slices.ContainsFunc(status.Disks, func(d v1alpha1.DiskStatus) bool {
				return strings.Contains(d.Reason, "has yet to confirm") || strings.Contains(d.Reason, "not been probed")
			}) {
				return fmt.Errorf("%s has the disks %+v", n.name, status.Disks)
			}
			return nil
		})
	}
}

func (s *scene) filePool(size string, nodes ...*node) {
	s.Helper()
	s.pool(s.name, fileSpec(s.name, size), nodes...)
}

// fileSpec leaves nothing free for the kubelet, since the tests' own disk may be nearly full.
func fileSpec(directory, size string) v1alpha1.PoolSpec {
	return v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: filepath.Join(here, directory), Size: new(resource.MustParse(size)), Reserve: new(resource.Quantity)}}
}

// wholePool selects the disks that plug gives to those nodes.
func (s *scene) wholePool(name string, nodes ...*node) {
	s.Helper()
	disks := &v1alpha1.DiskSelector{Paths: []string{filepath.Join(here, s.name+"-disk-*")}}
	s.pool(name, v1alpha1.PoolSpec{Disks: disks, Whole: &v1alpha1.WholePool{}}, nodes...)
}

// plug gives nodes one new disk. It lasts as long as the cluster, so its kernel name is never another's.
func (s *scene) plug(nodes ...*node) *testbed.Disk {
	d := testbed.NewDisk(s.root, diskBytes)
	for _, n := range nodes {
		s.check(os.Symlink(d.Link(), filepath.Join(n.dir, s.name+"-disk-"+filepath.Base(filepath.Dir(d.File)))))
	}
	return d
}

const diskBytes = 32 << 20

func (s *scene) class(name string, edit func(*storagev1.StorageClass)) {
	class := &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Provisioner: v1alpha1.CSIDriverName, Parameters: map[string]string{"pool": s.name},
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	}
	edit(class)
	must(s.api.Classes.Create(s.ctx, class))
}

func (s *scene) awaitDisk(n *node, d *testbed.Disk, state string) (found v1alpha1.DiskStatus) {
	s.Helper()
	s.eventually(func() error {
		disks := n.storage(s.T).Status.Disks
		for _, found = range disks {
			if strings.HasSuffix(found.ID, d.File) && found.State == state {
				return nil
			}
		}
		return fmt.Errorf("%s has the disks %+v, want %s to be %s", n.name, disks, d.File, state)
	})
	return found
}

// awaitEvent waits for an event about the named object that has all the words.
func (s *scene) awaitEvent(object string, words ...string) {
	s.Helper()
	s.eventually(func() error {
		var messages []string
		for _, event := range must(s.api.Events.In(s.name).Where("involvedObject.name", object).List(s.ctx)) {
			if messages = append(messages, event.Message); hasAll(event.Message, words...) {
				return nil
			}
		}
		return fmt.Errorf("the events of %s are %q, want one with %q", object, messages, words)
	})
}

func hasAll(text string, words ...string) bool {
	return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
}

// wantOutput runs berth, with the words of a command line, and looks for words
// in its output, where every run of spaces counts as one.
func (s *scene) wantOutput(line string, status int, words ...string) {
	s.Helper()
	out, got := s.berth(strings.Fields(line)...)
	if got != status || !hasAll(strings.Join(strings.Fields(out), " "), words...) {
		s.Fatalf("berth %s ended with %d, want %d and %q:\n%s", line, got, status, words, out)
	}
}
