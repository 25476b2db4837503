package cluster_test

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

func (s *scene) askForStandby(claim string, value any) {
	s.Helper()
	s.check(s.api.Claims.Patch(s.ctx, must(s.api.Claims.In(s.name).Get(s.ctx, claim)), map[string]any{"metadata": map[string]any{"annotations": map[string]any{v1alpha1.StandbyAnnotation: value}}}))
}

// awaitStandby waits for a claim's standby to show a moment from now on, and returns its node and that node's report.
func (s *scene) awaitStandby(claim string) (*node, v1alpha1.StandbyStatus) {
	s.Helper()
	v, since := s.bound(claim), time.Now()
	var n *node
	var report v1alpha1.StandbyStatus
	s.eventually(func() error {
		standby := v.object().Spec.Standby
		if standby == nil || standby.Node == "" || standby.Node == v.node.id {
			return fmt.Errorf("the standby is %+v", standby)
		}
		n = s.nodes[slices.IndexFunc(s.nodes, func(n *node) bool { return n.id == standby.Node })]
		if report = moveplan.StandbyReport(n.storage(s.T), standby.ID); report.Moment == nil || report.Moment.Time.Before(since) {
			return fmt.Errorf("%s reports %+v, and %s %+v", n.name, report, v.node.name, v.node.storage(s.T).Status.Standbys)
		}
		return nil
	})
	return n, report
}

func (s *scene) awaitNoStandby(n *node) {
	s.Helper()
	s.eventually(func() error {
		storage, files := n.storage(s.T), must(filepath.Glob(filepath.Join(n.dir, s.name, "[^.]*")))
		if len(files)+len(storage.Spec.Standbys)+len(storage.Status.Standbys) > 0 {
			return fmt.Errorf("%s has the files %q, the orders %+v and the standbys %+v", n.name, files, storage.Spec.Standbys, storage.Status.Standbys)
		}
		return nil
	})
}

// runbookOfStandbys runs the commands of one block of the runbook for a lost node, and returns what they print. Only those with a comment that begins with "says" may fail, with status 2.
func (s *scene) runbookOfStandbys(block int, names ...string) (output string) {
	s.Helper()
	_, page, _ := strings.Cut(string(must(os.ReadFile(filepath.Join(testbed.Checkout(), "docs", "guides", "runbooks.md")))), "### Bring pods up from their standbys")
	text := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(page, -1)[block][1]
	for line := range strings.Lines(strings.NewReplacer(append(names, "shop", s.name)...).Replace(text)) {
		line, comment, _ := strings.Cut(line, "#")
		words, want := strings.Fields(line), map[bool]int{true: 2}[strings.HasPrefix(comment, " says")]
		cmd := exec.Command(testbed.Built(s.T, "tools/kubectl"), append(words[1:], "--kubeconfig="+s.kubeconfig, "--cache-dir="+s.TempDir())...)
		if words[1] == "berth" {
			cmd = exec.Command(testbed.Built(s.T, "berth"), append(words[2:], "--kubeconfig="+s.kubeconfig)...)
		}
		out, status := run(cmd)
		if output += out; status != want {
			s.Fatalf("%s ended with %d:\n%s", line, status, out)
		}
	}
	return output
}

// discardOldCopies waits for a node to have set that many volumes aside, which still have their data, and erases them.
func (s *scene) discardOldCopies(n *node, count int) {
	s.Helper()
	var names []string
	s.eventually(func() error {
		names = nil
		for _, t := range n.storage(s.T).Status.Transfers {
			if t.Old != nil && t.Old.Role == string(model.Retired) && strings.Contains(t.Old.Kept, "promoted") {
				names = append(names, t.Old.Name)
			}
		}
		if images := must(filepath.Glob(filepath.Join(n.dir, s.name, "pvc-*.img"))); len(names) != count || len(images) != count {
			return fmt.Errorf("%s has the images %q and the transfers %+v", n.name, images, n.storage(s.T).Status.Transfers)
		}
		return nil
	})
	for _, name := range names {
		if out, status := run(n.command("volume", "discard", name, "--yes")); status != 0 {
			s.Fatal(out)
		}
	}
	s.eventually(func() error {
		if status := n.storage(s.T).Status; len(status.Transfers)+len(status.Findings) > 0 {
			return fmt.Errorf("%s reports %+v and %+v", n.name, status.Transfers, status.Findings)
		}
		return nil
	})
}

// lastWrite returns the number of the last write in a tenant's file, and fails unless that has all which came before.
func (v volume) lastWrite() (last uint64) {
	v.Helper()
	v.use(func(file *os.File) {
		data := append(must(io.ReadAll(file)), make([]byte, dataOffset+tenantPages*4096)...)
		at := func(serial uint64) uint64 { return binary.BigEndian.Uint64(data[pageAt(serial):]) }
		for serial := range uint64(tenantPages) {
			last = max(last, at(serial))
		}
		for serial := last; serial > 0 && serial+tenantPages > last; serial-- {
			if at(serial) != serial {
				v.Fatalf("write %d of %d is missing", serial, last)
			}
		}
	})
	return last
}

