package node_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestRollbacks(t *testing.T) {
	b := berthnode.New(t).Start()
	const script = `trap 'echo last >> /data/log; exit 0' TERM; sleep 9999 & wait`
	manifest := claim("db", "16Mi") + usingClaim("db", "db", script)
	b.Apply(manifest + claim("work", "16Mi") + usingClaim("job", "work", idle, once))
	b.Shell("db", "echo monday > /data/log")
	b.Apply(snapshotOf("monday", "db") + snapshotOf("other", "work"))
	b.Shell("db", "echo tuesday >> /data/log")
	before, _ := volumeOf(b, "db")
	uid := b.AwaitPod("db", podspec.Ready).UID
	rollback := func(args ...string) berthnode.Result {
		return b.Run("", append([]string{"volume", "rollback"}, args...)...)
	}
	wantLog := func(want string) {
		t.Helper()
		eventuallyPrints(t, b, []string{"exec", "db", "--", "sh", "-c", "echo [$(cat /data/log)]"}, "["+want+"]")
	}

	told := rollback("db", "--to", "monday")
	fails(t, told, 2, "--yes")
	contains(t, told.Stdout, "would go back to snapshot monday", "in pool default", "pod db would be stopped")
	fails(t, rollback("db", "--yes"), 2, `"to"`)
	fails(t, rollback("none", "--to", "monday", "--yes"), 2, "does not exist")
	fails(t, rollback("db", "--to", "sunday", "--yes"), 2, "does not exist")
	fails(t, rollback("db", "--to", "elsewhere/monday", "--yes"), 2, "own namespace")
	fails(t, rollback("db", "--to", "other", "--yes"), 2, "of another volume")
	fails(t, rollback("db", "--to", "monday", "--keep-as", "other", "--yes"), 2, "exists")
	fails(t, rollback("db", "--to", "monday", "--keep-in", "none", "--yes"), 1, "cannot be kept")
	fails(t, rollback("work", "--to", "other", "--yes"), 1, "pod job")
	wantLog("monday tuesday")

	contains(t, b.Must("volume", "rollback", "db", "--to", "monday", "--keep-as", "tuesday", "--yes"), "is rolled back to snapshot monday", "kept as snapshot tuesday")
	wantLog("monday")
	after, _ := volumeOf(b, "db")
	equal(t, "the volume", after.Name, before.Name)
	equal(t, "the pod", b.AwaitPod("db", podspec.Ready).UID, uid)
	contains(t, b.Apply(manifest), "default/db unchanged")

	// The node dies with the volume half written, and loses its ledger.
	b.Detach()
	b.Env = []string{failpoint.Variable + "=" + string(failpoint.RollbackAdvanced)}
	b.Start()
	b.Env = nil
	fails(t, rollback("db", "--to", "tuesday", "--keep-as", "wednesday", "--yes"), 1, "stopped answering")
	b.Kill()
	contains(t, b.Must("volumes"), "RollingBack")
	check(t, os.Remove(filepath.Join(b.Root, "storage", "ledger.db")))
	b.Start()
	wantLog("monday tuesday last")
	contains(t, b.Must("delete", "volumesnapshot", "wednesday", "--yes"), "erased")
	equal(t, "what is left of it", copiesOf(b, "wednesday"), "")
}

// runbook returns the shell blocks of a section of the runbooks.
func runbook(t *testing.T, title string) (blocks []string) {
	page, err := os.ReadFile(filepath.Join(testbed.Checkout(), "docs", "guides", "runbooks.md"))
	check(t, err)
	_, section, _ := strings.Cut(string(page), "\n## "+title+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, match := range regexp.MustCompile("(?ms)^```sh\n(.*?)^```$").FindAllStringSubmatch(section, -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

// shell runs a script in a directory, with b as its berth. Its ssh runs a command with the other as berth.
func shell(t *testing.T, dir, script string, b, other *berthnode.Berth) {
	t.Helper()
	cmd := exec.Command("bash", "-eo", "pipefail", "-c", `berth() { "$BINARY" "$@"; }; ssh() { BERTH_ROOT=$OTHER "${@:2}"; }`+"\n"+script)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "BINARY="+berthnode.Binary(t), "BERTH_ROOT="+b.Root, "OTHER="+other.Root)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
}

// database returns the StatefulSet db, whose pod runs a script on its claim before it is ready.
func database(script string) string {
	return `{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {selector: {matchLabels: {app: db}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}],
  template: {metadata: {labels: {app: db}}, spec: {initContainers: [` + container("start", script, "volumeMounts: [{name: data, mountPath: /data}]") + "], " +
		only(idle, "volumeMounts: [{name: data, mountPath: /data}]") + "}}}}\n"
}

func TestTheRunbooksOfABadUpgradeAndANewMachine(t *testing.T) {
	old, dir := berthnode.New(t).Start(), t.TempDir()
	write(t, filepath.Join(dir, "db-upgraded.yaml"), database("echo garbled > /data/rows"))
	old.Must("apply", "--wait", "-f", write(t, filepath.Join(dir, "db.yaml"), database("true")))
	old.Shell("db-0", "echo precious > /data/rows")
	upgrade := runbook(t, "A bad upgrade")
	for i, want := range []string{"garbled", "precious", "precious"} {
		shell(t, dir, upgrade[i], old, old)
		equal(t, "the rows", old.Shell("db-0", "cat /data/rows"), want)
	}
	equal(t, "the snapshots", copiesOf(old, "before-upgrade")+copiesOf(old, "failed-upgrade"), "")

	fresh := berthnode.New(t).Start()
	defer old.Stop()
	for _, block := range runbook(t, "Moving to a new machine") {
		shell(t, dir, block, old, fresh)
	}
	equal(t, "the rows", fresh.Shell("db-0", "cat /data/rows"), "precious")
	equal(t, "what the old machine has", copiesOf(old, "data-db-0"), "")
}
