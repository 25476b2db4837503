package node_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/repository"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

const backupPassword, backupKey = "correct-horse", "battery-staple"

// policy returns documents for a BackupPolicy with those further fields, and its Secret.
func policy(repository, password string, spec ...string) string {
	return fmt.Sprintf(`---
{apiVersion: v1, kind: Secret, metadata: {name: backups}, stringData: {password: %s, AWS_ACCESS_KEY_ID: tester, AWS_SECRET_ACCESS_KEY: %s}}
---
{apiVersion: berth.io/v1alpha1, kind: BackupPolicy, metadata: {name: all}, spec: {%s}}
`, password, backupKey, strings.Join(append(spec, "secretRef: {namespace: default, name: backups}", fmt.Sprintf("repository: %q", repository)), ", "))
}

func backups(b *berthnode.Berth) []repository.Backup {
	return berthnode.Items[repository.Backup](b, "backup", "list")
}

// splitDatabase has its data and its log on two claims. It checks all pages of data that it finds, once it has recovered them.
var splitDatabase = claim("data", "200Mi") + claim("wal", "150Mi") + pod("db",
	"securityContext: {runAsUser: 999, runAsGroup: 999}",
	"volumes: [{name: data, persistentVolumeClaim: {claimName: data}}, {name: wal, persistentVolumeClaim: {claimName: wal}}]",
	`containers: [{name: postgres, image: "localhost/berth-postgres:1", env: [{name: PGDATA, value: /data/pg}, {name: PGHOST, value: /tmp}],
  command: [sh, -ec, "if test -d $PGDATA; then busybox rm -f $PGDATA/postmaster.pid; postgres --single postgres </dev/null; pg_checksums --check;
    else initdb --data-checksums --no-sync --waldir=/wal/pg; fi; exec postgres -c unix_socket_directories=/tmp -c max_wal_size=48MB -c min_wal_size=32MB"],
  lifecycle: {preStop: {exec: {command: [busybox, kill, -INT, "1"]}}},
  readinessProbe: {exec: {command: [pg_isready]}, periodSeconds: 1, timeoutSeconds: 10},
  volumeMounts: [{name: data, mountPath: /data}, {name: wal, mountPath: /wal}]}]`)

// mountOf returns where a claim is mounted on the machine.
func mountOf(t *testing.T, b *berthnode.Berth, claim string) string {
	volumes := berthnode.Items[model.Volume](b, "volumes")
	name := volumes[slices.IndexFunc(volumes, func(v model.Volume) bool { return v.ClaimName == claim })].Name
	paths, _ := filepath.Glob(filepath.Join(b.Root, "kubelet/pods/*/volumes/*", name, "mount"))
	equal(t, "the claim's mounts", len(paths), 1)
	return paths[0]
}

func plantOddFiles(t *testing.T, dir, outside string) {
	in := func(name string) string { return filepath.Join(dir, name) }
	testbed.Check(t, os.Mkdir(dir, 0o700), unix.Chmod(dir, 0o2750), os.WriteFile(in("owned"), []byte("text"), 0o600), os.Chown(in("owned"), 1234, 5678), unix.Chmod(in("owned"), 0o4751),
		unix.Setxattr(in("owned"), "user.colour", []byte("red"), 0), unix.Setxattr(in("owned"), "trusted.mark", []byte("1"), 0), os.Link(in("owned"), in("linked")),
		os.Symlink(outside, in("symlink")), unix.Mkfifo(in("fifo"), 0o640), os.WriteFile(in("-n\xff ame\n"), nil, 0o400),
		os.WriteFile(in("sparse"), nil, 0o600), os.Truncate(in("sparse"), 300<<20))
}

// describeFiles says all that a backup keeps of a directory's entries.
func describeFiles(t *testing.T, dir string) (text string) {
	entries, _ := filepath.Glob(dir + "/*")
	for _, path := range append(entries, dir) {
		info, err := os.Lstat(path)
		check(t, err)
		stat, target, colour, mark := info.Sys().(*syscall.Stat_t), make([]byte, 200), make([]byte, 3), make([]byte, 1)
		_, _ = unix.Readlink(path, target)
		_, _ = unix.Lgetxattr(path, "user.colour", colour)
		_, _ = unix.Lgetxattr(path, "trusted.mark", mark)
		text += fmt.Sprintf("%q %v %d:%d links=%d size=%d small=%t %v %q %q %q\n", info.Name(), info.Mode(), stat.Uid, stat.Gid, stat.Nlink, info.Size(), stat.Blocks < 100,
			info.ModTime().UTC(), bytes.TrimRight(target, "\x00"), colour, mark)
	}
	return text
}