func aNodeKilledDuringARefreshIsReplacedByItsStandbysAndNeverWritesAgain(s *scene) {
	s.filePool("100Mi", s.a, s.b, s.c)
	s.class(s.name+"-standby", func(class *storagev1.StorageClass) { class.Parameters[v1alpha1.StandbyParameter] = "5s" })
	s.claim("data-db-0", "16Mi", marked(s.a), ofClass(s.name+"-standby"))
	s.claim("wal-db-0", "16Mi", marked(s.a), ofClass(s.name+"-standby"))
	s.database(nil, "data-db-0", "wal-db-0")
	tenants := []*tenant{s.tenant("data-db-0", 0), s.tenant("wal-db-0", 0)}
	s.forbidEviction()
	s.awaitStandby("data-db-0")
	heir, data := s.awaitStandby("data-db-0")
	if wal := moveplan.StandbyOn(heir.storage(s.T), tenants[1].handle); wal.Moment == nil || wal.Moment.Before(data.Moment) {
		s.Fatalf("%s has %+v and %+v", heir.name, data, wal)
	}
	s.wantOutput("volumes", 0, "STANDBY", "s on "+heir.name)
	s.wantOutput("check", 0)
	s.wantOutput("volume promote data-db-0 --source-is-off --yes -n "+s.name, 2, "is not dead")

	// Its last changes are in the standbys' journals by then.
	s.a.stop(s.T)
	cmd := s.a.agentCommand("--silence=2s")
	cmd.Env = append(cmd.Env, failpoint.Variable+"="+string(failpoint.StandbyCaptured))
	s.a.agent = controlplane.Run(s.root, cmd)
	s.a.agent.Wait()
	s.a.awaitReady(s.T, false)
	s.wantOutput("volume promote data-db-0 --yes -n "+s.name, 2, "may only be cut off", "--source-is-off")
	moment := moveplan.StandbyOn(heir.storage(s.T), tenants[0].handle).Moment.UTC().Format(time.RFC3339)
	if out := s.runbookOfStandbys(0); !hasAll(out, "promoted on node "+heir.name, "wal-db-0 after "+moment, "is lost") || strings.Contains(out, "different moments") {
		s.Fatalf("the runbook printed:\n%s", out)
	}
	s.awaitDatabase(heir)
	var lasts []uint64
	for _, claim := range []string{"data-db-0", "wal-db-0"} {
		lasts = append(lasts, s.bound(claim).lastWrite())
	}

	s.a.agent = controlplane.Run(s.root, s.a.agentCommand())
	stage := &spec.NodeStageVolumeRequest{VolumeId: tenants[0].handle, StagingTargetPath: filepath.Join(s.a.dir, "stray"), VolumeCapability: mounted}
	if _, err := s.a.NodeStageVolume(s.ctx, stage, grpc.WaitForReady(true)); err == nil || !hasAll(err.Error(), "another node") && !hasAll(err.Error(), "not found") {
		s.Fatalf("staging the old copy gives %v", err)
	}
	for i, t := range tenants {
		if t.stop(); lasts[i] == 0 || lasts[i] >= t.synced {
			s.Errorf("a promoted volume ends with write %d of %d", lasts[i], t.synced)
		}
	}
	s.discardOldCopies(s.a, 2)
	s.runbookOfStandbys(1)
	if next, _ := s.awaitStandby("data-db-0"); next == heir {
		s.Errorf("the next standby is on %s", next.name)
	}
}

