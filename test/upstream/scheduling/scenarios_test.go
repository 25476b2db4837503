// Package scheduling_test runs berth-scheduler against a real API server.
package scheduling_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/scheduling/rig"
)

const qps = 500

func TestMain(m *testing.M) { testbed.Main(m) }

type cluster struct {
	*rig.Rig
	t *testing.T
}

func start(t *testing.T) cluster { return cluster{rig.Start(t, false), t} }

func (c cluster) submit(name string, claims ...*corev1.PersistentVolumeClaim) {
	c.t.Helper()
	c.Must(c.Submit(c.t.Context(), name, rig.Berth, claims...))
}

func (c cluster) create(pod *corev1.Pod) {
	c.t.Helper()
	c.Must(rig.Err(c.Berth.Pods.In(rig.Namespace).Create(c.t.Context(), pod)))
}

func (c cluster) deletePod(name string) {
	c.t.Helper()
	c.Must(c.Client.CoreV1().Pods(rig.Namespace).Delete(c.t.Context(), name, metav1.DeleteOptions{}))
}

func (c cluster) deleteClaim(name string) {
	c.t.Helper()
	c.Must(c.Client.CoreV1().PersistentVolumeClaims(rig.Namespace).Delete(c.t.Context(), name, metav1.DeleteOptions{}))
}

// nodeOf waits until a pod is bound.
func (c cluster) nodeOf(name string) (node string) {
	c.t.Helper()
	testbed.Eventually(c.t, func() error {
		pod, err := c.Berth.Pods.In(rig.Namespace).Get(c.t.Context(), name)
		if err != nil {
			return err
		}
		if node = pod.Spec.NodeName; node == "" {
			return fmt.Errorf("%s has no node: %+v", name, pod.Status.Conditions)
		}
		return nil
	})
	return node
}

// refused waits for the scheduler to give that reason. Events keep one that passes, and
// the pod's condition one that came so soon after another that it was counted as its repeat.
func (c cluster) refused(pod, reason string) {
	c.t.Helper()
	testbed.Eventually(c.t, func() error {
		events, err := c.Berth.Events.In(rig.Namespace).Where("involvedObject.name", pod).Where("reason", "FailedScheduling").List(c.t.Context())
		var messages []string
		for _, event := range events {
			if event.InvolvedObject.Name == pod {
				messages = append(messages, event.Message)
			}
		}
		if stored, _ := c.Berth.Pods.In(rig.Namespace).Find(c.t.Context(), pod); stored != nil {
			for _, condition := range stored.Status.Conditions {
				messages = append(messages, condition.Message)
			}
		}
		if err == nil && !slices.ContainsFunc(messages, func(m string) bool { return strings.Contains(m, reason) }) {
			err = fmt.Errorf("no event or condition of %s says %q: %q", pod, reason, messages)
		}
		return err
	})
}

// selections returns the node that each claim has been given, if any.
func (c cluster) selections() map[string]string {
	c.t.Helper()
	claims, err := c.Berth.Claims.List(c.t.Context())
	c.Must(err)
	nodes := map[string]string{}
	for _, claim := range claims {
		if node := claim.Annotations["volume.kubernetes.io/selected-node"]; node != "" {
			nodes[claim.Name] = node
		}
	}
	return nodes
}

func (c cluster) awaitSelections(n int) map[string]string {
	c.t.Helper()
	testbed.Eventually(c.t, func() error {
		if got := len(c.selections()); got != n {
			return fmt.Errorf("%d claims have a node, want %d", got, n)
		}
		return nil
	})
	return c.selections()
}

// burst submits the pods from..to, of 2Mi each. Every fourth has that as two claims.
func (c cluster) burst(from, to int) {
	c.Each(to-from, func(ctx context.Context, i int) error { return c.SubmitShare(ctx, from+i, rig.Berth, 4) })
}

func (c cluster) awaitBurst(from, to int) {
	c.t.Helper()
	for i := from; i < to; i++ {
		c.nodeOf(rig.PodName(i))
	}
}

func (c cluster) noFailures(provisioning *rig.Provisioning) {
	c.t.Helper()
	if n := provisioning.Failures(); n > 0 {
		c.t.Errorf("provisioning failed %d times", n)
	}
}

