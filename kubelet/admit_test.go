package kubelet

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/workload"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/eviction"
	"berth.io/berth/kubelet/internal/testbed/stubnode"
	"berth.io/berth/kubelet/internal/worker"
)

const admitted = "Admitted"

// admission returns the status that a joined node with no cgroups gives the pod. It sets nothing of the pod up.
func admission(t *testing.T, pod *corev1.Pod) corev1.PodStatus {
	n := stubnode.New(t)
	n.Allocatable = corev1.ResourceList{"cpu": resource.MustParse("2"), "memory": resource.MustParse("2Gi"), "pods": resource.MustParse("1")}
	n.Stub.Intercept(func(request any) (any, error) {
		if _, ok := request.(*runtimeapi.StatusRequest); ok {
			return &runtimeapi.StatusResponse{}, nil
		}
		return nil, nil
	})
	k := &Kubelet{node: n.Node, membership: new(membership), life: t.Context()}
	k.pressure = eviction.New(eviction.Config{}, evictionNode{k})
	n.Admit = func(w *worker.Worker) error {
		if err := k.admit(w); err != nil {
			return err
		}
		return worker.Postpone(admitted, errors.New("its host paths are not the test's to make"))
	}
	return n.Start(pod).Await(func(s corev1.PodStatus) bool { return s.Reason != "" })
}

// fromAPIServer returns a workload's pod with what an API server adds to every pod.
func fromAPIServer(t *testing.T, object manifest.Object) *corev1.Pod {
	pod := workload.Full(object).Pods[0]
	pod.UID, pod.ResourceVersion = "p", "1"
	added := stubnode.Pod(t, "p", `priority: 2000001000, preemptionPolicy: PreemptLowerPriority, volumes: [{name: kube-api-access, projected: {sources: [
		{serviceAccountToken: {path: token, expirationSeconds: 3607}}, {configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}},
		{downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}}]}}]`).Spec
	pod.Spec.Priority, pod.Spec.PreemptionPolicy = added.Priority, added.PreemptionPolicy
	pod.Spec.Volumes = append(pod.Spec.Volumes, added.Volumes...)
	return pod
}

func TestAJoinedNodeRefusesNoneOfTheUsualAddOns(t *testing.T) {
	for _, file := range []string{"cilium.yaml", "calico.yaml", "nvidia.yaml", "log-shipper.yaml"} {
		text, err := os.ReadFile(filepath.Join("testdata", "addons", file))
		testbed.Check(t, err)
		set, err := manifest.Parse(file, text)
		testbed.Check(t, err)
		for _, d := range set.Documents {
			t.Run(file+"/"+d.Object.GetName(), func(t *testing.T) {
				pod, spec := fromAPIServer(t, d.Object), field.NewPath("spec")
				// That is all that a node with cgroups asks of a pod's fields.
				testbed.Check(t, podspec.UnsupportedInCluster(&pod.Spec, spec).ToAggregate())
				if ptr.Deref(pod.Spec.ShareProcessNamespace, false) {
					testbed.WantEqual(t, "the reason without cgroups", admission(t, pod.DeepCopy()).Reason, "UnsupportedField")
					pod.Spec.ShareProcessNamespace = nil
				}
				if s := admission(t, pod); s.Reason != admitted {
					t.Errorf("the pod is %s (%s): %s", s.Phase, s.Reason, s.Message)
				}
			})
		}
	}
}

func TestAPodThatDoesNotFitFailsOnlyIfItsReplacementMayGoElsewhere(t *testing.T) {
	scheduled := []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionTrue}}
	for _, c := range []struct {
		owner      string
		conditions []corev1.PodCondition
		want       corev1.PodPhase
	}{
		{"ReplicaSet", scheduled, corev1.PodFailed}, {"Job", nil, corev1.PodFailed},
		{"ReplicaSet", nil, corev1.PodPending}, {"DaemonSet", scheduled, corev1.PodPending},
	} {
		pod := stubnode.Pod(t, "p", "containers: [{name: c, resources: {requests: {cpu: 3}}}]")
		pod.ResourceVersion, pod.Status.Conditions = "1", c.conditions
		pod.OwnerReferences = []metav1.OwnerReference{{Kind: c.owner, Controller: new(true)}}
		if s := admission(t, pod); s.Phase != c.want || s.Reason != "OutOfcpu" {
			t.Errorf("%+v: the pod is %s (%s)", c, s.Phase, s.Reason)
		}
	}
}