func aNodeThatIsOnlyCutOffKeepsItsVolumeAndAForgottenOneOffersItsStandby(s *scene) {
	s.filePool("64Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	s.claim("cache", "16Mi", marked(s.a))
	s.bound("cache")
	v := s.bound("data").write("monday")
	s.askForStandby("data", "1h")
	s.eventually(func() error {
		if report := moveplan.StandbyOn(s.b.storage(s.T), v.handle); report.Moment == nil {
			return fmt.Errorf("node-b reports %+v", report)
		}
		return nil
	})
	s.a.stop(s.T)
	s.a.start(s.T, "--silence=2s")
	s.a.cable.cut(true)
	defer s.a.cable.cut(false)
	s.a.awaitReady(s.T, false)
	s.wantOutput("volume promote data --yes -n "+s.name, 2, "may only be cut off", "nothing was changed")
	s.wantOutput("volume promote cache --source-is-off --yes -n "+s.name, 2, "has no standby")
	s.wantOutput("volume promote data --source-is-off -n "+s.name, 2, "is lost", "add --yes")
	s.wantOutput("forget node node-a --yes", 2, "on node-b", "add --promote")
	s.wantOutput("forget node node-a --promote --yes", 2, "may only be cut off")
	s.awaitMove(s.startMove("data", s.b, func(spec *v1alpha1.VolumeMoveSpec) { spec.Promote = new(v1alpha1.Promotion) }), v1alpha1.MoveFailed, "may only be cut off")
	if now := v.object(); now.Spec.Node != s.a.id || now.Spec.Epoch != 0 || now.Spec.Forgotten {
		s.Fatalf("the Volume is %+v", now.Spec)
	}
	v.wantData("monday")

	// The standby may be the last copy, so it outlasts its withdrawal.
	s.askForStandby("data", "off")
	s.eventually(func() error {
		if standby := v.object().Spec.Standby; standby.IntervalSeconds != 0 {
			return fmt.Errorf("the standby is %+v", standby)
		}
		return nil
	})
	s.a.agent.Kill()
	s.a.cable.cut(false)
	cache := s.bound("cache")
	s.wantOutput("forget node node-a --promote --source-is-off --yes", 0, "promoted on node node-b", "forgotten")
	if s.bound("data").wantData("monday"); s.bound("data").node != s.b || !cache.object().Spec.Forgotten || v.object().Spec.Forgotten {
		s.Errorf("the Volumes are %+v and %+v", v.object().Spec, cache.object().Spec)
	}
	s.a.start(s.T)
	cache.erase()
	s.discardOldCopies(s.a, 1)
}

func aStandbyFollowsItsClaimUntilThatWithdrawsOrIsDeleted(s *scene) {
	s.filePool("100Mi", s.a, s.b)
	s.claim("data", "16Mi", marked(s.a))
	s.claim("block", "16Mi", marked(s.a), raw)
	s.claim("large", "64Mi", marked(s.b))
	v := s.bound("data").write(strings.Repeat("monday", 1<<20))
	s.bound("block")
	s.bound("large")
	s.askForStandby("data", "soon")
	s.askForStandby("block", "5s")
	s.askForStandby("large", "5s")
	s.awaitEvent("data", v1alpha1.StandbyAnnotation, `"soon"`)
	s.awaitEvent("block", "raw block volume")
	s.awaitEvent("large", "no other node can keep it", "missing")
	s.wantOutput("volumes", 0, "none", "its standby: no other node can keep it")
	for _, name := range []string{"block", "large"} {
		s.check(s.api.Claims.Delete(s.ctx, must(s.api.Claims.In(s.name).Get(s.ctx, name))))
	}
	s.eventually(func() error { return s.hasVolumes(1) })
	s.askForStandby("data", "5s")
	s.awaitStandby("data")
	s.eventually(func() error {
		if free := s.b.storage(s.T).Status.Pools[0].QuotaBytes; free != 80<<20 {
			return fmt.Errorf("node-b has %d bytes free", free)
		}
		return nil
	})

	// A mistake erases nothing, and neither does the loss of the Volume.
	id := v.object().Spec.Standby.ID
	s.askForStandby("data", "never")
	s.awaitEvent("data", `"never"`)
	s.askForStandby("data", "5s")
	s.check(s.api.Volumes.Delete(s.ctx, v.object()))
	s.eventually(func() error {
		if out, _ := s.berth("check", "--repair"); must(s.api.Volumes.Find(s.ctx, v.handle)) == nil {
			return fmt.Errorf("the repair says %s", out)
		}
		return nil
	})
	if _, report := s.awaitStandby("data"); report.ID != id {
		s.Errorf("the standby was %s, and is %+v", id, report)
	}

	v.write("friday")
	if move := s.awaitMove(s.startMove("data", s.b), v1alpha1.MoveSucceeded); move.Status.SentBytes > 2<<20 {
		s.Errorf("the move has sent %d bytes", move.Status.SentBytes)
	}
	s.bound("data").wantData("friday" + strings.Repeat("monday", 1<<20-1))
	s.awaitStandby("data")

	s.check(s.api.Pools.Edit(s.ctx, s.name, func(pool *v1alpha1.Pool) { pool.Spec.NodeSelector = selecting(s.nodes) }))
	s.eventually(func() error {
		if !slices.ContainsFunc(s.c.storage(s.T).Status.Pools, func(p v1alpha1.PoolRoom) bool { return p.Name == s.name }) {
			return fmt.Errorf("node-c lacks pool %s", s.name)
		}
		return nil
	})
	s.awaitMove(s.startMove("data", s.c), v1alpha1.MoveSucceeded)
	if n, report := s.awaitStandby("data"); n != s.a || report.Epoch != 2 {
		s.Errorf("%s has the standby %+v", n.name, report)
	}
	s.Cleanup(func() { s.uncordon(s.a) })
	s.wantOutput("evacuate node-a", 0, "holds no data")
	s.awaitNoStandby(s.a)

	s.askForStandby("data", nil)
	s.awaitNoStandby(s.b)
	s.askForStandby("data", "5s")
	s.awaitStandby("data")

	// The order to erase waits for a node that is away.
	s.b.stop(s.T)
	s.check(s.admin.CoreV1().PersistentVolumeClaims(s.name).Delete(s.ctx, "data", metav1.DeleteOptions{}))
	s.eventually(func() error { return s.hasVolumes(0) })
	s.b.start(s.T)
	s.awaitNoStandby(s.b)
}
