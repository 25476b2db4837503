package cluster_test

import (
	"fmt"
	"slices"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/controller"
)

func (s *scene) resizePool(size string) {
	pool := must(s.api.Pools.Get(s.ctx, s.name))
	pool.Spec.File.Size = new(resource.MustParse(size))
	must(s.api.Pools.Update(s.ctx, pool))
}

func aNodeWithCapacityForOneOfTwoClaimsGetsNeither(s *scene) {
	s.filePool("20Mi", s.a)
	s.claim("data", "16Mi")
	s.claim("wal", "16Mi")
	s.pod("db", "data", "wal")
	s.awaitEvent("data", "needs 32Mi", "12Mi (12582912 bytes) missing")
	s.check(s.hasVolumes(0))
	s.resizePool("32Mi")
	s.nodeOf("db")
	s.wantAdmittedTogether("data", "wal")
}

// The controller's view can be behind, so the ledger has the last word.
func anAgentAdmitsAGroupWholeOrNotAtAll(s *scene) {
	s.filePool("20Mi", s.a)
	// With no controller, refusals stay to be read.
	s.leader.stop(s.T)
	defer func() { s.leader = s.startReplica() }()
	for _, name := range []string{"data", "wal"} {
		must(s.api.Volumes.Create(s.ctx, &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VolumeSpec{
			Node: s.a.id, Pool: s.name, Bytes: 16 << 20, Group: &v1alpha1.VolumeGroup{ID: "db", Size: 2},
		}}))
	}
	for _, name := range []string{"data", "wal"} {
		v := volume{scene: s, handle: name}
		v.awaitPhase(v1alpha1.VolumeRefused)
		defer func() { s.check(s.api.Volumes.Delete(s.ctx, v.object())) }()
	}
	if out, _ := run(s.a.command("volumes", "-o", "json")); !hasAll(out, `"items": []`) {
		s.Errorf("the ledger holds %s", out)
	}
}

func halfAGroupIsAdmittedAfresh(s *scene) {
	s.filePool("32Mi", s.a)
	data := s.claim("data", "16Mi")
	s.claim("wal", "16Mi")
	// A controller died between the two writes.
	must(s.api.Volumes.Create(s.ctx, &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: "pvc-" + string(data.UID)}, Spec: v1alpha1.VolumeSpec{
		Node: s.a.id, Pool: s.name, Bytes: 16 << 20, FSType: "ext4", ClaimNamespace: s.name, ClaimName: "data", Group: &v1alpha1.VolumeGroup{ID: "torn", Size: 2},
	}}))
	s.pod("db", "data", "wal")
	s.wantAdmittedTogether("data", "wal")
}

func (s *scene) wantAdmittedTogether(one, other string) {
	s.Helper()
	if a, b := s.bound(one).object().Spec.Group, s.bound(other).object().Spec.Group; a == nil || b == nil || *a != *b {
		s.Errorf("the claims were admitted as %v and %v", a, b)
	}
}

func aClaimLeftUnmarkedFollowsItsVolume(s *scene) {
	s.filePool("32Mi", s.b)
	// Its scheduler dies after marking the first claim.
	pod := s.podTemplate("db", "data", "wal")
	pod.Spec.SchedulerName = "absent"
	must(s.api.Pods.Create(s.ctx, pod))
	s.claim("wal", "16Mi")
	s.claim("data", "16Mi", marked(s.b))
	s.bound("data")
	s.bound("wal")
}

func aSharedClaimIsChargedOnceAndItsPodReturnsToAFullNode(s *scene) {
	s.filePool("16Mi", s.c)
	s.claim("shared", "16Mi")
	s.pod("one", "shared")
	s.pod("two", "shared")
	s.nodeOf("one")
	s.nodeOf("two")
	s.awaitCapacity(map[string]string{s.c.id: "0"})
	s.pod("three", "shared")
	s.nodeOf("three")
	s.check(s.hasVolumes(1))
}

// awaitCapacity waits for the scene's class to have those sizes published, by node.
func (s *scene) awaitCapacity(want map[string]string) {
	s.Helper()
	s.eventually(func() error {
		got := map[string]string{}
		for _, c := range must(s.api.Capacities.List(s.ctx)) {
			if c.StorageClassName == s.name {
				got[c.NodeTopology.MatchLabels[v1alpha1.TopologyKey]] = c.MaximumVolumeSize.String()
			}
		}
		if fmt.Sprint(got) != fmt.Sprint(want) {
			return fmt.Errorf("the capacities are %v, want %v", got, want)
		}
		return nil
	})
}

