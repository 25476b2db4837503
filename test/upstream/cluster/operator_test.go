package cluster_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/testbed"
)

func listingsSpanTheCluster(s *scene) {
	held, spare := s.plug(s.a), s.plug(s.b)
	s.wholePool(s.name, s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	v := s.bound("data")
	s.pod("db", "data")
	s.nodeOf("db")
	s.awaitDisk(s.a, held, "Held")
	s.wantOutput("disks", 0, "node-a "+held.Path+" 32Mi Held "+s.name, "node-b "+spare.Path+" 32Mi Pooled "+s.name)
	s.wantOutput("disks -o json --node node-a "+held.Path, 0, `"node": "node-a"`, `"volume": "`+v.handle)
	s.wantOutput("disks --node node-c "+held.Path, 2, held.Path)
	s.wantOutput("volumes", 0, s.name+"/data "+s.name+" 32Mi - ext4 Ready "+v.handle+" node-a")
	s.wantOutput("who", 0, "node-a "+s.name+" db claim/data "+held.Path)
	s.wantOutput("why db -n "+s.name, 0, "db has been given node node-a")

	plugin := filepath.Join(s.TempDir(), "kubectl-berth")
	s.check(os.Symlink(testbed.Built(s.T, "berth"), plugin))
	cmd := exec.Command(plugin, "volumes")
	cmd.Env = []string{"KUBECONFIG=" + s.kubeconfig}
	if out, status := run(cmd); status != 0 || !hasAll(out, v.handle) {
		s.Errorf("kubectl berth volumes ended with %d:\n%s", status, out)
	}
	for resource, cells := range map[string][]string{
		"volumes": {`"node-a"`, `"32Mi"`, `"Ready"`, `"data"`}, "nodestorages": {`"True"`, s.name + `: 1 disk"`}, "pools": {`"/nowhere"`},
	} {
		table := must(s.admin.RESTClient().Get().AbsPath("/apis/berth.io/v1alpha1", resource).Param("includeObject", "None").
			SetHeader("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io").DoRaw(s.ctx))
		if !hasAll(string(table), cells...) {
			s.Errorf("kubectl get %s would show %s, want %q", resource, table, cells)
		}
	}
}

func holds(d *testbed.Disk, text string) bool {
	return bytes.Contains(must(os.ReadFile(d.File)), []byte(text))
}

func aDiskIsWipedOnlyOnRequest(s *scene) {
	disk := s.plug(s.a)
	device := must(os.OpenFile(disk.Path, os.O_WRONLY|os.O_SYNC, 0))
	must(device.WriteString("someone's"))
	s.check(device.Close())
	s.wholePool(s.name, s.a)
	id := s.awaitDisk(s.a, disk, "Foreign").ID

	// A request that was restored from a backup has another object's UID.
	s.eventually(func() error {
		storage := s.a.storage(s.T)
		storage.Spec.Wipes = []v1alpha1.WipeRequest{{ID: "restored", Disk: id, StorageUID: "another"}}
		return second(s.api.NodeStorages.Update(s.ctx, storage))
	})
	s.eventually(func() error {
		if answers := s.a.storage(s.T).Status.Wipes; len(answers) != 1 || answers[0].State != v1alpha1.WipeFailed {
			return fmt.Errorf("the answers are %+v", answers)
		}
		return nil
	})
	s.wantOutput("disk wipe "+disk.Path+" --yes", 2, "--node")
	s.wantOutput("disk wipe "+id, 2, "destroys everything on "+disk.Path, "--yes")
	if !holds(disk, "someone's") {
		s.Fatal("the disk was wiped unasked")
	}
	s.wantOutput("disk wipe --yes "+id, 0, "wiped")
	s.awaitDisk(s.a, disk, "Pooled")
	s.claim("data", "16Mi", marked(s.a))
	v := s.bound("data").write("mine")
	s.wantOutput("disk wipe --yes "+id, 1, "held by volume")
	s.wantOutput("disk drain "+id, 1, "cannot be drained", "1 disk missing")
	v.wantData("mine")
}

// successorOn waits for the StatefulSet's pod to start again on that node.
func (s *scene) successorOn(n *node, old types.UID) {
	s.Helper()
	s.eventually(func() error {
		pod, err := s.admin.CoreV1().Pods(s.name).Get(s.ctx, "db-0", metav1.GetOptions{})
		if err == nil && (pod.UID == old || pod.Spec.NodeName != n.name) {
			return fmt.Errorf("db-0 is on %q: %+v", pod.Spec.NodeName, pod.Status.Conditions)
		}
		return err
	})
}

func aForgottenDiskIsSetAsideWhenItReturns(s *scene) {
	disk := s.plug(s.a)
	spare := s.plug(s.b)
	spare.Detach(s.T)
	s.wholePool(s.name, s.a, s.b)
	s.statefulSet(1, "16Mi")
	s.nodeOf("db-0")
	v, pod := s.bound("data-db-0").write("left behind"), must(s.api.Pods.In(s.name).Get(s.ctx, "db-0"))
	spare.Attach(s.T)
	disk.Detach(s.T)
	id := s.awaitDisk(s.a, disk, "Missing").ID

	s.wantOutput("forget disk "+id, 2, s.name+"/data-db-0 32Mi db-0 "+v.handle, "--yes")
	if v.object().Spec.Forgotten {
		s.Fatal("it was forgotten without --yes")
	}
	s.wantOutput("forget disk --yes "+id, 0, "forgotten")
	s.successorOn(s.b, pod.UID)
	v.awaitPhase(v1alpha1.VolumeSetAside)
	disk.Attach(s.T)
	if s.awaitDisk(s.a, disk, "SetAside"); !holds(disk, "left behind") {
		s.Error("the forgotten disk has lost its data")
	}
	s.wantOutput("disk wipe --yes "+id, 0, "wiped")
	s.check(s.api.Volumes.Delete(s.ctx, v.object()))
}

func aForgottenNodesPodsStartElsewhere(s *scene) {
	s.filePool("16Mi", s.a, s.b)
	s.statefulSet(1, "16Mi")
	dead, other := s.nodeOf("db-0"), s.a
	if dead == s.a {
		other = s.b
	}
	v, pod := s.bound("data-db-0").write("left behind"), must(s.api.Pods.In(s.name).Get(s.ctx, "db-0"))
	s.wantOutput("forget node --yes "+dead.id, 1, "is not dead")
	s.wantOutput("forget node --yes nobody", 2, "no such node")
	dead.stop(s.T)
	s.wantOutput("forget node --yes "+dead.id, 0, s.name+"/data-db-0", "forgotten")
	s.successorOn(other, pod.UID)
	s.eventually(func() error {
		if must(s.api.PersistentVolumes.Find(s.ctx, v.handle)) != nil {
			return fmt.Errorf("the PersistentVolume %s is still there", v.handle)
		}
		return nil
	})
	dead.start(s.T)
	v.awaitPhase(v1alpha1.VolumeSetAside)
	v.wantData("left behind")
	v.erase()
}
