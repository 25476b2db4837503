package moveplan_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

type cluster struct {
	*moveplan.Cluster
	t *testing.T
}

// newCluster has the nodes a, b and so on, each with so many GiB free in the pool fast.
func newCluster(t *testing.T, free ...int64) cluster {
	c := cluster{&moveplan.Cluster{
		Nodes: map[string]*corev1.Node{}, Storages: map[string]*v1alpha1.NodeStorage{}, Volumes: map[string]*v1alpha1.Volume{},
		Persistent: map[string]*corev1.PersistentVolume{}, Claims: map[string]*corev1.PersistentVolumeClaim{},
	}, t}
	for i, gibibytes := range free {
		name := string(rune('a' + i))
		meta := metav1.ObjectMeta{Name: name, Labels: map[string]string{"host": name, v1alpha1.TopologyKey: name}}
		c.Nodes[name] = &corev1.Node{ObjectMeta: meta, Status: corev1.NodeStatus{Allocatable: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("4")}}}
		c.Storages[name] = &v1alpha1.NodeStorage{ObjectMeta: meta}
		c.addPool(name, "fast", gibibytes)
		nodecapacity.SetReady(&c.Storages[name].Status, metav1.ConditionTrue, "Running", "")
	}
	return c
}

func (c cluster) addPool(node, name string, gibibytes int64) {
	c.Storages[node].Status.Pools = append(c.Storages[node].Status.Pools, v1alpha1.PoolRoom{
		Name: name, Kind: string(placement.File), CapacityBytes: 100 * units.Gi, QuotaBytes: gibibytes * units.Gi, FilesystemBytes: units.Ti,
	})
}

func (c cluster) volume(name string, gibibytes int64) *v1alpha1.Volume {
	c.Volumes[name] = &v1alpha1.Volume{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VolumeSpec{Node: "a", Pool: "fast", Published: true},
		Status: v1alpha1.VolumeStatus{Phase: v1alpha1.VolumeReady, Size: resource.NewQuantity(gibibytes*units.Gi, resource.BinarySI)},
	}
	return c.Volumes[name]
}

// claim makes one on node a, whose volume has its name.
func (c cluster) claim(name string, gibibytes int64) *corev1.PersistentVolumeClaim {
	v := c.volume(name, gibibytes)
	v.Spec.ClaimNamespace, v.Spec.ClaimName = "shop", name
	pv := model.VolumeOf(v).PersistentVolume(nil)
	pv.Spec.NodeAffinity, pv.Spec.ClaimRef.UID = model.VolumeOf(v).NodeAffinity(), types.UID(name)
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name)}, Spec: corev1.PersistentVolumeClaimSpec{VolumeName: name}}
	c.Persistent[name], c.Claims["shop/"+name] = pv, claim
	return claim
}

func (c cluster) snapshot(name, source string, gibibytes int64) {
	v := c.volume(name, gibibytes)
	v.Spec.Source, v.Spec.Snapshot = source, &v1alpha1.SnapshotObject{Namespace: "shop", Name: name}
}

// pod makes one of a controller on a node, with the label app: db, from the rest of its spec.
func (c cluster) pod(name, node, spec string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: "shop", Name: name, UID: types.UID(name), Labels: map[string]string{"app": "db"}, OwnerReferences: []metav1.OwnerReference{{Controller: new(true)}},
	}}
	testbed.Check(c.t, yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec))
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}})
	}
	pod.Spec.NodeName, c.Pods = node, append(c.Pods, pod)
	return pod
}

// moveOf asks for the claim data to move.
func moveOf(node, pool string) *v1alpha1.VolumeMove {
	return &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{UID: "move"}, Spec: v1alpha1.VolumeMoveSpec{ClaimNamespace: "shop", ClaimName: "data", Node: node, Pool: pool}}
}

// places sums a plan up.
func places(status v1alpha1.VolumeMoveStatus) (all []string) {
	for _, v := range status.Volumes {
		all = append(all, fmt.Sprint(v.Name, " ", status.Node, "/", v.Pool))
	}
	return all
}

