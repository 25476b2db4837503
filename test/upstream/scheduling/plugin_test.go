package scheduling_test

import (
	"fmt"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/scheduling/rig"
)

// addNode adds a node that has no agent, and reports its space.
func (c cluster) addNode(name string, pool placement.Pool) *v1alpha1.NodeStorage {
	c.t.Helper()
	c.Must(c.AddNode(c.t.Context(), name))
	storage, err := c.Report(c.t.Context(), &v1alpha1.NodeStorage{ObjectMeta: metav1.ObjectMeta{Name: name}}, pool, nil)
	c.Must(err)
	return storage
}

func TestWithNoConfigurationItLeadsUnderItsOwnName(t *testing.T) {
	c := start(t)
	c.StartScheduler(rig.Berth, "--leader-elect-resource-namespace="+rig.Namespace)
	c.submit("db", rig.Claim("data", units.Gi))
	c.Must(c.AddNode(t.Context(), "bare"))
	c.refused("db", "no berth agent has reported from the node")
	c.addNode("a", rig.Capacity(100*units.Gi, 100*units.Gi))
	if node := c.awaitSelections(1)["data"]; node != "a" {
		t.Errorf("the claim went to %q", node)
	}
	leases := c.Berth.Leases.In(rig.Namespace)
	c.Must(rig.Err(leases.Get(t.Context(), "berth-scheduler")))
	if stock, err := leases.Find(t.Context(), "kube-scheduler"); stock != nil || err != nil {
		t.Errorf("the stock scheduler's lease: %v, %v", stock, err)
	}

	many := rig.Claim("many", units.Gi)
	many.Spec.AccessModes[0] = corev1.ReadWriteMany
	c.submit("shared", many)
	c.refused("shared", "the access mode ReadWriteMany is not supported")
}

func TestTheChartsConfigurationSetsTheStrategy(t *testing.T) {
	c := start(t)
	c.addNode("empty", rig.Capacity(100*units.Gi, 100*units.Gi))
	c.addNode("full", rig.Capacity(100*units.Gi, 20*units.Gi))
	c.StartScheduler(rig.Berth, c.ChartConfig("scheduler.strategy=Pack"))
	c.submit("db", rig.Claim("data", 10*units.Gi))
	if node := c.awaitSelections(1)["data"]; node != "full" {
		t.Errorf("the claim went to %q", node)
	}
}

func TestProfilesSpreadOrPackOutOfOneBook(t *testing.T) {
	c := start(t)
	c.addNode("empty", rig.Capacity(100*units.Gi, 100*units.Gi))
	c.addNode("full", rig.Capacity(100*units.Gi, 20*units.Gi))
	c.StartScheduler(rig.Berth, "--leader-elect=false", c.Config(`profiles:
- schedulerName: berth-scheduler
- schedulerName: packer
  pluginConfig: [{name: Berth, args: {strategy: Pack}}]
`))
	packer := rig.Kind{Name: "packer"}
	c.submit("spread", rig.Claim("spread", 10*units.Gi))
	c.Must(c.Submit(t.Context(), "packed", packer, rig.Claim("packed", 10*units.Gi)))
	if nodes := c.awaitSelections(2); nodes["spread"] != "empty" || nodes["packed"] != "full" {
		t.Errorf("the claims went to %v", nodes)
	}
	c.submit("first", rig.Claim("first", 60*units.Gi))
	c.awaitSelections(3)
	c.Must(c.Submit(t.Context(), "second", packer, rig.Claim("second", 60*units.Gi)))
	c.refused("second", "which has 30Gi free")
}

// forbidChanges makes the API server refuse every update of a claim.
func (c cluster) forbidChanges(claim string) {
	ctx, admission, meta := c.t.Context(), c.Client.AdmissionregistrationV1(), metav1.ObjectMeta{Name: "frozen"}
	rule := admissionv1.RuleWithOperations{
		Operations: []admissionv1.OperationType{admissionv1.Update},
		Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"persistentvolumeclaims"}},
	}
	c.Must(rig.Err(admission.ValidatingAdmissionPolicies().Create(ctx, &admissionv1.ValidatingAdmissionPolicy{ObjectMeta: meta, Spec: admissionv1.ValidatingAdmissionPolicySpec{
		MatchConstraints: &admissionv1.MatchResources{ResourceRules: []admissionv1.NamedRuleWithOperations{{RuleWithOperations: rule}}},
		Validations:      []admissionv1.Validation{{Expression: fmt.Sprintf("object.metadata.name != %q", claim), Message: "frozen"}},
	}}, metav1.CreateOptions{})))
	c.Must(rig.Err(admission.ValidatingAdmissionPolicyBindings().Create(ctx, &admissionv1.ValidatingAdmissionPolicyBinding{
		ObjectMeta: meta, Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{PolicyName: meta.Name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny}},
	}, metav1.CreateOptions{})))
	testbed.Eventually(c.t, func() error {
		_, err := c.Client.CoreV1().PersistentVolumeClaims(rig.Namespace).Patch(ctx, claim, types.MergePatchType, []byte("{}"), metav1.PatchOptions{})
		if err == nil || !strings.Contains(err.Error(), "frozen") {
			return fmt.Errorf("the policy is not in force: %w", err)
		}
		return nil
	})
}

