package soak_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/test/upstream/controlplane"
	"berth.io/berth/test/upstream/joined"
)

const tenantImage = "localhost/soak-tenant:1"

// front is where a user changes the system. While a fault lasts, any call may fail.
// Deleting what is gone succeeds.
type front interface {
	apply(manifests string) error
	deletePod(name string, force bool) error
	deleteClaim(name string) error
	pods() ([]*corev1.Pod, error)
	// moveCommand returns berth volume move, which names no place if it is given none.
	moveCommand(claim string, to *place, flags ...string) *exec.Cmd
	// movesEnded fails while more may yet be done for a move of the claim, though no copy shows it.
	movesEnded(claim string) error
	// evicted says whether a pod is known to be gone.
	evicted(pod string) bool
	// describe is for the report of a failure.
	describe() string
}

// system is what a soak runs on.
type system struct {
	front
	// dir holds the machines' directories, and so every file that a tenant may write.
	dir       string
	scheduler string
	machines  []*machine
	// faults add to those of the machines.
	faults []fault
}

// nodeFlags loads the tenant's image, and has a node take pods again soon after its disk was full.
func nodeFlags(t testing.TB) []string {
	return []string{"--image-archive=" + joined.Image(t, tenantImage, "./tenant"), "--pressure-period=2s"}
}

// alone is a standalone node.
type alone struct{ *machine }

func startAlone(t testing.TB) system {
	dir := t.TempDir()
	m := newMachine(t, dir, "alone", 5)
	m.berth = func(args ...string) *exec.Cmd {
		cmd := exec.Command(berthnode.Binary(t), append(args, "--root="+m.root())...)
		cmd.Dir = m.dir
		return cmd
	}
	m.daemon = controlplane.Run(t, m.berth(append([]string{"node", "--network=none"}, nodeFlags(t)...)...))
	t.Cleanup(func() {
		if status := m.daemon.Stop(); status != 0 {
			t.Errorf("berth ended with %d:\n%s", status, m.daemon.Log())
		}
		if _, err := output(m.berth("check"), ""); err != nil {
			t.Error(err)
		}
	})
	s := system{front: alone{m}, dir: dir, scheduler: corev1.DefaultSchedulerName, machines: []*machine{m}}
	testbed.Eventually(t, func() error { return s.apply(strings.ReplaceAll(pools, "HERE", m.dir)) })
	return s
}

func (a alone) apply(manifests string) error {
	_, err := output(a.berth("apply", "-f", "-"), manifests)
	return err
}

func (a alone) deletePod(name string, force bool) error {
	if force {
		return a.delete("pod", name, "--grace-period=0")
	}
	return a.delete("pod", name)
}

func (a alone) deleteClaim(name string) error { return a.delete("pvc", name, "--yes") }

func (a alone) delete(args ...string) error {
	out, err := output(a.berth(append([]string{"delete"}, args...)...), "")
	if bytes.Contains(out, []byte("not found")) {
		return nil
	}
	return err
}

func (a alone) pods() ([]*corev1.Pod, error) { return items[*corev1.Pod](a.machine, "pods") }

func (a alone) moveCommand(claim string, to *place, flags ...string) *exec.Cmd {
	if to != nil {
		flags = append(flags, "--pool="+to.pool)
	}
	return a.berth(append([]string{"volume", "move", claim}, flags...)...)
}

// A lone node's move has a copy from its start to its end, and keeps its pods.
func (alone) movesEnded(string) error { return nil }
func (alone) evicted(string) bool     { return false }

func (a alone) describe() string {
	out, err := output(a.berth("pods", "-o", "wide"), "")
	return fmt.Sprint(string(out), err)
}

// items runs one of berth's listings.
func items[T any](m *machine, args ...string) ([]T, error) {
	var list struct{ Items []T }
	out, err := output(m.berth(append(args, "-o", "json")...), "")
	if err == nil {
		err = json.Unmarshal(out, &list)
	}
	return list.Items, err
}

// cluster is two joined nodes.
type cluster struct {
	*joined.Cluster
	binary string
}

func startCluster(t testing.TB) system {
	dir, flags := t.TempDir(), nodeFlags(t)
	c := joined.Start(t)
	killController := c.StartController()
	s := system{front: cluster{c, berthnode.Binary(t)}, dir: dir, scheduler: "berth-scheduler", faults: []fault{
		{"kill the controller", 3, func(target) (func(), bool) { killController(); return nil, true }},
		{"kill the scheduler", 3, crash(c.StartScheduler())},
		{"kill the API server", 1, crash(c.Plane.Server)},
	}}
	for _, name := range []string{"node-a", "node-b"} {
		m := newMachine(t, dir, name, 3)
		node := c.JoinIn(m.dir, name, flags...)
		m.daemon, m.berth = node.Process, node.Berth
		s.machines = append(s.machines, m)
	}
	for _, node := range c.Nodes {
		node.AwaitReady(t)
	}
	c.Apply(t, strings.ReplaceAll(pools, "HERE", joined.Here))
	return s
}

func (c cluster) apply(manifests string) error {
	_, err := c.Kubectl(manifests, "apply", "--server-side", "--validate=false", "--request-timeout=10s", "--filename=-")
	return err
}

func (c cluster) deletePod(name string, force bool) error {
	pods := c.API.Pods.In(corev1.NamespaceDefault)
	if force {
		return remove(pods.Get, pods.ForceDelete, name)
	}
	return remove(pods.Get, pods.Delete, name)
}

func (c cluster) deleteClaim(name string) error {
	claims := c.API.Claims.In(corev1.NamespaceDefault)
	return remove(claims.Get, claims.Delete, name)
}

func remove[T kube.Object](get func(context.Context, string) (T, error), del func(context.Context, T) error, name string) error {
	object, err := get(context.Background(), name)
	if err == nil {
		err = del(context.Background(), object)
	}
	return kube.IgnoreNotFound(err)
}

func (c cluster) pods() ([]*corev1.Pod, error) {
	return c.API.Pods.In(corev1.NamespaceDefault).List(context.Background())
}

func (c cluster) moveCommand(claim string, to *place, flags ...string) *exec.Cmd {
	if to != nil {
		flags = append(flags, "--force", "--to="+to.machine)
	}
	return exec.Command(c.binary, append([]string{"volume", "move", claim, "--kubeconfig=" + c.Kubeconfig}, flags...)...)
}

func (c cluster) movesEnded(claim string) error {
	moves, err := c.API.Moves.List(context.Background())
	for _, move := range moves {
		if move.Spec.ClaimName == claim && !move.Status.Ended() {
			return fmt.Errorf("VolumeMove %s is %s: %s", move.Name, move.Status.Phase, move.Status.Message)
		}
	}
	return err
}

func (c cluster) evicted(name string) bool {
	pod, err := c.API.Pods.In(corev1.NamespaceDefault).Find(context.Background(), name)
	return pod == nil && err == nil
}

func (c cluster) describe() string {
	objects, err := c.Kubectl("", "get", "nodes,pods,pvc,pv,resourceclaims,volumes.berth.io,volumemoves", "--output=wide")
	events, _ := c.Kubectl("", "get", "events", "--sort-by=.lastTimestamp")
	return fmt.Sprint(objects, err, "\n", events[max(len(events)-8192, 0):])
}
