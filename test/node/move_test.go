package node_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// counting appends the next number to a file of its claim, syncs that, and only then notes the number in
// its emptyDir. If it starts on a claim that lacks a number which it has noted, it says so there for good.
const counting = `trap 'touch /notes/stopped; exit 0' TERM; touch /data/log /notes/synced
n=$(wc -l < /data/log); [ $n -ge $(wc -l < /notes/synced) ] || touch /notes/lost
while :; do n=$((n+1)); echo $n | dd of=/data/log oflag=append conv=notrunc,fsync status=none; echo $n >> /notes/synced; sleep 0.05; done`

func counter(name string) string {
	return pod(name, "volumes: [{name: data, persistentVolumeClaim: {claimName: "+name+"}}, {name: notes}]",
		only(counting, "volumeMounts: [{name: data, mountPath: /data}, {name: notes, mountPath: /notes}]"))
}

// stillCounts waits for a counter to write again, and checks that it has all that it ever synced.
func stillCounts(t *testing.T, b *berthnode.Berth, name string) {
	t.Helper()
	const script = `n=$(wc -l < /data/log); until [ $(wc -l < /data/log) -gt $n ]; do sleep 0.05; done; ls /notes; awk '$1 != NR {print "wrong", NR; exit}' /data/log`
	var found berthnode.Result
	testbed.Eventually(t, func() error {
		if found = b.Run("", "exec", name, "--", "sh", "-ec", script); found.Status != 0 {
			return fmt.Errorf("%+v", found)
		}
		return nil
	})
	if strings.Contains(found.Stdout, "lost") || strings.Contains(found.Stdout, "wrong") || !strings.Contains(found.Stdout, "synced") {
		t.Fatalf("pod %s has lost writes: %s", name, found.Stdout)
	}
}

func filePool(name, directory, size string) string {
	return fmt.Sprintf("---\n{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: %s}, spec: {file: {directory: %s, size: %s, reserve: 0}}}\n", name, directory, size)
}

func snapshotOf(name, claim string) string {
	return fmt.Sprintf("---\n{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: %s}, spec: {source: {persistentVolumeClaimName: %s}}}\n", name, claim)
}

// copiesOf describes each record of a claim or snapshot as its pool, and its role if it has one.
func copiesOf(b *berthnode.Berth, claim string) string {
	var copies []string
	for _, v := range berthnode.Items[model.Volume](b, "volumes") {
		if v.ClaimName == claim {
			copies = append(copies, strings.TrimSpace(v.Pool+" "+string(v.Role)))
		}
	}
	slices.Sort(copies)
	return strings.Join(copies, ", ")
}

func awaitCopies(t *testing.T, b *berthnode.Berth, claim, want string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if got := copiesOf(b, claim); got != want {
			return fmt.Errorf("%s has the copies %q, want %q", claim, got, want)
		}
		return nil
	})
}

// abandon runs a command until it has said something, and then interrupts it.
func abandon(t *testing.T, b *berthnode.Berth, said string, args ...string) {
	t.Helper()
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	check(t, err)
	defer log.Close()
	cmd := b.Command(args...)
	cmd.Stdout, cmd.Stderr = log, log
	check(t, cmd.Start())
	defer func() { _ = cmd.Process.Kill() }() // It has ended, unless the test has failed.
	text := func() string { text, _ := os.ReadFile(log.Name()); return string(text) }
	testbed.Eventually(t, func() error { return lacking(text(), said) })
	check(t, cmd.Process.Signal(os.Interrupt))
	testbed.WantError(t, cmd.Wait(), "exit status 1")
	contains(t, text(), "interrupted")
}

func jobOf(t *testing.T, b *berthnode.Berth, kind model.JobKind, subject string) (id string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		jobs := berthnode.Items[model.Job](b, "jobs")
		i := slices.IndexFunc(jobs, func(j model.Job) bool { return j.Kind == kind && strings.Contains(j.Subject, subject) })
		if i < 0 {
			return fmt.Errorf("the jobs are %+v", jobs)
		}
		id = jobs[i].ID
		return nil
	})
	return id
}

