package joined_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/test/upstream/joined"
)

// database is the PostgreSQL of examples/postgres.yaml, and what its clients were told.
type database struct {
	*scene
	pod *corev1.Pod
	// acknowledged are the IDs of the rows whose commits have returned.
	acknowledged []string
}

func (s *scene) startDatabase() *database {
	for _, node := range []*joined.Node{s.a, s.b} {
		node.Kill()
		node.Start("--image-archive=" + testbed.Built(s, "postgres.tar"))
	}
	s.apply(`{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: SCENE}, spec: {file: {directory: HERE/SCENE, size: 256Mi}}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: SCENE}, provisioner: csi.berth.io, volumeBindingMode: WaitForFirstConsumer,
  parameters: {pool: SCENE, onDrain: Move}}`)
	manifests := string(must(os.ReadFile(filepath.Join(testbed.Checkout(), "examples", "postgres.yaml"))))
	for old, next := range map[string]string{
		"  serviceName: db\n":         "  serviceName: db\n  updateStrategy: {type: OnDelete}\n",
		"        accessModes:":        "        storageClassName: SCENE\n        accessModes:",
		`test -d "$PGDATA" && exit`:   `test -d "$PGDATA" && exec pg_checksums --check`,
		"          readinessProbe:\n": "          lifecycle: {preStop: {exec: {command: [busybox, kill, -INT, '1']}}}\n          readinessProbe:\n", // SIGTERM waits for the clients.
	} {
		s.want(manifests, old)
		manifests = strings.Replace(manifests, old, next, 1)
	}
	s.apply(manifests)
	d := &database{scene: s, pod: s.awaitReady("db-0")}
	s.shell("db-0", `pgbench --initialize --quiet postgres; psql postgres -c 'create table acks (id bigint primary key)' -c checkpoint; busybox sync -f /data`)
	for _, node := range []*joined.Node{s.a, s.b} {
		s.awaitOutput([]string{"get", "nodestorage", node.Name, "--output=jsonpath={.status.pools[*].name}"}, s.name)
	}
	return d
}

// background starts a command. Output returns what it has printed so far, and wait how it has ended.
func (s *scene) background(cmd *exec.Cmd) (output func() string, wait func() error) {
	file := must(os.Create(filepath.Join(s.TempDir(), "output")))
	defer file.Close()
	cmd.Stdout, cmd.Stderr = file, file
	s.check(cmd.Start())
	var err error
	ended, end := context.WithCancel(context.Background())
	go func() {
		defer end()
		err = cmd.Wait()
	}()
	s.Cleanup(func() {
		_ = cmd.Process.Kill() // It may have ended.
		<-ended.Done()
	})
	output = func() string { return string(must(os.ReadFile(file.Name()))) }
	return output, func() error {
		s.Helper()
		s.eventually(func() error {
			if ended.Err() == nil {
				return fmt.Errorf("%q has not ended, and has printed:\n%s", cmd.Args, output())
			}
			return nil
		})
		return err
	}
}

// load runs pgbench until the pod stops. Beside the usual transactions, it inserts rows and prints each that is committed.
func (d *database) load() (finish func()) {
	const script = `cat >/tmp/ack.sql <<'END'
\set id random(1, 999999999999999999)
insert into acks values (:id);
\shell echo acked :id
END
exec pgbench --no-vacuum --client=2 --rate=60 --time=600 --builtin=tpcb-like --file=/tmp/ack.sql postgres`
	output, wait := d.background(d.Command("--namespace="+d.name, "exec", "db-0", "--container=postgres", "--", "sh", "-ec", script))
	acks := func() [][]string { return regexp.MustCompile(`acked (\d+)\n`).FindAllStringSubmatch(output(), -1) }
	d.eventually(func() error {
		if len(acks()) < 20 {
			return fmt.Errorf("pgbench has printed %q", output())
		}
		return nil
	})
	return func() {
		_ = wait() // It fails, since its server stops.
		d.want(output(), "administrator command")
		for _, ack := range acks() {
			d.acknowledged = append(d.acknowledged, ack[1])
		}
	}
}

