package cluster_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/test/upstream/controlplane"
)

func (s *scene) awaitMetric(n *node, words ...string) {
	s.Helper()
	address := regexp.MustCompile(`address=(\S+)`).FindStringSubmatch(n.agent.Log())[1]
	s.eventually(func() error {
		reply, err := http.Get("http://" + address + "/metrics")
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		if page := string(must(io.ReadAll(reply.Body))); !hasAll(page, words...) {
			return fmt.Errorf("the metrics lack one of %q:\n%s", words, page)
		}
		return nil
	})
}

func aFailingOrMissingDiskIsReportedToItsClaimAndPod(s *scene) {
	s.a.stop(s.T)
	s.a.start(s.T, "--listen=127.0.0.1:0")
	disk := s.plug(s.a)
	s.wholePool(s.name, s.a)
	s.claim("data", "16Mi", raw)
	s.pod("db", "data")
	s.nodeOf("db")
	s.eventually(func() error {
		if s.awaitDisk(s.a, disk, "Held").Failing {
			return nil
		}
		disk.FailWrite(s.T, disk.Path)
		return errors.New("the disk is not failing")
	})
	stake := fmt.Sprintf("claim %s/data of pod db", s.name)
	s.awaitEvent("db", "on node node-a", "is failing", "I/O error", stake)
	s.awaitEvent("data", "is failing")
	s.awaitMetric(s.a, `berth_at_risk{cause="DiskFailing"`, fmt.Sprintf(`namespace=%q,persistentvolumeclaim="data",pod="db"`, s.name))
	s.wantOutput("check", 1, "on node node-a it is Held", "it is failing")

	disk.Detach(s.T)
	s.awaitEvent("db", "is not attached", stake)
	s.eventually(func() error {
		for _, event := range must(s.api.Events.In("default").Where("involvedObject.name", s.a.name).List(s.ctx)) {
			if event.Reason == "DiskMissing" && hasAll(event.Message, stake) {
				return nil
			}
		}
		return errors.New("the node has no event")
	})

	s.awaitDisk(s.a, disk, "Missing")
	s.wantOutput("check", 1, "on node node-a it is Missing")

	s.a.stop(s.T)
	s.check(os.Remove(filepath.Join(s.a.dir, "root", "storage", "failing.json")))
	disk.Attach(s.root)
	s.a.start(s.T)
}

func checkSaysWhatANodeFinds(s *scene) {
	s.filePool("16Mi", s.a)
	stray := filepath.Join(s.a.dir, s.name, "stray.img")
	s.check(os.WriteFile(stray, []byte("someone's"), 0o600))
	s.a.stop(s.T)
	s.a.start(s.T)
	s.eventually(func() error {
		if out, status := s.berth("check"); status != 1 || !hasAll(out, "on node node-a", "stray.img") {
			return fmt.Errorf("check ends with %d:\n%s", status, out)
		}
		return nil
	})
	s.check(os.Remove(stray))
	s.a.stop(s.T)
	s.a.start(s.T)
	s.wantOutput("check", 0, "agree")
}

// lose deletes a volume's objects as a damaged cluster loses them: with nothing erased.
func (v volume) lose() {
	v.Helper()
	// Only its node's report tells of it afterwards, and that is written a moment after it is made.
	v.eventually(func() error {
		if !nodecapacity.Counted(must(v.api.NodeStorages.Get(v.ctx, v.object().Spec.Node)), v.handle) {
			return fmt.Errorf("%s is not reported", v.handle)
		}
		return nil
	})
	lose(v.scene, v.api.PersistentVolumes, v.persistent)
	v.check(v.api.Volumes.Delete(v.ctx, v.object()))
}

// lose deletes an object whatever its finalizers.
func lose[T kube.Object](s *scene, kind kube.Resource[T], object T) {
	s.Helper()
	s.eventually(func() error {
		var none T
		now, err := kind.In(object.GetNamespace()).Find(s.ctx, object.GetName())
		if err != nil || now == none || now.GetUID() != object.GetUID() {
			return err
		}
		s.check(kind.Delete(s.ctx, now))
		_ = kind.Patch(s.ctx, now, map[string]any{"metadata": map[string]any{"uid": now.GetUID(), "finalizers": nil}}) // The next try sees whether it worked.
		return fmt.Errorf("%s is still there", now.GetName())
	})
}

func repairRebuildsACorruptLedgerAndLostObjects(s *scene) {
	s.plug(s.b)
	s.filePool("48Mi", s.b)
	s.wholePool("repaired", s.b)
	s.claim("kept", "16Mi", marked(s.b), ofClass("repaired"), raw)
	gone, twice := s.claim("gone", "16Mi", marked(s.b)), s.claim("twice", "16Mi", marked(s.b))
	volumes := []volume{s.bound("kept").write("on a disk"), s.bound("gone").write("in a file"), s.bound("twice")}
	s.wantOutput("check", 0, "agree")
	for _, v := range volumes {
		v.lose()
	}
	for _, claim := range []*corev1.PersistentVolumeClaim{gone, twice} {
		s.check(s.api.Claims.Delete(s.ctx, claim))
	}
	s.eventually(func() error {
		return second(s.api.Claims.Create(s.ctx, s.claimTemplate("twice", "16Mi", marked(s.b))))
	})
	successor := s.bound("twice")
	s.wantOutput("check", 1, volumes[0].handle+" node node-b has it, and it has no Volume")
	s.check(s.hasVolumes(1))

	s.b.stop(s.T)
	ledger := filepath.Join(s.b.dir, "root", "storage", "ledger.db")
	s.check(errors.Join(os.WriteFile(ledger, []byte("rubbish"), 0o600), os.Remove(filepath.Join(s.b.dir, "root", "owners.json"))))
	s.b.agent = controlplane.Run(s.root, s.b.agentCommand())
	s.eventually(func() error {
		if silence := nodecapacity.Silence(s.b.storage(s.T)); !hasAll(silence, "is corrupt") {
			return fmt.Errorf("the silence is %q", silence)
		}
		return nil
	})
	s.wantOutput("check", 1, "node node-b its ledger is corrupt")
	s.wantOutput("check --repair", 0, "rebuilt its ledger", volumes[0].handle+": made its Volume again",
		"as Retain, for claim "+s.name+"/kept", "for the next claim named "+s.name+"/gone", "left it Released", "agree")
	if kept := must(filepath.Glob(ledger + ".corrupt-*")); len(kept) != 1 {
		s.Errorf("the corrupt ledger is kept as %v", kept)
	}
	if out, status := s.berth("check", "--repair"); status != 0 || hasAll(out, "made") {
		s.Errorf("a second repair ends with %d:\n%s", status, out)
	}

	s.claim("gone", "16Mi")
	s.pod("db", "kept", "gone")
	if n := s.nodeOf("db"); n != s.b || s.bound("twice").handle != successor.handle {
		s.Errorf("the pod is on %s, or a claim has changed its volume", n.name)
	}
	s.bound("kept").wantData("on a disk")
	s.bound("gone").wantData("in a file")
	for _, v := range volumes {
		v.awaitPhase(v1alpha1.VolumeReady)
		s.eventually(func() error {
			pv := must(s.api.PersistentVolumes.Get(s.ctx, v.handle))
			if pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
				s.Fatalf("%s is %s", pv.Name, pv.Spec.PersistentVolumeReclaimPolicy)
			}
			pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete // The scene's end shows that this erases it.
			return second(s.api.PersistentVolumes.Update(s.ctx, pv))
		})
	}
}
