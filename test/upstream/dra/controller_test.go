package dra_test

import (
	"fmt"
	"slices"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/dra"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
)

func (s *scene) configMap(name string, data map[string]string) {
	must(s.api.ConfigMaps.Create(s.ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: name}, Data: data}))
}

func aPodWithANodeNameGetsItsClaimFromTheController(s *scene) {
	s.configMap("settings", map[string]string{"devicePath": "/dev/xvda"})
	s.claim("first", largeDisk+with("configMap: {name: settings}"))
	first := s.pod("first", onTheNode)
	s.awaitPrepare(first, "")
	if node := s.edits(first)[0].DeviceNodes[0]; node.Path != "/dev/xvda" {
		s.Errorf("the disk is %+v", node)
	}

	const reason = `request "disk" needs 1 of class "disk.berth.io", and 0 that match are free; other claims have more`
	s.claim("second", largeDisk)
	second := s.pod("second", onTheNode)
	s.awaitEvent("second", reason)
	s.claim("third", largeDisk)
	third := s.pod("third")
	s.awaitOutput(reason, "why", "second", "-n", s.namespace)
	s.awaitOutput(reason, "why", "third", "-n", s.namespace)
	s.remove(third)

	s.remove(first)
	s.awaitPrepare(second, "")
	if claim := s.read("first"); claim.Status.Allocation != nil {
		s.Errorf("the first claim still has %+v", claim.Status)
	}
}

func byDefaultNoConfigMapIsRead(s *scene) {
	s.install()
	defer s.install("--set=dra.configMaps=true")
	s.configMap("settings", map[string]string{"devicePath": "/dev/xvda"})
	s.claim("allocated", anyDisk+with("configMap: {name: settings}"), immediate)
	s.awaitEvent("allocated", "set the chart's dra.configMaps to true")
	s.claim("scheduled", anyDisk+with("configMap: {name: settings}"))
	s.awaitPrepare(s.pod("scheduled"), "set the chart's dra.configMaps to true")
}

func badInputGivesAnEventAndHoldsNothing(s *scene) {
	s.configMap("keep", map[string]string{"afterUse": "Keep"})
	for name, bad := range map[string][2]string{
		"unknown": {anyDisk + with("colour: red"), `unknown field "colour"`},
		"escape":  {anyDisk + with("mountPath: /data/../../etc"), "must be an absolute path"},
		"foreign": {anyDisk + with("configMap: {name: keep, namespace: kube-system}"), "only its own namespace"},
		"keep":    {anyDisk + with("configMap: {name: keep}"), "only the Pool says"},
		"cel":     {strings.Replace(largeDisk, ".size", ".weight", 1), "no such key: weight"},
	} {
		s.claim(name, bad[0], immediate)
		if s.awaitEvent(name, bad[1]); s.read(name).Status.Allocation != nil || len(s.read(name).Finalizers) > 0 {
			s.Errorf("claim %s is %+v", name, s.read(name))
		}
	}
	// The scheduler reads no parameters, so the node refuses them.
	s.claim("late", anyDisk+with("configMap: {name: keep, namespace: kube-system}"))
	s.awaitPrepare(s.pod("late"), "only its own namespace")
	if who := s.berth("who", "-n", s.namespace, "--kubeconfig="+s.kubeconfig); strings.Contains(who, "resourceclaim/") {
		s.Errorf("a disk is held:\n%s", who)
	}
}

func theControllersMethodsWorkWithoutRun(s *scene) {
	s.controller.Stop()
	defer s.startController("")
	c := must(dra.New(s.kubeconfig))
	s.configMap("defaults", map[string]string{"fsType": "ext4", "mountPath": "/class", "readOnly": "true"})
	class := must(s.api.DeviceClasses.Get(s.ctx, v1alpha1.DiskClass))
	carrier := s.claim("carrier", anyDisk+with("configMap: {name: defaults, namespace: "+s.namespace+"}"))
	class.Spec.Config = []resourceapi.DeviceClassConfiguration{{DeviceConfiguration: carrier.Spec.Devices.Config[0].DeviceConfiguration}}
	claim, rival := s.claim("mine", largeDisk+with("mountPath: /claim")), s.claim("rival", largeDisk)

	both := []*dra.ClaimAllocation{{Claim: claim}, {Claim: rival}}
	s.check(c.UnsuitableNodes(s.ctx, nil, both[:1], []string{nodeName, "nowhere"}))
	if !slices.Equal(both[0].UnsuitableNodes, []string{"nowhere"}) {
		s.Errorf("alone, it finds %v", both[0].Reasons)
	}
	s.check(c.UnsuitableNodes(s.ctx, nil, both, []string{nodeName}))
	if !strings.Contains(both[1].Reasons[nodeName], "each alone would fit") {
		s.Errorf("together, they find %v", both[1].Reasons)
	}

	for range 2 {
		allocation := must(c.Allocate(s.ctx, claim, must(c.GetClaimParameters(s.ctx, claim)), class, must(c.GetClassParameters(s.ctx, class)), nodeName))
		pinned := string(allocation.Devices.Config[0].Opaque.Parameters.Raw)
		if allocation.Devices.Results[0].Device != nameOf(s.disks[4]) || !strings.Contains(pinned, `"/claim"`) || !strings.Contains(pinned, `"readOnly":true`) {
			s.Errorf("the allocation is %+v with %s", allocation.Devices.Results, pinned)
		}
	}
	if _, err := c.Allocate(s.ctx, rival, nil, nil, nil, ""); err == nil {
		s.Error("the disk was allocated twice")
	}
	s.check(c.Deallocate(s.ctx, claim))
	s.check(c.Deallocate(s.ctx, claim))
	must(c.Allocate(s.ctx, rival, nil, nil, nil, ""))
}