// wantWhole waits for the pod's successor on a node, and checks its pages and its rows.
func (d *database) wantWhole(node *joined.Node) {
	d.Helper()
	d.pod = d.await("db-0", func(pod *corev1.Pod) bool { return pod.UID != d.pod.UID && podspec.Ready(pod) })
	if d.pod.Spec.NodeName != node.Name {
		d.Fatalf("the pod is on %s, want %s", d.pod.Spec.NodeName, node.Name)
	}
	d.want(d.kubectl("logs", "db-0", "--container=initdb"), "Bad checksums:  0")
	got, err := d.Kubectl(`select count(*) from acks where id in (`+strings.Join(d.acknowledged, ",")+`);
select (select sum(abalance) from pgbench_accounts) = sum(delta) and (select sum(bbalance) from pgbench_branches) = sum(delta) from pgbench_history;`,
		"--namespace="+d.name, "exec", "--stdin", "db-0", "--container=postgres", "--", "psql", "--no-align", "--tuples-only", "postgres")
	if want := fmt.Sprint(len(d.acknowledged), "\nt"); err != nil || got != want {
		d.Fatalf("the acknowledged rows, and whether the balances add up: got %q and %v, want %q", got, err, want)
	}
	d.Logf("%s has all %d acknowledged rows", node.Name, len(d.acknowledged))
}

// moves returns the VolumeMoves of the scene's claims from a node.
func (s *scene) moves(from *joined.Node) (moves []*v1alpha1.VolumeMove) {
	for _, move := range must(s.API.Moves.List(s.Context())) {
		if move.Spec.ClaimNamespace == s.name && (move.Status.SourceNode == from.Name || move.Status.SourceNode == "") {
			moves = append(moves, move)
		}
	}
	return moves
}

// awaitMove waits until there is one move from a node, whose status meets a condition.
func (s *scene) awaitMove(from *joined.Node, condition func(v1alpha1.VolumeMoveStatus) bool) (move *v1alpha1.VolumeMove) {
	s.Helper()
	s.eventually(func() error {
		moves := s.moves(from)
		if len(moves) != 1 {
			return fmt.Errorf("there are %d moves from %s", len(moves), from.Name)
		}
		if move = moves[0]; condition(move.Status) {
			return nil
		} else if move.Status.Ended() {
			s.Fatalf("the move has ended as %+v", move.Status)
		}
		return fmt.Errorf("the move is %+v", move.Status)
	})
	return move
}

// protect keeps the database's pod from being evicted, and so its move from cutting over.
func (d *database) protect() (release func()) {
	d.apply(`{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: db}, spec: {minAvailable: 1, selector: {matchLabels: {app: db}}}}`)
	return func() { d.kubectl("delete", "poddisruptionbudget", "db") }
}