func aBurstFillsTheClusterThroughAControllerCrash(s *scene) {
	const podsPerNode = 5
	s.filePool(fmt.Sprint(3*podsPerNode, "Mi"), s.nodes...)
	for i := range 3 * podsPerNode {
		data, wal := fmt.Sprint("data-", i), fmt.Sprint("wal-", i)
		s.claim(data, "2Mi", raw)
		s.claim(wal, "1Mi", raw)
		s.pod(fmt.Sprint("db-", i), data, wal)
	}
	s.eventually(func() error {
		if s.hasVolumes(0) == nil {
			return fmt.Errorf("the burst has not begun")
		}
		return nil
	})
	s.leader.provisioner.Kill()
	s.leader.controller.Kill()
	s.leader = s.startReplica()
	pods := map[*node]int{}
	for i := range 3 * podsPerNode {
		n := s.nodeOf(fmt.Sprint("db-", i))
		if pods[n]++; pods[n] > podsPerNode || s.bound(fmt.Sprint("data-", i)).node != n || s.bound(fmt.Sprint("wal-", i)).node != n {
			s.Errorf("db-%d is pod %d of %s, or is away from its volumes", i, pods[n], n.name)
		}
	}
	s.check(s.hasVolumes(2 * 3 * podsPerNode))
	s.awaitCapacity(map[string]string{s.a.id: "0", s.b.id: "0", s.c.id: "0"})
}

func aPoolThatGainsADiskTakesTheWaitingPod(s *scene) {
	disk := s.plug(s.c)
	disk.Detach(s.T)
	s.wholePool(s.name, s.nodes...)
	s.claim("data", "16Mi")
	s.pod("db", "data")
	s.awaitEvent("db", "it selects no disk on this node")
	disk.Attach(s.T)
	if n := s.nodeOf("db"); n != s.c {
		s.Errorf("the pod is on %s", n.name)
	}
	s.bound("data").write("found").wantData("found")
}

func aDiskSelectedOnTwoNodesIsLeftAlone(s *scene) {
	disk := s.plug(s.a, s.b)
	s.wholePool(s.name, s.a, s.b)
	s.awaitDisk(s.a, disk, "SetAside")
	s.awaitDisk(s.b, disk, "SetAside")
	s.claim("data", "16Mi")
	s.pod("db", "data")
	s.awaitEvent("db", "a Pool selects it on node node-b too")
	s.check(s.hasVolumes(0))
	pool := must(s.api.Pools.Get(s.ctx, s.name))
	pool.Spec.NodeSelector = selecting([]*node{s.b})
	must(s.api.Pools.Update(s.ctx, pool))
	if n := s.nodeOf("db"); n != s.b {
		s.Errorf("the pod is on %s", n.name)
	}
}

func aStandbyControllerTakesOver(s *scene) {
	s.filePool("16Mi", s.a)
	s.awaitCapacity(map[string]string{s.a.id: "16Mi"})
	holder := func() *string {
		return must(s.api.Leases.In(installation).Get(s.ctx, controller.LeaseName)).Spec.HolderIdentity
	}
	first, standby := *holder(), s.startReplica()
	probe := must(spec.NewIdentityClient(s.dial(standby)).Probe(s.ctx, &spec.ProbeRequest{}, grpc.WaitForReady(true)))
	if probe.GetReady() == nil || probe.GetReady().GetValue() || *holder() != first {
		s.Errorf("the standby answers %v, and %s leads", probe, *holder())
	}
	// A leader that finds another's name on the Lease must end.
	s.leader.provisioner.Kill()
	s.eventually(func() error {
		lease := must(s.api.Leases.In(installation).Get(s.ctx, controller.LeaseName))
		lease.Spec.HolderIdentity = new("a rival")
		return second(s.api.Leases.Update(s.ctx, lease))
	})
	if status := s.leader.controller.Wait(); status != 1 || !hasAll(s.leader.controller.Log(), "lost the lead") {
		s.Errorf("the deposed leader ended with %d:\n%s", status, s.leader.controller.Log())
	}
	s.check(s.api.Leases.Delete(s.ctx, must(s.api.Leases.In(installation).Get(s.ctx, controller.LeaseName))))
	s.leader = standby
	s.claim("data", "16Mi", marked(s.a))
	s.bound("data")
}

func capacityTrackingCanBeTurnedOff(s *scene) {
	s.filePool("16Mi", s.b)
	s.awaitCapacity(map[string]string{s.b.id: "16Mi"})
	s.install(s.T, "--set=capacityTracking=false")
	s.leader.stop(s.T)
	s.leader = s.startReplica("--capacity=false")
	s.awaitCapacity(nil)
	pod := s.podTemplate("db", "data")
	pod.Spec.NodeSelector = map[string]string{v1alpha1.TopologyKey: s.b.id}
	s.claim("data", "16Mi")
	must(s.api.Pods.Create(s.ctx, pod))
	s.nodeOf("db")
	if pools := must(s.api.Pools.List(s.ctx)); !slices.ContainsFunc(pools, func(p *v1alpha1.Pool) bool { return p.Name == "charted" }) {
		s.Error("the upgrade lost the chart's Pool")
	}
	s.install(s.T)
	s.leader.stop(s.T)
	s.leader = s.startReplica()
}
