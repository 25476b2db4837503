package cluster_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

func aClaimDeletedWhileItsVolumeIsMadeLeavesNone(s *scene) {
	s.filePool("16Mi", s.a)
	s.dieAt(s.a, failpoint.CreateMade)
	claim := s.claim("data", "16Mi", marked(s.a))
	s.a.agent.Wait()
	s.check(s.hasVolumes(1))
	// The provisioner forgets its call, so nothing but the controller is left to tidy up.
	s.leader.stop(s.T)
	s.check(s.api.Claims.Delete(s.ctx, claim))
	s.leader = s.startReplica()
	s.a.start(s.T)
	s.eventually(func() error { return s.hasVolumes(0) })
	if left := must(filepath.Glob(filepath.Join(s.a.dir, s.name, "pvc-*"))); len(left) > 0 {
		s.Errorf("%v is left", left)
	}
}

// dieAt restarts a node's agent so that it is killed at that point.
func (s *scene) dieAt(n *node, point failpoint.Point) {
	n.stop(s.T)
	cmd := n.agentCommand()
	cmd.Env = append(cmd.Env, failpoint.Variable+"="+string(point))
	n.agent = controlplane.Run(s.root, cmd)
	n.awaitReady(s.T, true)
}

func anAgentKilledMidwayFinishesTheJob(s *scene) {
	s.filePool("32Mi", s.b)
	s.dieAt(s.b, failpoint.CreateReserved)
	s.claim("data", "16Mi")
	s.claim("wal", "16Mi")
	pod := s.pod("db", "data", "wal")
	s.b.agent.Wait()
	s.b.start(s.T)
	s.nodeOf("db")
	wal := s.bound("wal").write("log")

	s.dieAt(s.b, failpoint.DeleteRecorded)
	s.check(s.api.Pods.Delete(s.ctx, pod))
	s.check(s.api.Claims.Delete(s.ctx, must(s.api.Claims.In(s.name).Get(s.ctx, "data"))))
	s.b.agent.Wait()
	s.b.start(s.T)
	s.eventually(func() error { return s.hasVolumes(1) })
	wal.wantData("log")
}

func aSilentNodeGetsNoVolumesUntilItIsHeardAgain(s *scene) {
	s.filePool("48Mi", s.c)
	s.class("now", func(class *storagev1.StorageClass) { class.VolumeBindingMode = new(storagev1.VolumeBindingImmediate) })
	old := s.claim("old", "16Mi", marked(s.c))
	s.claim("kept", "16Mi", marked(s.c))
	s.bound("old")
	kept := s.bound("kept").write("kept")
	s.c.stop(s.T)
	s.c.start(s.T, "--silence=2s")
	s.eventually(func() error {
		if lease := must(s.api.Leases.In(installation).Get(s.ctx, "agent.node-c")); *lease.Spec.LeaseDurationSeconds != 2 {
			return fmt.Errorf("the Lease is %+v", lease.Spec)
		}
		return nil
	})

	s.c.cable.cut(true)
	s.c.awaitReady(s.T, false)
	s.awaitCapacity(map[string]string{s.c.id: "0"})
	s.check(s.api.Claims.Delete(s.ctx, old))
	s.claim("new", "16Mi", ofClass("now"))
	s.pod("db", "new")
	s.awaitEvent("db", "None of 3 nodes has it")
	s.wantOutput("why db -n "+s.name, 0, "node-c - - the node's berth agent has been silent")
	s.check(s.hasVolumes(2))
	kept.wantData("kept")

	s.c.cable.cut(false)
	s.bound("new")
	s.eventually(func() error { return s.hasVolumes(2) })
	s.c.stop(s.T)
	s.c.start(s.T)
}

func (s *scene) reimage(n *node) {
	n.stop(s.T)
	s.check(os.RemoveAll(filepath.Join(n.dir, "root")))
}

func aVolumeThatWasReadyIsNeverMadeAgainEmpty(s *scene) {
	s.filePool("16Mi", s.a)
	s.claim("data", "16Mi", marked(s.a))
	v := s.bound("data").write("precious")
	s.reimage(s.a)
	pool := filepath.Join(s.a.dir, s.name)
	s.check(os.Rename(pool, pool+".away"))
	// A restore from a backup brings back the spec alone.
	object := v.object()
	s.check(s.api.Volumes.Delete(s.ctx, object))
	must(s.api.Volumes.Create(s.ctx, &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: object.Name}, Spec: object.Spec}))
	s.a.start(s.T)
	v.awaitPhase(v1alpha1.VolumeLost)

	s.a.stop(s.T)
	if made := must(filepath.Glob(filepath.Join(pool, v.handle+".*"))); len(made) > 0 {
		s.Errorf("%v was made again", made)
	}
	s.check(os.RemoveAll(pool))
	s.check(os.Rename(pool+".away", pool))
	s.a.start(s.T)
	v.awaitPhase(v1alpha1.VolumeReady)
	v.wantData("precious")
}

