package node_test

import (
	"strings"
	"testing"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestPostgreSQLKeepsItsRows(t *testing.T) {
	b := berthnode.New(t).Start("--image-archive", testbed.Built(t, "postgres.tar"))
	b.Must("apply", "--wait", "--timeout", "3m", "-f", example("postgres.yaml"))
	b.Apply(claim("neighbour", "16Mi") + usingClaim("neighbour", "neighbour", idle))
	b.Shell("neighbour", "seq 100000 > /data/before")
	sql := func(statement string) berthnode.Result {
		return b.Run("", "exec", "db-0", "--", "psql", "-h", "127.0.0.1", "-Atc", statement, "postgres")
	}
	rows := func(want string) {
		t.Helper()
		b.AwaitPod("db-0", podspec.Ready)
		equal(t, "the rows", sql("select count(*), sum(n) from numbers"), berthnode.Result{Stdout: want + "\n"})
	}
	equal(t, "the user", b.Shell("db-0", "id -u"), "999")
	fails(t, b.Run("", "exec", "db-0", "--", "sh", "-c", "PGPASSWORD=wrong psql -h 127.0.0.1 postgres"), 2, "authentication failed")
	fails(t, sql("create table numbers as select generate_series(1, 1000) n"), 0)

	before, since := b.AwaitPod("db-0", podspec.Ready), sql("select pg_postmaster_start_time()")
	b.Kill()
	b.Start()
	undisturbed(t, b, before)
	equal(t, "the server's start", sql("select pg_postmaster_start_time()"), since)
	rows("1000|500500")
	fails(t, sql("insert into numbers select generate_series(1001, 2000)"), 0)

	b.Stop()
	testbed.AssertNoLeaks(t, b.Root)
	b.Start()
	rows("2000|2001000")
	contains(t, b.Must("logs", "db-0", "--previous"), "database system is shut down")

	fails(t, sql("create unlogged table filler as select repeat('x', 1000) from (select generate_series(1, 400000)) lots"), 1, "No space left on device")
	b.AwaitPod("neighbour", podspec.Ready)
	sums := strings.Fields(b.Shell("neighbour", "seq 100000 > /data/after; sync /data/after; md5sum < /data/before; md5sum < /data/after"))
	equal(t, "the neighbour's file", sums[0], sums[2])
	rows("2000|2001000")
}