func TestMoves(t *testing.T) {
	node := berthnode.New(t).Start()
	node.Apply(filePool("fast", node.Root+"/fast", "200Mi") + filePool("small", node.Root+"/small", "16Mi") + class("growing", "default", "allowVolumeExpansion: true"))
	shared(t, node, "a claim moves under a writer, and goes on working", testMove)
	shared(t, node, "a move is refused, followed or cancelled", testMoveCommands)
	shared(t, node, "an ephemeral raw volume stays its pod's", testMoveEphemeral)
	shared(t, node, "a Job's pod is left to end", testMoveUnderJob)
}

func testMove(t *testing.T, b *berthnode.Berth) {
	manifest := claim("db", "16Mi", "storageClassName: growing") + counter("db")
	b.Apply(manifest)
	stillCounts(t, b, "db")
	b.Apply(snapshotOf("monday", "db"))
	uid := b.AwaitPod("db", podspec.Ready).UID
	contains(t, b.Must("volume", "move", "db", "--pool", "fast", "--dry-run"), "claim default/db (16Mi) would move", "snapshot default/monday", "pod db would be stopped")
	equal(t, "after a dry run", copiesOf(b, "db"), "default")

	equal(t, "the output", b.Must("volume", "move", "db", "--pool", "fast"), "claim default/db moved to pool fast\nsnapshot default/monday moved to pool fast\n")
	equal(t, "the copies", copiesOf(b, "db")+" and "+copiesOf(b, "monday"), "fast and fast")
	stillCounts(t, b, "db")
	equal(t, "the pod", b.AwaitPod("db", podspec.Ready).UID, uid)
	contains(t, b.Shell("db", "ls /notes"), "stopped")

	contains(t, b.Apply(manifest), "default/db unchanged")
	b.Apply(claim("db", "24Mi", "storageClassName: growing") + snapshotOf("tuesday", "db") +
		claim("clone", "24Mi", "dataSource: {kind: PersistentVolumeClaim, name: db}") +
		claim("restored", "16Mi", "dataSource: {apiGroup: snapshot.storage.k8s.io, kind: VolumeSnapshot, name: monday}"))
	grown, _ := volumeOf(b, "db")
	equal(t, "the size", grown.SizeBytes, 24<<20)
	equal(t, "the pools", copiesOf(b, "tuesday")+" "+copiesOf(b, "clone")+" "+copiesOf(b, "restored"), "fast default default")
	b.Apply(usingClaim("reader", "restored", "grep -qx 1 /data/log", once))
	b.AwaitPod("reader", inPhase(corev1.PodSucceeded))
}

func testMoveCommands(t *testing.T, b *berthnode.Berth) {
	b.Apply(claim("slow", "16Mi") + claim("large", "32Mi") + counter("slow") + usingClaim("filler", "large", "true", once))
	b.Apply(snapshotOf("extra", "slow"))
	move := func(args ...string) berthnode.Result {
		return b.Run("", append([]string{"volume", "move"}, args...)...)
	}
	fails(t, move("nothing", "--pool", "fast"), 2, "default/nothing does not exist")
	fails(t, move("slow", "--pool", "none"), 2, `no pool "none"`)
	fails(t, move("slow", "--pool", "default"), 2, "already")
	fails(t, move("slow"), 2, "--pool")
	fails(t, move("slow", "--to", "other"), 2, "--cluster")
	fails(t, move("slow", "--cancel"), 2, "is not moving")
	fails(t, move("large", "--pool", "small"), 1, "16Mi", "missing")
	equal(t, "after refusals", copiesOf(b, "slow")+" "+copiesOf(b, "large"), "default default")

	slowly := []string{"volume", "move", "slow", "--pool", "small", "--bandwidth", "1Ki"}
	abandon(t, b, "copying claim", slowly...)
	contains(t, b.Must("volumes"), "ROLE", "an unfinished copy of pvc-")
	fails(t, move("slow", "--pool", "fast"), 1, "already moving")
	for _, v := range berthnode.Items[model.Volume](b, "volumes") {
		if v.ClaimName == "slow" && v.Role != "" {
			fails(t, b.Run("", "volume", "discard", v.Name, "--yes"), 1, "under way")
			fails(t, b.Run("", "volume", "keep", v.Name, "--yes"), 2, "not complete")
			fails(t, b.Run("", "delete", "volume", v.Name, "--yes"), 1, "is moving")
		} else if v.ClaimName == "slow" {
			fails(t, b.Run("", "volume", "discard", v.Name, "--yes"), 2, "not a copy")
		}
	}
	contains(t, b.Must("volume", "move", "slow", "--cancel"), "cancelled", "stays in pool default")
	equal(t, "after --cancel", copiesOf(b, "slow"), "default")
	abandon(t, b, "copying claim", slowly...)
	b.Must("jobs", "cancel", jobOf(t, b, model.JobMove, "default/slow"))
	equal(t, "after jobs cancel", copiesOf(b, "slow"), "default")
	equal(t, "the pod's restarts", status(b.AwaitPod("slow", podspec.Ready)).RestartCount, 0)

	abandon(t, b, "copying claim", slowly...)
	followed := move("slow", "--bandwidth", "1Gi")
	fails(t, followed, 0, `snapshot default/extra stays in pool "default"`, "missing")
	equal(t, "the output", followed.Stdout, "claim default/slow moved to pool small\n")
	stillCounts(t, b, "slow")
}