func TestPostgreSQLOutlivesItsMachine(t *testing.T) {
	files, image := t.TempDir(), "--image-archive="+testbed.Built(t, "postgres.tar")
	secret := write(t, filepath.Join(files, "outside"), "of the machine")
	write(t, filepath.Join(files, "app.yaml"), splitDatabase)
	// Each machine has its own run of the S3 server, since no process may outlast it.
	boot := func(t *testing.T) (_ *berthnode.Berth, s3 string) {
		b := berthnode.New(t).Start(image)
		s3 = testbed.ServeS3(t, files)
		write(t, filepath.Join(files, "backup.yaml"),
			policy(s3, backupPassword, `hooks: [{before: [psql, -c, "create table hooked ()", postgres], after: [psql, -c, "create table later ()", postgres]}]`))
		return b, s3
	}
	sql := func(b *berthnode.Berth, statement string) string {
		return strings.TrimSpace(b.MustWith(statement, "exec", "-i", "db", "--", "psql", "-At", "postgres"))
	}
	var acknowledged []string
	var odd string

	if !t.Run("it is backed up under load, and its machine is lost", func(t *testing.T) {
		b, _ := boot(t)
		b.Must("apply", "--wait", "-f", filepath.Join(files, "app.yaml"), "-f", filepath.Join(files, "backup.yaml"))
		plantOddFiles(t, filepath.Join(mountOf(t, b, "data"), "odd"), secret)
		odd = describeFiles(t, filepath.Join(mountOf(t, b, "data"), "odd"))
		b.Shell("db", `pgbench --initialize --quiet postgres; psql postgres -c 'create table acks (id bigint primary key)'
printf '%s\n' '\set id random(1, 999999999999999999)' 'insert into acks values (:id);' '\shell echo :id >>/tmp/acks' >/tmp/ack.sql; : >/tmp/acks
pgbench --no-vacuum --client=2 --rate=100 --time=600 --builtin=tpcb-like --file=/tmp/ack.sql postgres >/dev/null 2>&1 &`)
		testbed.Eventually(t, func() error {
			if acknowledged = strings.Fields(b.Shell("db", "cat /tmp/acks")); len(acknowledged) < 20 {
				return fmt.Errorf("pgbench has committed %d rows", len(acknowledged))
			}
			return nil
		})
		contains(t, b.Must("backup", "now", "data"), "of data, wal is stored")
		equal(t, "the table of the hook after", sql(b, "select count(*) from later"), "0")
		equal(t, "whether the load went on", len(strings.Fields(b.Shell("db", "cat /tmp/acks"))) > len(acknowledged), true)
		for _, v := range berthnode.Items[model.Volume](b, "volumes") {
			equal(t, v.Name+" has a backup, and is no snapshot", !v.LastBackup.IsZero() && !v.IsSnapshot(), true)
		}
		contains(t, b.Must("volumes"), "BACKUP")
		if log := b.Log(); strings.Contains(log, backupPassword) || strings.Contains(log, backupKey) {
			t.Errorf("the log has a credential:\n%s", log)
		}
	}) {
		return
	}

	// The first machine's root and pool have gone with its test.
	b, s3 := boot(t)
	shell(t, files, runbook(t, "A lost cluster or machine")[0], b, b)
	contains(t, b.Must("logs", "db"), "Bad checksums:  0")
	equal(t, "the acknowledged rows", sql(b, "select count(*) from acks where id in ("+strings.Join(acknowledged, ",")+")"), fmt.Sprint(len(acknowledged)))
	equal(t, "whether the balances add up", sql(b, "select (select sum(abalance) from pgbench_accounts) = sum(delta) from pgbench_history"), "t")
	equal(t, "the hooks' tables", sql(b, "select string_agg(tablename, ',') from pg_tables where tablename in ('hooked', 'later')"), "hooked")
	equal(t, "the restored files", describeFiles(t, filepath.Join(mountOf(t, b, "data"), "odd")), odd)

	name := backups(b)[0].Name
	fails(t, b.Run("", "backup", "restore", name), 2, "claim default/data exists, and is never overwritten")
	equal(t, "a fetched file", b.Must("backup", "fetch", name, "odd/owned", "--claim=data"), "text")

	exports := fmt.Sprintf("export AWS_ACCESS_KEY_ID=tester AWS_SECRET_ACCESS_KEY=%s RESTIC_CACHE_DIR=%s; REPOSITORY=%s PASSWORD=%s\n", backupKey, t.TempDir(), s3, backupPassword)
	shell(t, files, exports+runbook(t, "Restore a backup without berth")[0], b, b)
	equal(t, "what restic alone restores", describeFiles(t, filepath.Join(files, "restored/volume/odd")), odd)
}