func TestAPodThatIsDeletedBetweenReserveAndBindGivesItsSpaceBack(t *testing.T) {
	c := start(t)
	c.addNode("a", rig.Capacity(10*units.Gi, 10*units.Gi))
	c.submit("doomed", rig.Claim("frozen", 10*units.Gi))
	c.forbidChanges("frozen")
	c.StartScheduler(rig.Berth, rig.Alone(qps)...)
	c.refused("doomed", "frozen")
	c.deletePod("doomed")

	// This one waits for its volume, since nothing provisions.
	c.submit("waiting", rig.Claim("waiting", 10*units.Gi))
	c.awaitSelections(1)
	c.deletePod("waiting")
	c.submit("next", rig.Claim("next", 10*units.Gi))
	c.refused("next", "10Gi is reserved for other claims")
	c.deleteClaim("waiting")
	c.Must(rig.Err(c.Client.CoreV1().PersistentVolumeClaims(rig.Namespace).Patch(t.Context(), "waiting", types.MergePatchType,
		[]byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})))
	if nodes := c.awaitSelections(1); nodes["next"] != "a" {
		t.Errorf("the claims went to %v", nodes)
	}
}

func TestDisksByLimitAndByClaimComeFromOneCount(t *testing.T) {
	const limit = v1alpha1.DiskResourcePrefix + rig.Pool
	c, ctx := start(t), t.Context()
	pool := placement.Pool{
		Name: rig.Pool, Kind: placement.Whole, CapacityBytes: 2 * units.Ti, Via: []v1alpha1.Door{v1alpha1.DoorCSI, v1alpha1.DoorDevicePlugin},
		Disks: []placement.Disk{{ID: "one", Bytes: units.Ti}, {ID: "two", Bytes: units.Ti}},
	}
	storage := c.addNode("a", pool)
	// A kubelet's count lags, so it still has both disks to the end.
	c.Must(rig.Err(c.Client.CoreV1().Nodes().PatchStatus(ctx, "a", fmt.Appendf(nil, `{"status":{"capacity":{%[1]q:"2"},"allocatable":{%[1]q:"2"}}}`, limit))))
	c.Must(rig.Err(c.Client.SchedulingV1().PriorityClasses().Create(ctx, &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: "high"}, Value: 1}, metav1.CreateOptions{})))
	c.StartScheduler(rig.Berth, rig.Alone(qps)...)
	byLimit := func(name, priority string) {
		pod := rig.Pod(name, rig.Berth)
		pod.Spec.PriorityClassName, pod.Spec.Containers[0].Resources.Limits = priority, corev1.ResourceList{limit: resource.MustParse("1")}
		c.create(pod)
	}

	c.submit("claimant", rig.Claim("disk", units.Gi))
	c.awaitSelections(1)
	byLimit("tenant", "")
	c.refused("tenant", "waits until the whole disks that claims were promised")
	claim, err := c.Berth.Claims.In(rig.Namespace).Get(ctx, "disk")
	c.Must(err)
	pool.Disks = pool.Disks[1:]
	c.Must(rig.Err(c.Report(ctx, storage, pool, []string{"pvc-" + string(claim.UID)})))
	c.nodeOf("tenant")

	byLimit("late", "")
	c.refused("late", `needs 1 disk of pool "fast", which has 0 free`)
	byLimit("urgent", "high")
	c.nodeOf("urgent")
	if victim, err := c.Berth.Pods.In(rig.Namespace).Find(ctx, "tenant"); victim != nil || err != nil {
		t.Errorf("the disk's holder was not preempted: %v", err)
	}
}