func postgreSQLMovesByEvacuateAndBackByDrain(s *scene) {
	d := s.startDatabase()
	home, away := s.a, s.b
	if d.pod.Spec.NodeName != home.Name {
		home, away = away, home
	}
	s.Cleanup(func() { s.kubectl("uncordon", home.Name, away.Name) })
	d.evacuateOverABadLink(home)
	d.wantWhole(away)
	s.kubectl("uncordon", home.Name)

	s.kubectl("patch", "statefulset", "db", `--patch={"spec": {"template": {"spec": {"schedulerName": "berth-scheduler"}}}}`)
	finish := d.load()
	d.callOffADrain(away)
	output, wait := s.background(s.Command("drain", away.Name))
	if err := wait(); err != nil {
		s.Fatalf("kubectl drain: %v\n%s", err, output())
	}
	s.Logf("kubectl drain:\n%s", output())
	if moves := s.moves(away); len(moves) != 1 || moves[0].Status.Phase != v1alpha1.MoveSucceeded {
		s.Fatalf("the drain has ended with the moves %+v", moves)
	}
	s.want(output(), "is moving claim "+s.name+"/data-db-0", "moved from node "+away.Name+" to node "+home.Name)
	volume := s.kubectl("get", "pvc", "data-db-0", "--output=jsonpath={.spec.volumeName}")
	files := func(node *joined.Node) string {
		return testbed.Command(s, "find", filepath.Join(node.Dir, s.name), "-size", "+1M")
	}
	if s.want(files(home), volume); strings.TrimSpace(files(away)) != "" {
		s.Errorf("the drained node still has %s", files(away))
	}
	if pod := must(s.API.Pods.In(s.name).Find(s.Context(), "db-0")); pod != nil && pod.UID != d.pod.UID && pod.DeletionTimestamp != nil {
		s.Error("the drain has evicted the pod's successor")
	}
	finish()
	if d.wantWhole(home); d.pod.Spec.SchedulerName != "berth-scheduler" {
		s.Errorf("%s has placed the pod", d.pod.Spec.SchedulerName)
	}
}

// evacuateOverABadLink writes next to nothing until the first pass is over, so that what is sent can be compared with the volume.
func (d *database) evacuateOverABadLink(node *joined.Node) {
	release := d.protect()
	output, wait := d.background(exec.Command(berthnode.Binary(d), "evacuate", node.Name, "--bandwidth=8Mi", "--kubeconfig="+d.Kubeconfig))
	move := d.awaitMove(node, func(s v1alpha1.VolumeMoveStatus) bool { return s.SentBytes > s.TotalBytes/3 })
	repair := node.CutMoves(d.T)
	defer repair()
	d.shell("db-0", "echo cut >/data/note; busybox sync -f /data") // The sender meets the cut even if it has sent all else.
	cut := d.awaitMove(node, func(s v1alpha1.VolumeMoveStatus) bool { return strings.HasPrefix(s.Message, "node "+node.Name+": ") }).Status
	d.kubectl("patch", "volumemove", move.Name, "--type=merge", `--patch={"spec": {"bytesPerSecond": 0}}`)
	repair()
	copied := d.awaitMove(node, func(s v1alpha1.VolumeMoveStatus) bool { return strings.HasPrefix(s.Message, "waiting to evict") }).Status
	d.Logf("of %d bytes, %d were sent before the cut (%s), and %d in all", move.Status.TotalBytes, cut.SentBytes, cut.Message, copied.SentBytes)
	if copied.SentBytes > move.Status.TotalBytes+cut.SentBytes/4 {
		d.Error("what had arrived was sent again")
	}
	finish := d.load()
	release()
	if err := wait(); err != nil {
		d.Fatalf("berth evacuate: %v\n%s", err, output())
	}
	d.want(output(), "holds no data")
	finish()
}

// callOffADrain starts a move by an eviction, and ends it by an uncordon.
func (d *database) callOffADrain(node *joined.Node) {
	d.kubectl("cordon", node.Name)
	d.kubectl("drain", node.Name, "--dry-run=server", "--timeout=1m")
	if moves := d.moves(node); len(moves) > 0 {
		d.Fatalf("a cordon or a dry run has made %+v", moves)
	}
	defer d.protect()()
	if err := d.API.Evict(d.Context(), d.pod); !apierrors.IsTooManyRequests(err) || !strings.Contains(err.Error(), "VolumeMove") {
		d.Fatalf("the eviction gave %v", err)
	}
	d.awaitMove(node, func(s v1alpha1.VolumeMoveStatus) bool { return s.Phase == v1alpha1.MoveCopying })
	d.kubectl("uncordon", node.Name)
	d.eventually(func() error {
		if moves := d.moves(node); len(moves) > 0 {
			return fmt.Errorf("the move is still %+v", moves[0].Status)
		}
		return nil
	})
}