func aKilledControllerLeavesNoClaimStuck(s *scene) {
	s.controller.Stop()
	dieAt := func(point failpoint.Point) {
		s.startController(point)
		if status := s.controller.Wait(); status != -1 {
			s.Fatalf("the controller ended with %d", status)
		}
	}
	abandoned := s.claim("abandoned", anyDisk, immediate)
	dieAt(failpoint.AllocateMarked)
	s.check(s.api.ResourceClaims.Delete(s.ctx, abandoned))
	s.claim("marked", anyDisk, immediate)
	dieAt(failpoint.AllocateMarked)
	doomed := s.claim("doomed", anyDisk, immediate)
	dieAt(failpoint.AllocateRecorded)
	s.claim("late", anyDisk)
	pod := s.pod("late", onTheNode)
	s.startController(failpoint.DeallocateRecorded)
	s.awaitDistinct("marked", "doomed", "late")
	s.check(s.api.ResourceClaims.Delete(s.ctx, doomed))
	s.controller.Wait()
	s.startController("")
	s.awaitPrepare(pod, "")
	s.awaitDistinct("marked", "late")
}

func racingTheSchedulerAllocatesNoDiskTwice(s *scene) {
	names := []string{"scheduled-0", "scheduled-1", "bound-0", "bound-1", "both"}
	var pods []*corev1.Pod
	for _, name := range names[:4] {
		s.claim(name, anyDisk)
	}
	// The scheduler and the controller both go for this very claim.
	pods = append(pods, s.pod("both"))
	for i := range 2 {
		pods = append(pods, s.pod(fmt.Sprint("scheduled-", i)), s.pod(fmt.Sprint("bound-", i), onTheNode))
	}
	s.claim("both", anyDisk, immediate)
	s.awaitDistinct(names...)
	for _, pod := range pods {
		s.awaitPrepare(pod, "")
	}
	s.awaitDistinct(names...)
}

// misallocate does what a scheduler with a stale view does, to a pod of the claim's name.
func (s *scene) misallocate(name, device string, edits ...func(*corev1.Pod)) *corev1.Pod {
	pod := s.pod(name, append(edits, func(pod *corev1.Pod) { pod.Spec.SchedulerName = "stale" })...)
	claim := s.claim(name, anyDisk, func(claim *resourceapi.ResourceClaim) { claim.Finalizers = []string{resourceapi.Finalizer} })
	claim.Status.ReservedFor = []resourceapi.ResourceClaimConsumerReference{{Resource: "pods", Name: name, UID: pod.UID}}
	claim.Status.Allocation = new(resourceapi.AllocationResult)
	claim.Status.Allocation.Devices.Results = []resourceapi.DeviceRequestAllocationResult{{Request: "disk", Driver: v1alpha1.DRADriverName, Pool: nodeName, Device: device}}
	must(s.api.ResourceClaims.UpdateStatus(s.ctx, claim))
	s.check(s.admin.CoreV1().Pods(s.namespace).Bind(s.ctx, &corev1.Binding{ObjectMeta: metav1.ObjectMeta{Name: name}, Target: corev1.ObjectReference{Name: nodeName}}, metav1.CreateOptions{}))
	return pod
}

func aClaimThatLostItsDiskRecovers(s *scene) {
	conn := must(socket.GRPC(csi.Socket(s.kubeletDir())))
	defer conn.Close()
	volumes := spec.NewControllerClient(conn)
	create := func() error {
		return second(volumes.CreateVolume(s.ctx, &spec.CreateVolumeRequest{
			Name: "rival", Parameters: map[string]string{v1alpha1.PoolParameter: "odd"},
			VolumeCapabilities: []*spec.VolumeCapability{{
				AccessMode: &spec.VolumeCapability_AccessMode{Mode: spec.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
				AccessType: &spec.VolumeCapability_Block{Block: new(spec.VolumeCapability_BlockVolume)},
			}},
		}, grpc.WaitForReady(true)))
	}
	diskOf := func(pool string) string {
		return strings.Replace(anyDisk, "io}", `io, selectors: [{cel: {expression: 'device.attributes["dra.berth.io"].pool == "`+pool+`"'}}]}`, 1)
	}
	// A volume skips a disk that a claim has been allocated, and not yet taken.
	early := s.claim("early", diskOf("odd"), immediate)
	s.awaitOutput("a ResourceClaim has been allocated it", "disks", "-o", "json")
	if create() == nil {
		s.Fatal("a volume took the claim's disk")
	}
	s.check(s.api.ResourceClaims.Delete(s.ctx, early))
	s.eventually(create)

	s.claim("yielding", diskOf("raw"), immediate)
	s.awaitDistinct("yielding")
	contested := s.devicesOf("yielding")[0]
	s.misallocate("winning", contested)
	bare := s.misallocate("bare", nameOf(s.disks[0]))
	s.misallocate("owned", nameOf(s.disks[0]), func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: "owner", UID: "owner", Controller: new(true)}}
	})
	s.awaitEvent("bare", "went to another through CSI")
	s.awaitPrepare(bare, "")
	s.eventually(func() error {
		pod := must(s.api.Pods.In(s.namespace).Find(s.ctx, "owned"))
		return want(pod == nil, "the pod that a controller owns is %v", pod)
	})
	if s.awaitDistinct("winning", "yielding", "bare"); s.devicesOf("winning")[0] != contested {
		s.Error("the scheduler's claim yielded to the controller's")
	}
	must(volumes.DeleteVolume(s.ctx, &spec.DeleteVolumeRequest{VolumeId: "rival"}))
}
