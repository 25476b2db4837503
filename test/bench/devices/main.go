// Command devices measures a real berth agent as a kubelet sees it: how soon it
// offers what is plugged in, how it scales, and what it costs while idle.
package main

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/stubkubelet"
)

const (
	samples      = 100
	fuseShares   = 5000
	diskResource = v1alpha1.DiskResourcePrefix + "raw"
	pathResource = "example.com/plug"
	// address is free, since the test bed has a network of its own.
	address = "127.0.0.1:8080"
	// patience is less than the rescan period, so a missed event fails the run
	// instead of hiding above the 99th percentile.
	patience = 20 * time.Second
	// idleWindow spans every timer of the agent but its rescan.
	idleWindow = 6 * time.Second
)

var memoryOnly = flag.Bool("memory", false, "measure only the idle agent")

// The test bed's helpers report to a testing.T, so the benchmark runs as one test.
func main() {
	testbed.Run(func() int {
		testing.Main(regexp.MatchString, []testing.InternalTest{{Name: "devices", F: measure}}, nil, nil)
		return 0
	})
}

func measure(t *testing.T) {
	r := newRig(t)
	memory, faults := r.idle()
	results := []bench.Result{
		bench.AtMost("idle: anonymous memory (MiB)", memory.Anonymous, 25),
		bench.Figure("idle: PSS (MiB)", memory.PSS),
		bench.AtMost("idle work of child processes (page faults)", faults, 0),
	}
	if !*memoryOnly {
		results = append(results,
			bench.AtMost("new disk advertised, p99 (ms)", p99(r.plugDisk), 250),
			bench.AtMost("new device advertised, p99 (ms)", p99(r.plugDevice), 250),
			bench.AtMost("re-registration after a kubelet restart, p99 (ms)", p99(r.restartKubelet), 100),
		)
		r.berth.Stop()
		few, many := startUp(t, 100), startUp(t, 1000)
		results = append(results, bench.AtMostTimes("start until 1,000 simulated disks are advertised, against 100 (ms)", many, few, 12))
	}
	must(t, bench.Report(results))
	proc, err := procfs.NewDefaultFS()
	must(t, err)
	load, err := proc.LoadAvg()
	must(t, err)
	fmt.Printf("The load average is %.1f.\n", load.Load1)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func p99(once func() time.Duration) float64 {
	times := make([]time.Duration, samples)
	for i := range times {
		times[i] = once()
	}
	return bench.Milliseconds(bench.Percentile(times, 99))
}

// await polls closely, where testbed.Eventually would back off and add to the figure.
func await(t *testing.T, kubelet *stubkubelet.Kubelet, resource string, healthy int) {
	t.Helper()
	for deadline := time.Now().Add(patience); len(kubelet.Healthy(resource)) != healthy; time.Sleep(500 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%s has not come to %d healthy devices", resource, healthy)
		}
	}
}

// poolFile writes a Pool of the disks that the glob names, and returns its path.
func poolFile(t *testing.T, glob string) string {
	path := filepath.Join(t.TempDir(), "pool.yaml")
	must(t, os.WriteFile(path, fmt.Appendf(nil, `{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: raw},
  spec: {disks: {paths: [%q]}, whole: {via: [DevicePlugin], afterUse: Keep}}}`, glob), 0o600))
	return path
}

// rig is an agent with FUSE, metrics, one disk and one device, and its kubelet.
type rig struct {
	t       *testing.T
	berth   *berthnode.Berth
	kubelet *stubkubelet.Kubelet
	// plugins is the kubelet's directory for them. Whatever is linked in bay is offered.
	plugins, bay string
	spare        *testbed.Disk
}

func newRig(t *testing.T) *rig {
	dir := t.TempDir()
	r := &rig{t: t, plugins: kubeletdir.Dir(dir).DevicePlugins(), bay: t.TempDir(), spare: testbed.NewDisk(t, 16<<20)}
	r.spare.Detach(t)
	must(t, os.Symlink(r.spare.Link(), filepath.Join(r.bay, "disk-1")))
	must(t, os.Symlink(testbed.NewDisk(t, 16<<20).Link(), filepath.Join(r.bay, "disk-0")))
	must(t, os.Symlink("/dev/null", filepath.Join(r.bay, "plug-0")))
	r.kubelet = stubkubelet.Start(t, r.plugins)
	r.berth = berthnode.New(t).StartDaemon("agent", "--kubelet-dir", dir, "--listen", address,
		"--pools", poolFile(t, r.bay+"/disk-*"),
		"--domain", "example.com", "--device", fmt.Sprintf("{name: plug, groups: [{paths: [{path: %q}]}]}", r.bay+"/plug-*"))
	r.awaitAll()
	return r
}

func (r *rig) awaitAll() {
	await(r.t, r.kubelet, diskResource, 1)
	await(r.t, r.kubelet, pathResource, 1)
	await(r.t, r.kubelet, v1alpha1.FuseResource, fuseShares)
}

// idle returns the agent's memory, and the page faults of its children,
// which the kernel adds up as they end. No program runs without one.
func (r *rig) idle() (_ bench.Memory, faults float64) {
	childFaults := func() float64 {
		process, err := procfs.NewProc(r.berth.PID())
		must(r.t, err)
		stat, err := process.Stat()
		must(r.t, err)
		return float64(stat.CMinFlt)
	}
	page, err := http.Get("http://" + address + "/metrics") // An idle agent is still scraped.
	must(r.t, err)
	must(r.t, page.Body.Close())
	time.Sleep(time.Second) // The first scan's probes end.
	before := childFaults()
	time.Sleep(idleWindow)
	memory, err := bench.MeasureMemory(r.berth.PID())
	must(r.t, err)
	return memory.Alone, childFaults() - before
}

// plugDisk counts losetup's own time too, since the disk appears while it runs.
func (r *rig) plugDisk() time.Duration {
	start := time.Now()
	r.spare.Attach(r.t)
	await(r.t, r.kubelet, diskResource, 2)
	took := time.Since(start)
	r.spare.Detach(r.t)
	await(r.t, r.kubelet, diskResource, 1)
	return took
}

func (r *rig) plugDevice() time.Duration {
	start, path := time.Now(), filepath.Join(r.bay, "plug-1")
	must(r.t, os.Symlink("/dev/zero", path))
	await(r.t, r.kubelet, pathResource, 2)
	took := time.Since(start)
	must(r.t, os.Remove(path))
	await(r.t, r.kubelet, pathResource, 1)
	return took
}

// restartKubelet lasts until every resource is listed again.
func (r *rig) restartKubelet() time.Duration {
	r.kubelet.Stop()
	sockets, err := filepath.Glob(filepath.Join(r.plugins, "*.sock"))
	must(r.t, err)
	for _, path := range sockets {
		must(r.t, os.RemoveAll(path))
	}
	start := time.Now()
	r.kubelet = stubkubelet.Start(r.t, r.plugins)
	r.awaitAll()
	return time.Since(start)
}