func (c cluster) want(move *v1alpha1.VolumeMove, want ...string) v1alpha1.VolumeMoveStatus {
	c.t.Helper()
	status, err := c.Plan(move)
	testbed.Check(c.t, err)
	testbed.WantEqual(c.t, "the plan", places(status), want)
	return status
}

func TestClaimsThatPodsShareGoTogetherToTheEmptiestNodeThatHoldsAll(t *testing.T) {
	c := newCluster(t, 0, 25, 90, 40)
	for _, name := range []string{"data", "wal", "logs", "sibling", "other"} {
		c.claim(name, 10)
	}
	c.pod("db", "a", "", "data", "wal")
	c.pod("shipper", "a", "", "wal", "logs")
	c.pod("done", "a", "", "logs", "other").Status.Phase = corev1.PodSucceeded
	c.Volumes["data"].Spec.Group, c.Volumes["sibling"].Spec.Group = &v1alpha1.VolumeGroup{ID: "g"}, &v1alpha1.VolumeGroup{ID: "g"}
	status := c.want(moveOf("", ""), "data c/fast", "wal c/fast", "sibling c/fast", "logs c/fast")
	testbed.WantEqual(t, "the pods", len(status.Pods), 2)
	_, err := c.Plan(moveOf("b", ""))
	testbed.WantError(t, err, "15Gi")
}

func TestOnlyTheNamedClaimChangesPoolWithinItsNode(t *testing.T) {
	c := newCluster(t, 0, 100)
	c.addPool("a", "big", 50)
	c.addPool("b", "big", 100)
	c.claim("data", 10)
	c.claim("wal", 10)
	c.pod("db", "a", "", "data", "wal")
	c.want(moveOf("", "big"), "data a/big")
	c.want(moveOf("b", "big"), "data b/big", "wal b/big")
}

func TestSnapshotsFollowAsFarAsTheyFit(t *testing.T) {
	c := newCluster(t, 0, 25)
	c.claim("data", 10)
	c.snapshot("friday", "data", 10)
	c.snapshot("monday", "data", 10)
	c.snapshot("unrelated", "gone", 1)
	status := c.want(moveOf("", ""), "data b/fast", "friday b/fast")
	if len(status.Notes) != 1 {
		t.Fatalf("the notes are %q", status.Notes)
	}
	testbed.WantError(t, fmt.Errorf("%s", status.Notes[0]), `snapshot shop/monday stays in pool "fast" on node "a": needs 10Gi`)
}

