package cluster_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
)

func aStatefulSetKeepsItsDataOnThreeNodes(s *scene) {
	s.filePool("20Mi", s.nodes...)
	s.statefulSet(3, "17000000")
	for i := range 3 {
		pod := fmt.Sprint("db-", i)
		v := s.bound("data-" + pod).write(pod)
		if size := v.persistent.Spec.Capacity.Storage().String(); s.nodeOf(pod) != v.node || size != "17Mi" || v.object().Spec.FSType != "ext4" {
			s.Errorf("%s is on %s, with %s as %+v", pod, s.nodeOf(pod).name, size, v.object().Spec)
		}
		s.check(s.api.Pods.Delete(s.ctx, must(s.api.Pods.In(s.name).Get(s.ctx, pod))))
	}
	for i := range 3 {
		pod := fmt.Sprint("db-", i)
		v := s.bound("data-" + pod)
		if v.wantData(pod); s.nodeOf(pod) != v.node {
			s.Errorf("%s came back on %s, away from its volume", pod, s.nodeOf(pod).name)
		}
	}
	s.clear()
	for _, n := range s.nodes {
		if left := must(filepath.Glob(filepath.Join(n.dir, s.name, "pvc-*"))); len(left) > 0 {
			s.Errorf("deleting the claims left %v", left)
		}
	}
}

func aWholeDiskIsZeroedBetweenTenants(s *scene) {
	disk := s.plug(s.b)
	s.wholePool(s.name, s.nodes...)
	first, pod := s.claim("first", "1Mi", raw), s.pod("first", "first")
	v := s.bound("first").write("secret")
	if v.wantData("secret"); s.awaitDisk(s.b, disk, "Held").Volume != v.handle || v.persistent.Spec.Capacity.Storage().Value() != diskBytes {
		s.Errorf("the volume is %+v", v.object())
	}
	s.claim("second", "1Mi", raw)
	s.pod("second", "second")
	s.awaitEvent("second", "1 disk missing")
	s.check(s.api.Pods.Delete(s.ctx, pod))
	s.check(s.api.Claims.Delete(s.ctx, first))
	s.bound("second").wantData("\x00\x00\x00\x00\x00\x00")
}

func aClaimBindsAtOnceAndIsRetained(s *scene) {
	s.filePool("20Mi", s.a, s.c)
	s.class("at-once", func(class *storagev1.StorageClass) {
		class.VolumeBindingMode, class.ReclaimPolicy = new(storagev1.VolumeBindingImmediate), new(corev1.PersistentVolumeReclaimRetain)
	})
	claims := []*corev1.PersistentVolumeClaim{s.claim("one", "16Mi", ofClass("at-once")), s.claim("two", "16Mi", ofClass("at-once"))}
	one, two := s.bound("one").write("kept"), s.bound("two")
	if one.node == two.node {
		s.Errorf("both volumes are on %s", one.node.name)
	}
	claims = append(claims, s.claim("three", "16Mi", ofClass("at-once")))
	s.awaitEvent("three", "none of 3 nodes has space", "12Mi (12582912 bytes) missing")
	for _, claim := range claims {
		s.check(s.api.Claims.Delete(s.ctx, claim))
	}
	for _, v := range []volume{one, two} {
		s.check(s.api.PersistentVolumes.Delete(s.ctx, v.persistent))
	}
	s.eventually(func() error {
		if left := must(s.api.PersistentVolumes.List(s.ctx)); len(left) > 0 {
			return fmt.Errorf("%d PersistentVolumes are left", len(left))
		}
		return nil
	})
	if one.wantData("kept"); one.object().Spec.Erase {
		s.Error("a retained volume is being erased")
	}
	// Erasure waits for a volume that is still staged.
	controller := s.controllerClient(s.leader)
	one.use(func(*os.File) {
		if _, err := controller.DeleteVolume(s.ctx, &spec.DeleteVolumeRequest{VolumeId: one.handle}); status.Code(err) != codes.FailedPrecondition {
			s.Errorf("deleting a staged volume gives %v", err)
		}
	})
	must(controller.DeleteVolume(s.ctx, &spec.DeleteVolumeRequest{VolumeId: two.handle}))
}

func (s *scene) dial(r *replica) *grpc.ClientConn {
	conn := must(socket.GRPC(r.socket))
	s.Cleanup(func() { s.check(conn.Close()) })
	return conn
}

func (s *scene) controllerClient(r *replica) spec.ControllerClient {
	return spec.NewControllerClient(s.dial(r))
}

func anEphemeralVolumeGoesWithItsPod(s *scene) {
	s.filePool("400Mi", s.c)
	s.class("xfs", func(class *storagev1.StorageClass) { class.Parameters["csi.storage.k8s.io/fstype"] = "xfs" })
	pod := s.podTemplate("job")
	template := &corev1.PersistentVolumeClaimTemplate{Spec: s.claimTemplate("", "1Mi", ofClass("xfs")).Spec}
	pod.Spec.Volumes = []corev1.Volume{{Name: "scratch", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{VolumeClaimTemplate: template}}}}
	pod = must(s.api.Pods.Create(s.ctx, pod))
	s.nodeOf("job")
	s.bound("job-scratch").write("scratch").wantData("scratch")
	s.check(s.api.Pods.Delete(s.ctx, pod))
	s.eventually(func() error { return s.hasVolumes(0) })
}

