package admin_test

import (
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/testbed"
)

func TestAVolumeThatIsPromotedAfterThePlanIsNotForgotten(t *testing.T) {
	c := newCluster(t, silent)
	c.addPersistent()
	c.addClaim("v")
	plan, err := admin.ForgetNode(t.Context(), c.Client, "a")
	testbed.Check(t, err, c.Volumes.Edit(t.Context(), "v", func(v *v1alpha1.Volume) { v.Spec.Node, v.Spec.Epoch = "b", 1 }))
	testbed.WantError(t, plan.Forget(t.Context(), c.Client), "has just been promoted")
	testbed.WantEqual(t, "the claims", names(t, c.Claims), []string{"data"})
	if v, err := c.Volumes.Get(t.Context(), "v"); err != nil || v.Spec.Forgotten {
		t.Errorf("the Volume is %+v (%v)", v, err)
	}
}

func TestFollowingAPromotionDeletesNoPodThatRunsOnTheNewNode(t *testing.T) {
	c := newCluster(t, silent)
	add(t, c.NodeStorages, "metadata: {name: b}, status: {nodeName: node-b, conditions: [%s]}", working)
	add(t, c.Pods, "metadata: {namespace: shop, name: stranded}, spec: {nodeName: node-a}")
	add(t, c.Pods, "metadata: {namespace: shop, name: started}, spec: {nodeName: node-b}")
	pods, err := c.Pods.List(t.Context())
	testbed.Check(t, err)
	move := &v1alpha1.VolumeMove{Status: v1alpha1.VolumeMoveStatus{
		Phase: v1alpha1.MoveSucceeded, Outcome: v1alpha1.MoveCommitted, SourceNode: "a", Node: "b", Pods: moveplan.Named(pods),
	}}
	move.Name = "promotion"
	move, err = c.Moves.Create(t.Context(), move)
	testbed.Check(t, err)
	_, err = admin.FollowPromotion(t.Context(), c.Client, move, func(*v1alpha1.VolumeMove) {})
	testbed.Check(t, err)
	testbed.WantEqual(t, "the pods", names(t, c.Pods), []string{"started"})
}