func aReimagedNodeGetsEveryVolumeBack(s *scene) {
	disk := s.plug(s.b)
	s.filePool("16Mi", s.b)
	s.wholePool("reimaged", s.b)
	s.claim("file", "16Mi", marked(s.b))
	s.claim("disk", "16Mi", marked(s.b), ofClass("reimaged"), raw)
	file, whole := s.bound("file").write("in a file"), s.bound("disk").write("on a disk that looks blank")
	s.reimage(s.b)
	s.b.start(s.T)
	if holder := s.awaitDisk(s.b, disk, "Held").Volume; holder != whole.handle {
		s.Errorf("the disk is held by %q", holder)
	}
	file.wantData("in a file")
	whole.wantData("on a disk that looks blank")
}

func aReplacementNodeInheritsAnID(s *scene) {
	s.filePool("32Mi", s.c)
	old := s.claim("old", "16Mi", marked(s.c))
	v := s.bound("old").write("inherited")
	replace := func(name string) {
		s.reimage(s.c)
		s.c.unregister(s.T)
		s.c.name = name
		s.c.register(s.T)
		s.c.start(s.T)
	}
	replace("node-d")
	defer replace("node-c")
	s.claim("new", "16Mi")
	pod := s.pod("db", "old", "new")
	s.nodeOf("db")
	v.wantData("inherited")
	s.check(s.api.Pods.Delete(s.ctx, pod))
	s.check(s.api.Claims.Delete(s.ctx, old))
	s.eventually(func() error { return s.hasVolumes(1) })
}

func dataOutlivesTheChartTheCRDsAndTheNode(s *scene) {
	disk := s.plug(s.a)
	s.filePool("16Mi", s.a)
	s.wholePool("outlives", s.a)
	s.claim("file", "16Mi", marked(s.a))
	s.claim("disk", "16Mi", marked(s.a), ofClass("outlives"), raw)
	file, whole := s.bound("file").write("in a file"), s.bound("disk").write("on a disk")
	object := file.object()

	const crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/"
	// The agents are still at work when their objects go.
	files := must(filepath.Glob(filepath.Join(testbed.Checkout(), "charts/berth/templates/crds/*")))
	for _, file := range files {
		crd := crds + strings.TrimSuffix(strings.TrimPrefix(filepath.Base(file), "berth.io_"), ".yaml") + ".berth.io"
		s.check(s.admin.RESTClient().Delete().AbsPath(crd).Do(s.ctx).Error())
		s.eventually(func() error {
			if s.admin.RESTClient().Get().AbsPath(crd).Do(s.ctx).Error() == nil {
				return fmt.Errorf("%s is still there", crd)
			}
			return nil
		})
	}
	s.a.unregister(s.T)
	file.wantData("in a file")
	// Helm cannot upgrade a release whose Pool is of an unknown kind.
	for _, crd := range files {
		s.check(s.admin.RESTClient().Post().AbsPath(crds).SetHeader("Content-Type", "application/yaml").Body(must(os.ReadFile(crd))).Do(s.ctx).Error())
	}
	s.eventually(func() error { return second(s.api.Pools.List(s.ctx)) })
	s.install(s.T)
	s.leader.stop(s.T)
	for _, n := range s.nodes {
		n.stop(s.T)
	}
	// A backup brings one Volume back, and a repair the other.
	s.eventually(func() error {
		return second(s.api.Volumes.Create(s.ctx, &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: object.Name}, Spec: object.Spec}))
	})
	s.helm(s.T, "uninstall", "berth")
	s.check(s.hasVolumes(1))

	s.install(s.T)
	s.leader = s.startReplica()
	for _, n := range s.nodes {
		if n != s.a {
			n.unregister(s.T)
		}
		n.register(s.T)
		n.start(s.T)
	}
	s.awaitDisk(s.a, disk, "Held")
	s.wantOutput("check --repair", 0, whole.handle+": made its Volume again")
	whole.awaitPhase(v1alpha1.VolumeReady)
	file.awaitPhase(v1alpha1.VolumeReady)
	file.wantData("in a file")
	whole.wantData("on a disk")
}
