package admin_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/fakeapi"
)

// cluster has node a, whose volume v lies on its disk d, and was made for the claim shop/data.
type cluster struct {
	*kube.Client
	t *testing.T
}

const (
	working = `{type: Ready, status: "True"}`
	silent  = `{type: Ready, status: Unknown, message: its agent is silent}`
)

func add[S any, T interface {
	*S
	kube.Object
}](t *testing.T, resource kube.Resource[T], format string, args ...any) {
	t.Helper()
	object := T(new(S))
	testbed.Check(t, yaml.UnmarshalStrict(fmt.Appendf(nil, "{"+format+"}", args...), object))
	_, err := resource.Create(t.Context(), object)
	testbed.Check(t, err)
}

func names[T kube.Object](t *testing.T, resource kube.Resource[T]) (all []string) {
	objects, err := resource.List(t.Context())
	testbed.Check(t, err)
	for _, object := range objects {
		all = append(all, object.GetName())
	}
	slices.Sort(all)
	return all
}

func newCluster(t *testing.T, condition string) cluster {
	t.Parallel()
	c := cluster{fakeapi.New(t), t}
	add(t, c.NodeStorages, "metadata: {name: a}, status: {conditions: [%s]}", condition)
	c.addVolume("v", "data", "d")
	return c
}

func (c cluster) addVolume(name, claim, disk string) {
	add(c.t, c.Volumes, `metadata: {name: %s}, spec: {node: a, pool: fast, claimNamespace: shop, claimName: %s, published: true},
		status: {phase: Ready, disk: %s, conditions: [%s]}`, name, claim, disk, working)
}

func (c cluster) addClaim(volume string) {
	add(c.t, c.Claims, "metadata: {namespace: shop, name: data}, spec: {volumeName: %q, accessModes: [ReadWriteOnce]}", volume)
}

func (c cluster) addPersistent() {
	add(c.t, c.PersistentVolumes, "metadata: {name: v}, spec: {csi: {driver: %s, volumeHandle: v}, claimRef: {namespace: shop, name: data}}, status: {phase: Bound}", v1alpha1.CSIDriverName)
}

func (c cluster) addPods() {
	add(c.t, c.Pods, "metadata: {namespace: shop, name: db}, spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]}")
	add(c.t, c.Pods, "metadata: {namespace: shop, name: web}")
}

func TestOnlyANodeThatIsKnownAndSilentCanBeForgotten(t *testing.T) {
	c := newCluster(t, working)
	_, err := admin.ForgetNode(t.Context(), c.Client, "a")
	testbed.WantError(t, err, "is not dead")
	if _, err := admin.ForgetNode(t.Context(), fakeapi.New(t), "typo"); !errors.Is(err, admin.ErrUnknownNode) {
		t.Errorf("an unknown node gave %v", err)
	}
}

func TestForgettingANodeFreesItsClaimsAndErasesNothing(t *testing.T) {
	c := newCluster(t, silent)
	c.addPersistent()
	c.addClaim("v")
	c.addPods()
	plan, err := admin.ForgetNode(t.Context(), c.Client, "a")
	testbed.Check(t, err)
	testbed.WantEqual(t, "the claims after planning", names(t, c.Claims), []string{"data"})
	testbed.Check(t, plan.Forget(t.Context(), c.Client), plan.Forget(t.Context(), c.Client))
	testbed.WantEqual(t, "what is left", slices.Concat(names(t, c.Pods), names(t, c.Claims), names(t, c.PersistentVolumes), names(t, c.NodeStorages)), []string{"web"})
	v, err := c.Volumes.Get(t.Context(), "v")
	if err != nil || !v.Spec.Forgotten || v.Spec.Erase {
		t.Errorf("the Volume is %+v (%v)", v, err)
	}
}

func TestForgettingADiskSparesOtherDisksAndALaterClaimOfTheSameName(t *testing.T) {
	c := newCluster(t, working)
	c.addPersistent()
	c.addVolume("successor", "data", "sound")
	c.addClaim("successor")
	c.addPods()
	plan, err := admin.ForgetDisk(t.Context(), c.Client, inspect.Disk{Node: "a", DiskStatus: v1alpha1.DiskStatus{ID: "d"}})
	testbed.Check(t, err, plan.Forget(t.Context(), c.Client))
	testbed.WantEqual(t, "the losses", len(plan.Losses), 1)
	testbed.WantEqual(t, "what is left", slices.Concat(names(t, c.Pods), names(t, c.Claims), names(t, c.PersistentVolumes), names(t, c.NodeStorages)), []string{"db", "web", "data", "a"})
}

