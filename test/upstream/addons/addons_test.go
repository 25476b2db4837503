//go:build vm

// Package addons_test runs a cluster's usual add-ons on a joined node in the guest.
package addons_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest"
)

// allPods are kube-proxy, flannel, node-exporter, two of CoreDNS, PostgreSQL and its client.
const allPods = 7

func TestMain(m *testing.M) { testbed.Main(m) }

func TestAddOnsAndADatabaseRunAndReturnAfterAShutdownAndAPowerCut(t *testing.T) {
	c := startCluster(t)
	c.Apply(t, fmt.Sprintf(`---
{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: lvm}, spec: {disks: {paths: [%q]}, lvm: {}}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: lvm},
  provisioner: csi.berth.io, volumeBindingMode: WaitForFirstConsumer, parameters: {pool: lvm}}`, guest.MultipathDisk))
	c.Apply(t, testdata("database.yaml"))
	n := c.bootGuest(t)
	n.join()

	first := n.awaitPods(allPods, nil)
	n.awaitDatabase()
	n.mustQuery("create table numbers as select generate_series(1, 1000) as number")
	n.wantDataOnLVM()
	n.wantALateMountExported()

	// The images are in the store now, and loading them again is slow under emulation.
	n.Must(t, "sed", "-i", "s/ --image-archive .*//", "/etc/default/berth")
	t.Log("shutting down")
	check(t, n.Shutdown())
	check(t, n.Boot())

	second := n.awaitPods(allPods, first)
	n.wantNumbers("1000|500500")
	n.wantTheStopWasClean()
	n.wantDataOnLVM()
	n.wantALateMountExported()

	n.mustQuery("insert into numbers select generate_series(1001, 2000)")
	t.Log("cutting the power")
	n.CutPower()
	check(t, n.Boot())

	n.awaitPods(allPods, second)
	n.wantNumbers("2000|2001000")
	n.deleteDatabase()
}

func (n node) wantNumbers(countAndSum string) {
	n.t.Helper()
	n.awaitDatabase()
	if got := n.mustQuery("select count(*), sum(number) from numbers"); got != countAndSum {
		n.t.Errorf("the count and sum of the rows are %s, want %s", got, countAndSum)
	}
}

// query goes from a pod, through CoreDNS and kube-proxy's rules, over flannel's network.
func (n node) query(sql string) (string, error) {
	return n.Kubectl("", "exec", "client", "--", "psql", "--host=db", "--no-psqlrc", "--no-align", "--tuples-only", "--command="+sql, "postgres")
}

func (n node) mustQuery(sql string) string {
	n.t.Helper()
	out, err := n.query(sql)
	check(n.t, err)
	return out
}

// awaitDatabase allows for kube-proxy, which learns of a ready pod a moment later.
func (n node) awaitDatabase() {
	n.await("the Service to answer", func() error { _, err := n.query("select 1"); return err })
}

func (n node) wantDataOnLVM() {
	const script = `cat /sys/dev/block/$(busybox awk '$5 == "/data" { print $3 }' /proc/self/mountinfo)/dm/uuid`
	check(n.t, lacking(must(n.Kubectl("", "exec", "db-0", "--", "sh", "-ec", script)), "LVM-"))
}

// wantALateMountExported needs both the machine's process 1, whose mounts node-exporter lists, and their propagation to its container.
func (n node) wantALateMountExported() {
	n.Must(n.t, "mount", "--mkdir", "--types=tmpfs", "--options=size=12k", "late", "/srv/late")
	n.await("node-exporter to report a new mount", func() error {
		reply, err := http.Get(fmt.Sprintf("http://127.0.0.1:%d/metrics?collect[]=filesystem", exporterPort))
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		page, err := io.ReadAll(reply.Body)
		return errors.Join(err, lacking(string(page), `node_filesystem_size_bytes{device="late",device_error="",fstype="tmpfs",mountpoint="/srv/late"} 12288`))
	})
}

func (n node) wantTheStopWasClean() {
	// After a crash, PostgreSQL says that it was interrupted.
	check(n.t, lacking(must(n.Kubectl("", "logs", "db-0")), "database system was shut down at"))
	journal := n.Must(n.t, "journalctl", "--boot=-1", "--output=cat")
	_, stopping, _ := strings.Cut(journal, "Stopping berth.service")
	check(n.t, lacking(stopping, "berth.service: Deactivated successfully"))
	if strings.Contains(stopping, "Failed unmounting") {
		n.t.Errorf("a filesystem was busy:\n%s", stopping)
	}
}

// deleteDatabase shows that node-exporter, which sees every mount, keeps no volume in use.
func (n node) deleteDatabase() {
	must(n.Kubectl("", "delete", "statefulset/db", "pvc/data-db-0", "--wait=false"))
	n.await("the volume to go", func() error {
		if left := must(n.Admin.CoreV1().PersistentVolumes().List(n.t.Context(), metav1.ListOptions{})).Items; len(left) > 0 {
			return fmt.Errorf("%s is %s", left[0].Name, left[0].Status.Phase)
		}
		if mapped := n.Must(n.t, "dmsetup", "ls"); strings.Contains(mapped, "pvc") {
			return errors.New(mapped)
		}
		return nil
	})
	n.Must(n.t, "berth", "check")
}

// must is for calls that only a broken test bed fails.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func lacking(text, part string) error {
	if !strings.Contains(text, part) {
		return fmt.Errorf("%q is not in:\n%s", part, text)
	}
	return nil
}

func testdata(name string) string { return string(must(os.ReadFile(filepath.Join("testdata", name)))) }