func TestABurstExactlyFillsTheClusterWithNoFailure(t *testing.T) {
	c := start(t)
	c.StartAgents(3, 20*rig.Share)
	provisioning := c.StartProvisioning(qps)
	c.StartScheduler(rig.Berth, rig.Alone(qps)...)
	c.burst(0, 60)
	c.awaitBurst(0, 60)
	c.AwaitFree(3, 0)

	c.submit("extra", rig.Claim("extra", units.Mi))
	c.refused("extra", `needs 1Mi of pool "fast" (extra 1Mi), which has 0 free: 1Mi (1048576 bytes) missing`)
	freed := c.nodeOf(rig.PodName(1))
	c.deletePod(rig.PodName(1))
	c.deleteClaim(rig.PodName(1))
	if node := c.nodeOf("extra"); node != freed {
		t.Errorf("the waiting pod went to %s, but space appeared on %s", node, freed)
	}
	c.noFailures(provisioning)
}

func TestClaimsGetSpaceTogetherAndOnce(t *testing.T) {
	c := start(t)
	c.StartAgents(1, 10*units.Mi)
	provisioning := c.StartProvisioning(qps)
	c.StartScheduler(rig.Berth, rig.Alone(qps)...)

	c.submit("pair", rig.Claim("data", 6*units.Mi), rig.Claim("wal", 6*units.Mi))
	c.refused("pair", `needs 12Mi of pool "fast" (data 6Mi, wal 6Mi), which has 10Mi free`)

	// These fill the node, which they could not if the pair held any of it.
	shared := rig.Claim("shared", 10*units.Mi)
	for i := range 3 {
		c.create(rig.Pod(rig.PodName(i), rig.Berth, shared))
	}
	c.Must(rig.Err(c.Berth.Claims.In(rig.Namespace).Create(t.Context(), shared)))
	c.awaitBurst(0, 3)
	c.AwaitFree(1, 0)

	for i := range 3 {
		c.deletePod(rig.PodName(i))
	}
	c.create(rig.Pod("returned", rig.Berth, shared))
	c.nodeOf("returned")
	if volumes, err := c.Berth.Volumes.List(t.Context()); err != nil || len(volumes) != 1 || len(c.selections()) != 1 {
		t.Errorf("want only the shared claim's volume: %v, %v, %v", volumes, c.selections(), err)
	}
	c.noFailures(provisioning)
}

func TestAControllerThatIsStoppedFinishesThePodThatItIsAdmitting(t *testing.T) {
	c := start(t)
	c.StartAgents(1, rig.Share)
	provisioning := c.StartProvisioning(qps)
	provisioning.StopAtNextVolume()
	defer provisioning.Stop()
	c.StartScheduler(rig.Berth, rig.Alone(qps)...)
	c.submit("pair", rig.Claim("data", rig.Share/2), rig.Claim("wal", rig.Share/2))
	testbed.Eventually(t, func() error {
		volumes, err := c.Berth.Volumes.List(t.Context())
		if err == nil && len(volumes) != 2 {
			err = fmt.Errorf("%d of the pod's 2 Volumes were made", len(volumes))
		}
		return err
	})
}

func TestRestartsInABurstLoseAndLeakNoReservation(t *testing.T) {
	c := start(t)
	c.StartAgents(2, 20*rig.Share)
	provisioning := c.StartProvisioning(qps)
	scheduler := c.StartScheduler(rig.Berth, rig.Alone(qps)...)
	c.burst(0, 20)
	c.nodeOf(rig.PodName(0))
	c.noFailures(provisioning)

	// With no controller, the claims alone say what has been promised.
	provisioning.Stop()
	c.burst(20, 40)
	c.awaitSelections(50)
	scheduler.Kill()
	scheduler = c.StartScheduler(rig.Berth, rig.Alone(qps)...)
	c.submit("extra", rig.Claim("extra", units.Mi))
	c.refused("extra", "is reserved for other claims")

	provisioning.Start()
	c.nodeOf(rig.PodName(20))
	scheduler.Kill()
	c.StartScheduler(rig.Berth, rig.Alone(qps)...)
	c.awaitBurst(0, 40)
	c.AwaitFree(2, 0)
	if node := c.selections()["extra"]; node != "" {
		t.Errorf("a claim was sent to %s, which is full", node)
	}
	c.deletePod(rig.PodName(21))
	c.deleteClaim(rig.PodName(21))
	c.nodeOf("extra")
	c.noFailures(provisioning)
}
