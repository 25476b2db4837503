package adopt

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

// sample is a claim of 1Gi on a network volume of 2Gi, and nodes with 4Gi and 8Gi free.
func sample() (facts, Request) {
	storage := func(size string) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
	}
	f := facts{
		claim: &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "data", UID: "1", Finalizers: []string{claimProtection}},
			Spec:       corev1.PersistentVolumeClaimSpec{VolumeName: "old", Resources: corev1.VolumeResourceRequirements{Requests: storage("1Gi")}},
			Status:     corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound},
		},
		old: &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: "old"},
			Spec:       corev1.PersistentVolumeSpec{Capacity: storage("2Gi"), ClaimRef: &corev1.ObjectReference{UID: "1"}},
			Status:     corev1.PersistentVolumeStatus{Phase: corev1.VolumeBound},
		},
		class: &storagev1.StorageClass{
			ObjectMeta: metav1.ObjectMeta{Name: "fast"}, Provisioner: v1alpha1.CSIDriverName, Parameters: map[string]string{"pool": "ssd"},
			VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
		},
		storages: map[string]*v1alpha1.NodeStorage{},
	}
	for name, free := range map[string]int64{"small": 4 * units.Gi, "large": 8 * units.Gi} {
		s := &v1alpha1.NodeStorage{ObjectMeta: metav1.ObjectMeta{Name: name}}
		nodecapacity.SetReady(&s.Status, metav1.ConditionTrue, "Ready", "")
		nodecapacity.Publish(&s.Status, placement.Node{Pools: []placement.Pool{{Name: "ssd", Kind: placement.File, CapacityBytes: 8 * units.Gi, QuotaBytes: free, Filesystem: "one", FilesystemBytes: units.Ti}}}, nil)
		f.nodes, f.storages[name] = append(f.nodes, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"zone": name}}}), s
	}
	return f, Request{Namespace: "shop", Claim: "data", Class: "fast"}
}

func TestAPlanChoosesANodeAndASize(t *testing.T) {
	cordon := func(f *facts, _ *Request) {
		for _, node := range f.nodes {
			node.Spec.Unschedulable = node.Name == "large"
		}
	}
	for _, c := range []struct {
		want   string
		change func(*facts, *Request)
	}{
		{"large 2Gi", func(*facts, *Request) {}},
		{"small 2Gi", cordon},
		{"large 2Gi", func(f *facts, r *Request) { cordon(f, r); r.Node = "large" }},
		{"large 1Gi", func(_ *facts, r *Request) { r.Size = resource.MustParse("1Gi") }},
		{"small 2Gi", func(f *facts, _ *Request) {
			f.class.AllowedTopologies = []corev1.TopologySelectorTerm{{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: "zone", Values: []string{"small"}}}}}
		}},
		{"large 2064Mi", func(f *facts, _ *Request) {
			f.class.Parameters = map[string]string{"pool": "ssd", placement.EncryptedParameter: "true", placement.SecretNameParameter: "key", placement.SecretNamespaceParameter: "shop"}
		}},
	} {
		f, request := sample()
		c.change(&f, &request)
		record, err := f.plan(request)
		testbed.Check(t, err)
		testbed.WantEqual(t, "the plan", record.Node+" "+record.Size().String(), c.want)
	}
}

func TestAPlanIsRefused(t *testing.T) {
	for want, change := range map[string]func(*facts, *Request){
		"has no claim":     func(f *facts, _ *Request) { f.claim, f.old = nil, nil },
		"not bound":        func(f *facts, _ *Request) { f.old = nil },
		"nothing to copy":  func(f *facts, _ *Request) { f.old.Spec.ClaimRef.UID = "2" },
		"being deleted":    func(f *facts, _ *Request) { f.claim.DeletionTimestamp = new(metav1.Now()) },
		"belongs to a pod": func(f *facts, _ *Request) { f.claim.OwnerReferences = []metav1.OwnerReference{{Kind: "Pod"}} },
		"finalizer":        func(f *facts, _ *Request) { f.claim.Finalizers = []string{"example.com/keep"} },
		"another adoption": func(f *facts, _ *Request) { f.old.Annotations = map[string]string{recordAnnotation: "{}"} },
		"ReadWriteMany": func(f *facts, _ *Request) {
			f.claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
		},
		"no StorageClass":      func(f *facts, _ *Request) { f.class = nil },
		"WaitForFirstConsumer": func(f *facts, _ *Request) { f.class.VolumeBindingMode = nil },
		"temporary name":       func(f *facts, _ *Request) { f.class.Parameters[placement.SecretNameParameter] = "${pvc.name}" },
		"no node \"far\"":      func(_ *facts, r *Request) { r.Node = "far" },
		"no berth agent":       func(f *facts, _ *Request) { f.storages = nil },
		"at least 1Gi":         func(_ *facts, r *Request) { r.Size = resource.MustParse("1Mi") },
		"at least 2Gi": func(f *facts, r *Request) {
			f.claim.Spec.VolumeMode, r.Size = new(corev1.PersistentVolumeBlock), resource.MustParse("1Gi")
		},
	} {
		f, request := sample()
		change(&f, &request)
		_, err := f.plan(request)
		testbed.WantError(t, err, want)
	}
}

func TestTheNewClaimKeepsWhatIsNotAboutItsVolume(t *testing.T) {
	f, _ := sample()
	f.claim.OwnerReferences = []metav1.OwnerReference{{Kind: "StatefulSet", Name: "db"}}
	f.claim.Annotations = map[string]string{"note": "kept", "pv.kubernetes.io/bind-completed": "yes", selectedNode: "far", corev1.BetaStorageClassAnnotation: "old", nudgeAnnotation: "now"}
	testbed.WantEqual(t, "the metadata", successor(f.claim, "fast", resource.MustParse("1Gi")).ObjectMeta,
		metav1.ObjectMeta{Namespace: "shop", Name: "data", Annotations: map[string]string{"note": "kept"}, OwnerReferences: f.claim.OwnerReferences})
}

func TestOnlyAReceiptForTheNewVolumeIsSuccess(t *testing.T) {
	const good = `{"volume": "new", "files": 3, "bytes": 9}`
	for _, c := range []struct {
		status  int32
		message string
		success bool
	}{{0, good, true}, {1, good, false}, {0, "", false}, {0, "{}", false}, {0, `{"volume": "earlier"}`, false}} {
		ended := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: c.status, Message: c.message}}
		_, err := Record{}.outcome(&corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: container, State: ended}}}}, "new")
		if _, abandoned := errors.AsType[hopeless](err); abandoned == c.success || (err == nil) != c.success {
			t.Errorf("%+v gives %v", c, err)
		}
	}
}
