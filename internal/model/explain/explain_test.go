package explain_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/explain"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// cluster has two nodes with 136Gi each. On a, 40Gi is reserved; b has an idle disk, and holds the claim "old".
func cluster() explain.Cluster {
	old := &v1alpha1.Volume{Spec: v1alpha1.VolumeSpec{Node: "b", Pool: "fast", Bytes: 126 * units.Gi, ClaimName: "old", Published: true}}
	reserved := &v1alpha1.Volume{Spec: v1alpha1.VolumeSpec{Node: "a", Pool: "fast", Bytes: 40 * units.Gi, ClaimName: "db-1"}}
	return explain.Cluster{
		Nodes: func() []*corev1.Node {
			return []*corev1.Node{{ObjectMeta: metav1.ObjectMeta{Name: "b"}}, {ObjectMeta: metav1.ObjectMeta{Name: "a", Labels: map[string]string{"rack": "1"}}}}
		},
		Storage: func(id string) *v1alpha1.NodeStorage {
			storage := &v1alpha1.NodeStorage{}
			storage.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue}}
			nodecapacity.Publish(&storage.Status, placement.Node{Pools: []placement.Pool{{Name: "fast", Kind: placement.File, QuotaBytes: 136 * units.Gi, FilesystemBytes: units.Ti}}}, nil)
			if id == "b" {
				storage.Status.Disks = []v1alpha1.DiskStatus{{Path: "/dev/sdb", SizeBytes: 931 * units.Gi, State: "Unselected"}}
			}
			return storage
		},
		VolumesOn: func(id string) []*v1alpha1.Volume {
			return map[string][]*v1alpha1.Volume{"a": {reserved}, "b": {old}}[id]
		},
		Volume: func(name string) *v1alpha1.Volume { return map[string]*v1alpha1.Volume{"pv": old}[name] },
		Claim: func(key string) *corev1.PersistentVolumeClaim {
			size := map[string]string{"/data": "100Gi", "/wal": "20Gi", "/old": "1Gi"}[key]
			if size == "" {
				return nil
			}
			claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: key[1:]}}
			claim.Spec.StorageClassName, claim.Spec.VolumeName = new("fast"), map[string]string{"/old": "pv"}[key]
			claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
			return claim
		},
		Class: func(string) *storagev1.StorageClass {
			return &storagev1.StorageClass{Provisioner: v1alpha1.CSIDriverName, Parameters: map[string]string{"pool": "fast"}}
		},
	}
}

func TestTheBriefNamesTheNearestMissAndWhatWouldHelp(t *testing.T) {
	for _, c := range []struct {
		claims   []string
		selector map[string]string
		blocked  bool
		want     string
	}{
		{nil, nil, false, "db needs nothing of berth's."},
		{[]string{"absent"}, nil, false, `db cannot get its storage: claim "absent" does not exist.`},
		{[]string{"wal"}, nil, false, `db needs 20Gi of pool "fast" (wal 20Gi). 1 of 2 nodes has it.`},
		{[]string{"wal"}, map[string]string{"rack": "2"}, false, `db needs 20Gi of pool "fast" (wal 20Gi). None of 2 nodes has it.`},
		{[]string{"data", "wal"}, nil, true, `db needs 120Gi of pool "fast" (data 100Gi, wal 20Gi). None of 2 nodes has it. ` +
			`On a: needs 120Gi of pool "fast" (data 100Gi, wal 20Gi), which has 96Gi free: 24Gi (25769803776 bytes) missing; 40Gi is reserved for db-1.`},
		{[]string{"old", "wal"}, nil, true, `db needs 20Gi of pool "fast" (wal 20Gi) and the volume of claim old on b. None of 2 nodes has it. ` +
			`On b: needs 20Gi of pool "fast" (wal 20Gi), which has 10Gi free: 10Gi (10737418240 bytes) missing; /dev/sdb (931Gi) looks idle, and no Pool selects it.`},
	} {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "db"}, Spec: corev1.PodSpec{NodeSelector: c.selector}}
		for _, claim := range c.claims {
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
				VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}},
			})
		}
		if report := explain.Pod(pod, cluster()); report.Brief() != c.want || report.Blocked != c.blocked {
			t.Errorf("%v: blocked is %t, with\n%s\nwant %t, with\n%s", c.claims, report.Blocked, report.Brief(), c.blocked, c.want)
		}
	}
}