func TestALostPersistentVolumeIsMadeAgainOnlyForAClaimThatIsSurelyItsOwn(t *testing.T) {
	for want, prepare := range map[string]func(cluster){
		"for claim shop/data":                func(c cluster) { c.addClaim("v") },
		"for the next claim named shop/data": func(cluster) {},
		"and left it Released":               func(c cluster) { c.addClaim("pvc-other") },
		"not certain that claim shop/data":   func(c cluster) { c.addVolume("namesake", "data", "d") },
	} {
		t.Run(want, func(t *testing.T) {
			c := newCluster(t, working)
			prepare(c)
			found, err := admin.Check(t.Context(), c.Client, false)
			if err != nil || !strings.Contains(fmt.Sprint(found.Findings), "volume v: it has no PersistentVolume; --repair") || names(t, c.PersistentVolumes) != nil {
				t.Fatalf("a check alone gave %+v, %v", found, err)
			}
			repaired, err := admin.Check(t.Context(), c.Client, true)
			if err != nil || len(repaired.Findings) > 0 || !strings.Contains(fmt.Sprint(repaired.Repairs), want) {
				t.Fatalf("the repair gave %+v, %v", repaired, err)
			}
			pv, err := c.PersistentVolumes.Get(t.Context(), "v")
			testbed.Check(t, err)
			// With no UID, any claim of that name binds.
			if open := pv.Spec.ClaimRef.UID == ""; pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain || open != strings.Contains(want, "next") {
				t.Errorf("the PersistentVolume is %v", pv)
			}
		})
	}
}

func TestASilentNodeNeverPassesACheck(t *testing.T) {
	found, err := admin.Check(t.Context(), newCluster(t, silent).Client, false)
	if err != nil || !strings.Contains(fmt.Sprint(found.Findings), "node a: it cannot be checked: its agent is silent") {
		t.Errorf("got %+v, %v", found, err)
	}
}

// answer runs an operator's command, and has the agent react once the request is stored. That must be gone afterwards.
func (c cluster) answer(command func(context.Context, inspect.Disk) error, react func(*v1alpha1.NodeStorage)) error {
	ctx, interrupt := context.WithCancel(c.t.Context())
	defer interrupt()
	result := make(chan error, 1)
	go func() { result <- command(ctx, inspect.Disk{Node: "a", DiskStatus: v1alpha1.DiskStatus{ID: "d"}}) }()
	requests := func() (*v1alpha1.NodeStorage, int) {
		node, err := c.NodeStorages.Get(c.t.Context(), "a")
		testbed.Check(c.t, err)
		return node, len(node.Spec.Wipes) + len(node.Spec.Drains)
	}
	testbed.Eventually(c.t, func() error {
		node, count := requests()
		switch {
		case count == 0:
			return errors.New("there is no request")
		case react == nil:
			interrupt()
			return nil
		}
		react(node)
		_, err := c.NodeStorages.UpdateStatus(ctx, node)
		return err
	})
	err := <-result
	if node, count := requests(); count > 0 {
		c.t.Errorf("the request stays: %+v", node.Spec)
	}
	return err
}

func TestAWipeSucceedsOnlyOnItsOwnAnswerAndIsAlwaysWithdrawn(t *testing.T) {
	for want, react := range map[string]func(*v1alpha1.NodeStorage){
		"": func(n *v1alpha1.NodeStorage) {
			n.Status.Wipes = []v1alpha1.WipeStatus{{ID: n.Spec.Wipes[0].ID, State: v1alpha1.WipeDone}}
		},
		"it is mounted": func(n *v1alpha1.NodeStorage) {
			n.Status.Wipes = []v1alpha1.WipeStatus{{ID: "earlier", State: v1alpha1.WipeDone}, {ID: n.Spec.Wipes[0].ID, State: v1alpha1.WipeFailed, Message: "it is mounted"}}
		},
		"resumes with it": func(n *v1alpha1.NodeStorage) { n.Status.Conditions = nil },
		"canceled":        nil,
	} {
		t.Run(want, func(t *testing.T) {
			c := newCluster(t, working)
			wipe := func(ctx context.Context, disk inspect.Disk) error {
				return admin.Wipe(ctx, c.Client, disk, func(string) {})
			}
			testbed.WantError(t, c.answer(wipe, react), want)
		})
	}
}

func TestADrainSucceedsOnlyOnceItsDiskCanBePulled(t *testing.T) {
	for _, outcome := range []struct{ state, refusal, want string }{
		{"Drained", "", ""}, {"Held", "the others lack 5Gi", "the others lack 5Gi"}, {"SetAside", "", "the drain has stopped"},
	} {
		t.Run(outcome.state, func(t *testing.T) {
			c := newCluster(t, working)
			drain := func(ctx context.Context, disk inspect.Disk) error {
				return admin.Drain(ctx, c.Client, disk, false, func(string) {})
			}
			testbed.WantError(t, c.answer(drain, func(n *v1alpha1.NodeStorage) {
				n.Status.Drains = []v1alpha1.DrainStatus{{ID: n.Spec.Drains[0].ID, Refusal: outcome.refusal}}
				n.Status.Disks = []v1alpha1.DiskStatus{{ID: "d", State: outcome.state}}
			}), outcome.want)
		})
	}
}