func csiSanityPasses(s *scene) {
	s.filePool("1Gi", s.a)
	dial := func(path string) grpc.DialOption {
		return grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return socket.Dial(ctx, path) })
	}
	for _, access := range []string{"mount", "block"} {
		config := sanity.NewTestConfig()
		config.Address, config.ControllerAddress = "passthrough:///node", "passthrough:///controller"
		config.DialOptions = append(config.DialOptions, dial(csi.Socket(filepath.Join(s.a.dir, "kubelet"))))
		config.ControllerDialOptions = append(config.ControllerDialOptions, dial(s.leader.socket))
		config.TargetPath, config.StagingPath = filepath.Join(s.a.dir, "sanity-target"), filepath.Join(s.a.dir, "sanity-staging")
		config.TestVolumeSize, config.TestVolumeAccessType, config.IdempotentCount = 16<<20, access, 2
		config.TestVolumeExpandSize = 2 * config.TestVolumeSize
		config.TestVolumeParameters = map[string]string{"pool": s.name}
		ginkgo.Describe(access, func() { s.Cleanup(sanity.GinkgoTest(&config).Finalize) })
	}
	gomega.RegisterFailHandler(ginkgo.Fail)
	suite, reporter := ginkgo.GinkgoConfiguration()
	suite.RandomSeed, reporter.NoColor = 1, true
	ginkgo.RunSpecs(s.T, "csi-sanity", suite, reporter)
}

func badInputGivesAnEventThatNamesTheCause(s *scene) {
	s.filePool("20Mi", s.a, s.b)
	for name, parameter := range map[string][2]string{"no-pool": {"pool", "fsat"}, "parameter": {"colour", "red"}} {
		for suffix, mode := range map[string]storagev1.VolumeBindingMode{"": storagev1.VolumeBindingWaitForFirstConsumer, "-now": storagev1.VolumeBindingImmediate} {
			s.class(name+suffix, func(class *storagev1.StorageClass) {
				class.Parameters[parameter[0]], class.VolumeBindingMode = parameter[1], &mode
			})
			s.claim(name+suffix, "16Mi", ofClass(name+suffix))
		}
		s.pod(name+"-pod", name)
	}
	s.claim("many", "16Mi", func(claim *corev1.PersistentVolumeClaim) { claim.Spec.AccessModes[0] = corev1.ReadWriteMany })
	s.claim("large", "1Gi")
	s.pod("many-pod", "many")
	s.pod("large-pod", "large")
	for object, cause := range map[string]string{
		"no-pool-pod": `there is no pool "fsat"`, "no-pool-now": `there is no pool "fsat"`,
		"parameter-pod": `unknown parameter "colour"`, "parameter-now": `unknown parameter "colour"`,
		"many": "a volume lives on one node", "large-pod": "1004Mi (1052770304 bytes) missing",
	} {
		s.awaitEvent(object, cause)
	}
	s.wantOutput("why large-pod -n "+s.name, 0, fmt.Sprintf(`large-pod needs 1Gi of pool %q (large 1Gi). None of 3 nodes has it.`, s.name),
		"NODE FREE SHORT BY NOTE node-a 20Mi 1004Mi - node-b 20Mi 1004Mi - node-c - - there is no pool")
	s.wantOutput("why large-pod -o json -n "+s.name, 0, `"missingBytes": 1052770304`, `"blocked": true`)
	s.wantOutput("why many-pod -n "+s.name, 0, "ReadWriteMany is not supported")
	s.wantOutput("why nobody -n "+s.name, 2, `"nobody" not found`)
	s.check(s.hasVolumes(0))
}

func aRefusedPoolKeepsNoOtherOut(s *scene) {
	s.filePool("20Mi", s.a)
	twin, odd := fileSpec(s.name, "1Gi"), fileSpec("odd", "1Gi")
	twin.NodeSelector, odd.NodeSelector = selecting([]*node{s.a}), &metav1.LabelSelector{MatchLabels: map[string]string{"a b": "c"}}
	must(s.api.Pools.Create(s.ctx, &v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: "a-twin"}, Spec: twin}))
	must(s.api.Pools.Create(s.ctx, &v1alpha1.Pool{ObjectMeta: metav1.ObjectMeta{Name: "odd"}, Spec: odd}))
	s.pool("later", fileSpec("later", "20Mi"), s.a)
	s.eventually(func() error {
		status := s.a.storage(s.T).Status
		accepted := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionPoolsAccepted)
		if !hasAll(accepted.Message, `"a-twin"`, "belongs to Pool", `"odd": spec.nodeSelector`) || !strings.Contains(status.Summary, s.name+": 20Mi") {
			return fmt.Errorf("the status is %+v", status)
		}
		return nil
	})
}