func testMoveEphemeral(t *testing.T, b *berthnode.Berth) {
	b.Apply(pod("scratch", "volumes: [{name: raw, ephemeral: {volumeClaimTemplate: {spec: {volumeMode: Block, accessModes: [ReadWriteOnce], resources: {requests: {storage: 4Mi}}}}}}]",
		only(idle, "volumeDevices: [{name: raw, devicePath: /dev/raw}]")))
	b.Shell("scratch", "printf unsynced | dd of=/dev/raw status=none")
	b.Must("volume", "move", "scratch-raw", "--pool", "fast")
	eventuallyPrints(t, b, []string{"exec", "scratch", "--", "head", "-c", "8", "/dev/raw"}, "unsynced")
	b.Must("delete", "pod", "scratch")
	awaitCopies(t, b, "scratch-raw", "")
}

func testMoveUnderJob(t *testing.T, b *berthnode.Berth) {
	b.Apply(claim("work", "16Mi") + `---
{apiVersion: batch/v1, kind: Job, metadata: {name: work}, spec: {backoffLimit: 0, template: {spec: {restartPolicy: OnFailure,
  volumes: [{name: data, persistentVolumeClaim: {claimName: work}}], ` +
		only("echo run >> /data/runs; until [ -e /data/end ]; do sleep 0.1; done", "volumeMounts: [{name: data, mountPath: /data}]") + "}}}}\n")
	abandon(t, b, "pod work-0 is a Job's", "volume", "move", "work", "--pool", "fast")
	b.Run("", "exec", "work-0", "--", "touch", "/data/end") // The container may end first.
	awaitCopies(t, b, "work", "fast")
	b.Apply(usingClaim("tally", "work", "[ $(wc -l < /data/runs) = 1 ]", once))
	b.AwaitPod("tally", inPhase(corev1.PodSucceeded))
	equal(t, "the Job's restarts", status(b.AwaitPod("work-0", inPhase(corev1.PodSucceeded))).RestartCount, 0)
}

func TestANodeFinishesOrUndoesAMoveAfterACrash(t *testing.T) {
	b := berthnode.New(t).Start()
	manifest := filePool("other", b.Root+"/other", "64Mi") + claim("db", "16Mi") + counter("db")
	b.Apply(manifest)
	from, to := "default", "other"
	for _, crash := range []struct {
		at                failpoint.Point
		loseLedger, moves bool
	}{
		{failpoint.MoveWritten, false, true},
		{failpoint.MoveSealed, false, false},
		{failpoint.MoveSent, true, false},
		{failpoint.MoveSwitching, true, true},
		{failpoint.MoveRetired, true, true},
		{failpoint.MoveActivated, false, true},
		{failpoint.MoveVerified, true, true},
	} {
		t.Logf("%+v", crash)
		b.Detach()
		b.Env = []string{failpoint.Variable + "=" + string(crash.at)}
		b.Start()
		b.Env = nil
		b.AwaitPod("db", podspec.Ready)
		result := b.Run("", "volume", "move", "db", "--pool", to)
		fails(t, result, 1, "stopped answering")
		equal(t, "the output", result.Stdout, "")
		b.Kill()
		if crash.loseLedger {
			check(t, os.Remove(filepath.Join(b.Root, "storage", "ledger.db")))
		}
		if b.Start(); crash.moves {
			from, to = to, from
		}
		awaitCopies(t, b, "db", from)
		stillCounts(t, b, "db")
	}

	// A lost store gives the claim its volume back, although its class names another pool.
	if from == "default" {
		b.Must("volume", "move", "db", "--pool", "other")
	}
	b.Stop()
	check(t, os.Remove(filepath.Join(b.Root, "objects.db")))
	b.Must("check", "--repair")
	b.Start().Apply(manifest)
	equal(t, "the copies", copiesOf(b, "db"), "other")
	stillCounts(t, b, "db")
}

