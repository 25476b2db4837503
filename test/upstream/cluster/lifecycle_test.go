package cluster_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/test/upstream/controlplane"
)

// sidecar runs one of upstream's programs as the controller's pod does, until the scene ends.
func (s *scene) sidecar(name string, flags ...string) *controlplane.Process {
	process := controlplane.Launch(s.T, "tools/"+name, append(flags, "--retry-interval-max=2s", "--kube-api-qps=200", "--kube-api-burst=400",
		"--kubeconfig="+controlplane.Kubeconfig(s.T, s.token("berth-controller", nil)))...)
	s.Cleanup(func() {
		if s.Failed() {
			s.Logf("%s:\n%s", name, process.Log())
		}
	})
	return process
}

func (s *scene) resize(claim, size string) {
	patch := fmt.Sprintf(`{"spec": {"resources": {"requests": {"storage": %q}}}}`, size)
	must(s.admin.CoreV1().PersistentVolumeClaims(s.name).Patch(s.ctx, claim, types.MergePatchType, []byte(patch), metav1.PatchOptions{}))
}

func aClaimGrowsWithinItsPool(s *scene) {
	s.sidecar("csi-resizer", "--csi-address="+s.leader.socket, "--handle-volume-inuse-error=false")
	s.filePool("600Mi", s.a)
	s.class("growing", func(class *storagev1.StorageClass) {
		class.Parameters[placement.FSTypeParameter], class.AllowVolumeExpansion = placement.XFS, new(true)
	})
	s.claim("data", "300Mi", ofClass("growing"), marked(s.a))
	v := s.bound("data").write("precious")
	v.use(func(file *os.File) {
		s.resize("data", "500Mi")
		s.eventually(func() error {
			if status := must(s.api.Claims.In(s.name).Get(s.ctx, "data")).Status; status.Capacity.Storage().String() != "500Mi" {
				return fmt.Errorf("the claim's status is %+v", status)
			}
			return nil
		})
		s.check(unix.Fallocate(int(file.Fd()), 0, 0, 350<<20))
	})
	s.resize("data", "700Mi")
	s.awaitEvent("data", "which has 100Mi free")
	if v.wantData("precious"); v.object().Status.Size.String() != "500Mi" {
		s.Errorf("the Volume's status is %+v", v.object().Status)
	}
}

func (s *scene) awaitClaimStatus(claim string, accept func(corev1.PersistentVolumeClaimStatus) bool) {
	s.Helper()
	s.eventually(func() error {
		if status := must(s.api.Claims.In(s.name).Get(s.ctx, claim)).Status; !accept(status) {
			return fmt.Errorf("the claim's status is %+v", status)
		}
		return nil
	})
}

// The first growth gets the calls of upstream's kubelet, and the second those of berth's. Neither writes to the claim.
func aDeferredGrowthEndsWithTheClaimsNewSize(s *scene) {
	s.a.stop(s.T)
	cmd := s.a.agentCommand()
	cmd.Path, cmd.Args = must(exec.LookPath("setpriv")), append([]string{"setpriv", "--bounding-set=-sys_resource"}, cmd.Args...)
	s.a.agent = controlplane.Run(s.root, cmd)
	s.a.awaitReady(s.T, true)
	s.sidecar("csi-resizer", "--csi-address="+s.leader.socket, "--handle-volume-inuse-error=false")
	s.filePool("200Mi", s.a)
	s.class("deferring", func(class *storagev1.StorageClass) { class.AllowVolumeExpansion = new(true) })
	s.claim("data", "32Mi", ofClass("deferring"), marked(s.a))
	v := s.bound("data").write("precious")
	for i, size := range []int64{64 << 20, 128 << 20} {
		expand := func(want codes.Code) {
			request := &spec.NodeExpandVolumeRequest{VolumeId: v.handle, VolumePath: filepath.Join(s.a.dir, "target"), CapacityRange: &spec.CapacityRange{RequiredBytes: size}}
			if i == 0 && status.Code(second(s.a.NodeExpandVolume(s.ctx, request))) != want {
				s.Errorf("NodeExpandVolume does not answer %s", want)
			}
		}
		v.use(func(*os.File) {
			s.resize("data", fmt.Sprint(size))
			s.awaitClaimStatus("data", func(status corev1.PersistentVolumeClaimStatus) bool {
				return status.AllocatedResourceStatuses[corev1.ResourceStorage] == corev1.PersistentVolumeClaimNodeResizePending && status.Capacity.Storage().Value() < size
			})
			expand(codes.FailedPrecondition)
			s.wantOutput("check", 1, "claim "+s.name+"/data its filesystem grows", "restart its pods")
		})
		v.use(func(file *os.File) {
			expand(codes.OK)
			s.awaitClaimStatus("data", func(status corev1.PersistentVolumeClaimStatus) bool {
				return status.Capacity.Storage().Value() == size && len(status.AllocatedResourceStatuses) == 0 && !hasAll(fmt.Sprint(status.Conditions), "Resiz")
			})
			s.check(unix.Fallocate(int(file.Fd()), 0, 0, size*6/10))
		})
	}
	v.wantData("precious")
	s.wantOutput("check", 0, "agree")
	s.a.stop(s.T)
	s.a.start(s.T)
}

func copying(group, kind, name string) claimEdit {
	return func(claim *corev1.PersistentVolumeClaim) {
		if claim.Spec.DataSource = (&corev1.TypedLocalObjectReference{Kind: kind, Name: name}); group != "" {
			claim.Spec.DataSource.APIGroup = &group
		}
	}
}

func restoresAndClonesLandWhereTheirPodsRun(s *scene) {
	s.startSnapshots()
	s.filePool("200Mi", s.a, s.b)
	s.claim("source", "16Mi", marked(s.b))
	source := s.bound("source").write("monday")
	s.snapshot("nightly", "source")
	s.taken("nightly")
	source.write("friday")
	s.wantOutput("volumes", 0, s.name+"/nightly "+s.name+" 16Mi", "ext4-snapshot")

	// The copies, and a claim beside them, are for another node than their source's.
	s.claim("restored", "32Mi", marked(s.a), copying(placement.SnapshotGroup, "VolumeSnapshot", "nightly"))
	s.claim("clone", "16Mi", copying("", "PersistentVolumeClaim", "source"))
	s.claim("plain", "16Mi")
	pod := s.podTemplate("user", "plain", "clone")
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{
		Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: "In", Values: []string{s.a.name}}}},
	}}}}
	must(s.api.Pods.Create(s.ctx, pod))
	s.bound("restored").wantData("monday")
	s.bound("clone").wantData("friday")
	for _, claim := range []string{"restored", "clone", "plain"} {
		if n := s.bound(claim).node; n != s.a || s.nodeOf("user") != s.a {
			s.Errorf("claim %s is on %s", claim, n.name)
		}
	}
	s.deleteSnapshot("nightly")
	s.eventually(func() error { return s.hasVolumes(4) })
}