func TestBackupsOnOneMachine(t *testing.T) {
	dir := t.TempDir()
	b := berthnode.New(t).Start()
	app := claim("data", "32Mi") + usingClaim("app", "data", idle)
	b.Apply(app)
	fails(t, b.Run("", "backup", "now", "data"), 2, `no BackupPolicy is for claim "data"`)
	fails(t, b.Run(policy("rclone:remote", backupPassword, `schedule: "61 * * * *"`), "apply", "-f", "-"), 2, "spec.repository", "spec.schedule")
	b.Apply(policy(dir, backupPassword))
	fails(t, b.Run("", "backup", "now", "date"), 2, `has no claim "date"`)
	b.Shell("app", "echo first > /data/file")
	b.Must("backup", "now", "data")
	first := backups(b)[0]

	b.Apply(policy(dir, "wrong"))
	fails(t, b.Run("", "backup", "now", "data"), 1, "the password does not open "+dir+"/default")
	equal(t, "check's status while backups fail", b.Run("", "check").Status, 1)
	contains(t, b.Run("", "check").Stdout, "the password does not open")
	b.Apply(policy(dir, backupPassword, `hooks: [{before: [sh, -c, "echo busy >&2; exit 3"], after: [touch, /data/released]}]`))
	fails(t, b.Run("", "backup", "now", "data"), 1, `the "before" hook, in container main of pod app`, "busy")
	eventuallyPrints(t, b, []string{"exec", "app", "--", "ls", "/data"}, "released")

	// The command after is run by the next berth, if this one is killed first.
	b.Apply(policy(dir, backupPassword, `hooks: [{before: [touch, /data/locked], after: [rm, /data/locked]}]`))
	b.Detach()
	b.Env = []string{failpoint.Variable + "=" + string(failpoint.BackupHeld)}
	fails(t, b.Start().Run("", "backup", "now", "data"), 1)
	b.Kill()
	b.Env = nil
	b.Start().AwaitLog("berth was stopped while its hooks were due")
	eventuallyPrints(t, b, []string{"exec", "app", "--", "sh", "-c", "test -e /data/locked || echo free"}, "free")

	// A kill leaves nothing that looks whole, and no snapshot.
	b.Apply(policy(dir, backupPassword, "keep: {last: 1}"))
	b.Shell("app", "echo second > /data/file")
	for point, command := range map[failpoint.Point][]string{
		failpoint.BackupStored: {"backup", "now", "data"}, failpoint.RestoreWritten: {"backup", "restore", first.Name, "--as=copy"},
	} {
		b.Detach()
		b.Env = []string{failpoint.Variable + "=" + string(point)}
		fails(t, b.Start().Run("", command...), 1)
		b.Kill()
		b.Env = nil
		equal(t, "the volumes after "+string(point), len(berthnode.Items[model.Volume](b.Start(), "volumes")), 1)
	}
	equal(t, "the backups", len(backups(b)), 1)

	// A claim names a backup that only the repository knows.
	b.Apply(fmt.Sprintf("{apiVersion: berth.io/v1alpha1, kind: Backup, metadata: {name: old}, spec: {id: %q}}\n", first.ID) +
		claim("copy", "20Mi", "dataSourceRef: {apiGroup: berth.io, kind: Backup, name: old}") + usingClaim("reader", "copy", idle))
	equal(t, "the restored file", b.Shell("reader", "cat /data/file"), "first")

	// That backup is reason enough not to start afresh where the repository is not mounted.
	b.Must("delete", "backup", first.Name)
	aside := filepath.Join(t.TempDir(), "aside")
	testbed.Check(t, os.Rename(dir, aside), os.Mkdir(dir, 0o700))
	fails(t, b.Run("", "backup", "now", "data"), 1, "though there have been backups")
	fails(t, b.Run("", "backup", "verify"), 1, "there is no repository", "backup old is missing")
	testbed.Check(t, os.RemoveAll(dir), os.Rename(aside, dir))
	b.Must("backup", "now", "data")
	b.Must("backup", "forget", first.Name, "--yes")

	b.Apply(policy(dir, backupPassword, "keep: {last: 1}", `schedule: "@every 1s"`, "claims: {selector: {matchLabels: {kept: daily}}}") +
		strings.Replace(app, "name: data}", "name: data, labels: {kept: daily}}", 1))
	var left []repository.Backup
	testbed.Eventually(t, func() error {
		if strings.Count(b.Log(), "took a backup") < 2 {
			return errors.New("the schedule has taken none")
		}
		return nil
	})
	b.Apply(policy(dir, backupPassword, "keep: {last: 1}"))
	testbed.Eventually(t, func() error {
		if len(berthnode.Items[model.Job](b, "jobs")) > 0 {
			return errors.New("a backup is under way")
		} else if left = backups(b); len(left) != 1 || left[0].ID == first.ID {
			return fmt.Errorf("the backups are %+v", left)
		}
		return nil
	})
	equal(t, "the newest file", b.Must("backup", "fetch", left[0].ID, "../../file"), "second\n")
	contains(t, b.Must("backup", "verify"), "is sound")

	check(t, os.RemoveAll(filepath.Join(dir, "default/snapshots", left[0].Claims[0].Snapshot)))
	fails(t, b.Run("", "backup", "verify"), 1, left[0].Name+" is missing from the repository")
}