func TestAMoveNeedsNoRunningBerth(t *testing.T) {
	b := berthnode.New(t)
	read := usingClaim("read", "data", "cat /data/f", once)
	b.MustWith(filePool("other", b.Root+"/other", "64Mi")+claim("data", "16Mi")+usingClaim("fill", "data", "echo precious > /data/f", once), run(t, "-")...)
	contains(t, b.Must("volume", "move", "data", "--pool", "other", "--dry-run"), "would move")
	contains(t, b.Must("volume", "move", "data", "--pool", "other"), "moved to pool other")

	// With no record of what was copied, the old copy cannot be verified.
	b.Env = []string{failpoint.Variable + "=" + string(failpoint.MoveSwitched)}
	fails(t, b.Run("", "volume", "move", "data", "--pool", "default"), -1)
	b.Env = nil
	check(t, os.Remove(filepath.Join(b.Root, "storage", "ledger.db")))
	check(t, os.Remove(filepath.Join(b.Root, "storage", "moves.json")))
	kept := b.Run("", "volume", "move", "data")
	fails(t, kept, 1, "its old copy is kept", "berth volume discard retired-")
	equal(t, "the output", kept.Stdout, "")
	fails(t, b.Run("", "check"), 1)
	contains(t, b.Must("volumes"), "Retired", "the old copy of pvc-", "kept because")
	volumes := berthnode.Items[model.Volume](b, "volumes")
	volume, old := volumes[0].Name, volumes[1].Name
	fails(t, b.Run("", "volume", "keep", old, "--yes"), 1, "cannot be kept while volume "+volume)
	fails(t, b.Run("", "volume", "discard", old), 2, "destroys "+old, "--yes")

	// The operator goes back to it.
	b.Start().Must("delete", "pvc", "data", "--yes")
	b.Run("", "delete", "volume", volume, "--yes") // A volume that was found again is retained.
	contains(t, b.Run(claim("data", "16Mi")+read, "apply", "-f", "-").Stderr, "berth volume keep")
	fails(t, b.Run("", "volume", "keep", old), 2, "--yes")
	contains(t, b.Must("volume", "keep", old, "--yes"), "kept as volume "+volume)
	b.AwaitPod("read", inPhase(corev1.PodSucceeded))
	equal(t, "the data", b.Must("logs", "read"), "precious\n")
	equal(t, "the copies", copiesOf(b, "data"), "other")
	b.Stop()

	// An agent that has no pods to stop leaves alone a copy whose volume is away, and discards it when told to.
	abandon(t, b, "copying claim", "volume", "move", "data", "--pool", "default", "--bandwidth", "1Ki")
	check(t, os.Rename(b.Root+"/other", b.Root+"/away"))
	b.StartDaemon("agent", "--kubelet-dir", t.TempDir())
	unfinished := berthnode.Items[model.Volume](b, "volumes")[0].Name
	discarded := b.Run("", "volume", "discard", unfinished, "--yes")
	fails(t, discarded, 0, "all that is left")
	check(t, os.RemoveAll(b.Root+"/other"))
	check(t, os.Rename(b.Root+"/away", b.Root+"/other"))
	equal(t, "the copies", copiesOf(b, "data"), "other")
	contains(t, b.Must("volume", "move", "data", "--pool", "default"), "moved to pool default")
}