func TestAPodThatCouldNotRunThereIsRefused(t *testing.T) {
	const term = `{requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: host, labelSelector: {matchLabels: {app: db}}}]}`
	const port = `containers: [{ports: [{hostPort: 80}]}]`
	for want, arrange := range map[string]func(c cluster){
		"node selector":     func(c cluster) { c.pod("db", "a", "nodeSelector: {host: a}", "data") },
		"cordoned":          func(c cluster) { c.Nodes["b"].Spec.Unschedulable = true },
		"has no controller": func(c cluster) { c.pod("db", "a", "", "data").OwnerReferences = nil },
		"taint gpu:NoSchedule": func(c cluster) {
			c.Nodes["b"].Spec.Taints = []corev1.Taint{{Key: "ok", Effect: "NoSchedule"}, {Key: "wish", Effect: "PreferNoSchedule"}, {Key: "gpu", Effect: "NoSchedule"}}
			c.pod("db", "a", "tolerations: [{key: ok, operator: Exists}]", "data")
		},
		"cpu": func(c cluster) {
			c.pod("db", "a", "containers: [{resources: {requests: {cpu: 2}}}]", "data")
			c.pod("hog", "b", "containers: [{resources: {requests: {cpu: 3}}}]")
		},
		"has no berth.io/fuse": func(c cluster) {
			c.Nodes["a"].Status.Allocatable[v1alpha1.FuseResource] = resource.MustParse("9")
			c.pod("db", "a", "containers: [{resources: {requests: {berth.io/fuse: 1}}}]", "data")
		},
		"host port 80": func(c cluster) { c.pod("db", "a", port, "data"); c.pod("web", "b", port) },
		"away from pod shop/twin": func(c cluster) {
			c.pod("db", "a", "affinity: {podAntiAffinity: "+term+"}", "data")
			c.pod("twin", "b", "")
		},
		"away from pod shop/loner": func(c cluster) {
			c.pod("db", "a", "", "data")
			c.pod("loner", "b", "affinity: {podAntiAffinity: "+term+"}")
		},
		"its affinity needs": func(c cluster) {
			c.pod("db", "a", "affinity: {podAffinity: "+term+"}", "data")
			c.pod("friend", "a", "")
		},
		"too uneven": func(c cluster) {
			c.pod("db", "a", "topologySpreadConstraints: [{maxSkew: 1, topologyKey: host, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: db}}}]", "data")
			c.pod("twin", "b", "")
		},
		`template names the node "a"`: func(c cluster) {
			c.pod("db", "a", "", "data").ManagedFields = []metav1.ManagedFieldsEntry{{FieldsV1: metav1.NewFieldsV1(`{"f:spec":{"f:nodeName":{}}}`)}}
		},
		"claim local cannot be reached": func(c cluster) {
			c.claim("local", 1)
			c.Persistent["local"].Spec.CSI = nil
			c.pod("db", "a", "", "data", "local")
		},
		"deleted with its pod": func(c cluster) {
			c.Claims["shop/data"].OwnerReferences = []metav1.OwnerReference{{Kind: "Pod", Controller: new(true)}}
		},
		"is silent": func(c cluster) { nodecapacity.SetReady(&c.Storages["b"].Status, metav1.ConditionUnknown, "Silent", "") },
	} {
		t.Run(want, func(t *testing.T) {
			c := newCluster(t, 0, 100)
			c.claim("data", 10)
			move := moveOf("b", "")
			move.Status = c.want(move, "data b/fast")
			arrange(c)
			_, err := c.Plan(move)
			testbed.WantError(t, err, want)
			if want != "is silent" { // The controller waits for that one.
				testbed.WantError(t, c.Recheck(move), want)
			}
		})
	}
}

func TestAVolumeThatIsReboundDuringItsCopyDoesNotCutOver(t *testing.T) {
	c := newCluster(t, 0, 100)
	c.claim("data", 10)
	move := moveOf("b", "")
	move.Status = c.want(move, "data b/fast")
	testbed.Check(t, c.Recheck(move))
	c.Persistent["second"] = c.Persistent["data"].DeepCopy()
	testbed.WantError(t, c.Recheck(move), "another claim or PersistentVolume")
}

func TestAnEvacuationCountsWhatItsEarlierMovesTake(t *testing.T) {
	const apart = `affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: rack, labelSelector: {matchLabels: {app: db}}}]}}`
	c := newCluster(t, 0, 35, 25)
	c.claim("large", 30)
	c.claim("small", 20)
	c.claim("scratch", 90).OwnerReferences = []metav1.OwnerReference{{Kind: "Pod", Controller: new(true)}}
	c.snapshot("old", "gone", 5)
	all := func() (got []string, err error) {
		moves, err := c.PlanAll(slices.Collect(maps.Values(c.Volumes)), v1alpha1.VolumeMoveSpec{})
		for _, move := range moves {
			got = append(got, places(move.Status)...)
		}
		return got, err
	}
	got, err := all()
	testbed.Check(t, err)
	testbed.WantEqual(t, "the moves", got, []string{"large b/fast", "small c/fast", "old b/fast"})

	c.Nodes["b"].Labels["rack"], c.Nodes["c"].Labels["rack"] = "one", "one"
	c.pod("first", "a", apart, "large")
	c.pod("second", "a", apart, "small")
	_, err = all()
	testbed.WantError(t, err, "anti-affinity keeps it away from pod shop/first")
}
