package disks_test

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/stubkubelet"
)

// endpoint returns the address that a daemon chose for --listen 127.0.0.1:0.
func endpoint(t *testing.T, b *berthnode.Berth) string {
	t.Helper()
	return regexp.MustCompile(`address=(\S+)`).FindStringSubmatch(awaitText(t, b.Log, "serving metrics"))[1]
}

func get(t *testing.T, address, path string) (status int, body string) {
	t.Helper()
	response, err := new(http.Client{Transport: new(http.Transport{DisableKeepAlives: true})}).Get("http://" + address + path)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		t.Fatal(err)
	}
	return response.StatusCode, string(text)
}

// sample returns the value of the one series of that name that has all these labels.
func sample(t *testing.T, page, name string, labels ...string) float64 {
	t.Helper()
	var values []float64
	for line := range strings.Lines(page) {
		fields := strings.Fields(line)
		matches := strings.HasPrefix(line, name+"{") || strings.HasPrefix(line, name+" ")
		for _, label := range labels {
			matches = matches && strings.Contains(line, label)
		}
		if value, err := strconv.ParseFloat(fields[len(fields)-1], 64); matches && err == nil {
			values = append(values, value)
		}
	}
	if len(values) != 1 {
		t.Fatalf("%d series of %s have %q:\n%s", len(values), name, labels, page)
	}
	return values[0]
}

const claimant = `---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: raw}
provisioner: csi.berth.io
parameters: {pool: raw}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {storageClassName: raw, accessModes: [ReadWriteOnce], resources: {requests: {storage: 8Mi}}}
`

func TestMetricsTellSpaceAndWhoseIOItIs(t *testing.T) {
	disks := []*testbed.Disk{testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes), formatted(t)}
	b := berthnode.New(t).Start("--listen", "127.0.0.1:0")
	b.Apply(pool("raw", "Wipe", disks...) + claimant + tenant("scratch", oneDisk) + tenant("db", "") +
		"      volumeMounts: [{name: data, mountPath: /data}]\n  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]\n")
	address := endpoint(t, b)
	_, before := get(t, address, "/metrics")
	b.Shell("scratch", "dd if=/dev/urandom of=$BERTH_DISKS bs=1M count=3 conv=fsync status=none")
	b.Shell("db", "dd if=/dev/urandom of=/data/file bs=1M count=2 conv=fsync status=none")
	_, page := get(t, address, "/metrics")

	grew := func(name string, labels ...string) float64 {
		return sample(t, page, name, labels...) - sample(t, before, name, labels...)
	}
	if got := grew("berth_disk_written_bytes_total", `namespace="default"`, `pod="scratch"`, `container="main"`); got != 3<<20 {
		t.Errorf("the disk by limit took %v bytes", got)
	}
	if got := grew("berth_disk_written_bytes_total", `namespace="default"`, `pod="db"`, `persistentvolumeclaim="data"`, `container="main"`); got < 2<<20 {
		t.Errorf("the claim's disk took %v bytes", got)
	}
	if got := grew("berth_volume_used_bytes", `persistentvolumeclaim="data"`); got < 2<<20 {
		t.Errorf("the volume's use grew by %v bytes", got)
	}
	for _, c := range []struct {
		name, label string
		want        float64
	}{
		{"berth_pool_capacity_bytes", `pool="raw"`, 3 * diskBytes},
		{"berth_pool_free_bytes", `pool="raw"`, diskBytes},
		{"berth_pool_free_disks", `pool="raw"`, 1},
		{"berth_disk_state", fmt.Sprintf(`device=%q,disk="loop:%s",pool="raw",state="Foreign"`, disks[3].Path, disks[3].File), 1},
		{"berth_volume_state", `state="InUse"`, 1},
		{"berth_devices_held", `pod="scratch",resource="disk.berth.io/raw"`, 1},
		{"berth_holders_known", "", 1},
	} {
		if got := sample(t, page, c.name, c.label); got != c.want {
			t.Errorf("%s{%s} is %v, want %v", c.name, c.label, got, c.want)
		}
	}
	manual := string(read(t, testbed.Checkout()+"/docs/reference/metrics.md"))
	for _, name := range regexp.MustCompile(`# TYPE (berth_\w+)`).FindAllStringSubmatch(page, -1) {
		if !strings.Contains(manual, "`"+name[1]+"`") {
			t.Errorf("the manual lacks %s", name[1])
		}
	}
}

func TestAnAgentIsAliveWithoutItsKubeletAndReadyWithIt(t *testing.T) {
	dir := t.TempDir()
	b := startAgent(berthnode.New(t), dir, "--listen", "127.0.0.1:0")
	address := endpoint(t, b)
	expect := func(path string, want int) string {
		t.Helper()
		status, body := get(t, address, path)
		if status != want {
			t.Errorf("%s answers %d, want %d: %s", path, status, want, body)
		}
		return body
	}
	expect("/healthz", http.StatusOK)
	expect("/health", http.StatusOK)
	expect("/readyz", http.StatusServiceUnavailable)
	if sample(t, expect("/metrics", http.StatusOK), "berth_holders_known") != 0 {
		t.Error("holders are known with no kubelet")
	}
	stubkubelet.Start(t, kubeletdir.Dir(dir).DevicePlugins())
	expect("/readyz", http.StatusOK)
	ends(t, b.Run("", "agent", "--root", t.TempDir(), "--kubelet-dir", t.TempDir(), "--listen", address), 1, "address already in use")
}
