package stats_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/stats"
	"berth.io/berth/kubelet/internal/testbed/stubnode"
)

// pod runs two containers, and its runtime reports what a test sets.
type pod struct {
	*stats.Meter
	node   *stubnode.Node
	worker *stubnode.Worker
}

func newPod(t *testing.T) pod {
	n := stubnode.New(t)
	w := n.Start(stubnode.Pod(t, "p", "volumes: [{name: scratch, emptyDir: {}}], containers: [{name: a, volumeMounts: [{name: scratch, mountPath: /s}]}, {name: b}]"))
	w.Await(stubnode.Ready)
	return pod{&stats.Meter{Name: "node", Node: n.Node, Workers: n.Workers}, n, w}
}

// report gives each container that many seconds of CPU, and a memory and a layer of that many mebibytes.
func (p pod) report(amounts map[string]uint64) {
	reply := &runtimeapi.ListContainerStatsResponse{}
	for name, amount := range amounts {
		bytes := &runtimeapi.UInt64Value{Value: amount << 20}
		reply.Stats = append(reply.Stats, &runtimeapi.ContainerStats{
			Attributes: &runtimeapi.ContainerAttributes{Id: p.worker.State().Last(name).ID},
			Cpu:        &runtimeapi.CpuUsage{UsageCoreNanoSeconds: &runtimeapi.UInt64Value{Value: amount * 1e9}},
			Memory:     &runtimeapi.MemoryUsage{WorkingSetBytes: bytes}, WritableLayer: &runtimeapi.FilesystemUsage{UsedBytes: bytes},
		})
	}
	p.node.Stub.Intercept(func(request any) (any, error) {
		if _, ok := request.(*runtimeapi.ListContainerStatsRequest); ok {
			return reply, nil
		}
		return nil, nil
	})
}

func TestMetricsServerGetsEachContainerAndTheirSum(t *testing.T) {
	p, page := newPod(t), httptest.NewRecorder()
	p.report(map[string]uint64{"a": 1, "b": 2})
	stats.Metrics(p.Summary(t.Context())).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/", nil))
	for _, want := range []string{
		`container_cpu_usage_seconds_total{container="b",namespace="default",pod="p"} 2 `,
		`container_memory_working_set_bytes{container="a",namespace="default",pod="p"} 1.048576e+06 `,
		`container_start_time_seconds{container="a",namespace="default",pod="p"} `,
		`pod_cpu_usage_seconds_total{namespace="default",pod="p"} 3 `,
		"node_cpu_usage_seconds_total ", "node_memory_working_set_bytes ",
	} {
		if !strings.Contains(page.Body.String(), "\n"+want) {
			t.Errorf("the page lacks %s:\n%s", want, page.Body)
		}
	}
}

func TestCPUTimeNeverFallsAndHasARateFromTheSecondLook(t *testing.T) {
	p := newPod(t)
	for i, c := range []struct{ reading, want uint64 }{{5, 5}, {2, 5}, {3, 6}} {
		p.report(map[string]uint64{"a": c.reading, "b": 1})
		cpu := p.Summary(t.Context()).Pods[0].CPU
		if *cpu.UsageCoreNanoSeconds != (c.want+1)*1e9 || (cpu.UsageNanoCores == nil) != (i == 0) {
			t.Errorf("after a reading of %d s the pod has used %d ns, at the rate %v", c.reading, *cpu.UsageCoreNanoSeconds, cpu.UsageNanoCores)
		}
	}
}

func TestWhatCannotBeMeasuredIsLeftOutAndNotZero(t *testing.T) {
	p := newPod(t)
	p.report(map[string]uint64{"a": 1})
	got := p.Summary(t.Context()).Pods[0]
	if got.CPU != nil || got.Memory != nil || len(got.Containers) != 2 {
		t.Errorf("the pod is %+v", got)
	}
	for _, c := range got.Containers {
		testbed.WantEqual(t, c.Name+" is measured", c.Memory != nil, c.Name == "a")
	}
}

func TestEvictionSeesAPodsMemoryFilesLogsAndLayers(t *testing.T) {
	p := newPod(t)
	p.report(map[string]uint64{"a": 1, "b": 2})
	testbed.WantEqual(t, "memory", p.Memory(t.Context()), map[types.UID]int64{"p": 3 << 20})
	runs, err := p.worker.Runs("b")
	testbed.Check(t, err)
	data := []byte(strings.Repeat("x", 1<<20))
	testbed.Check(t, os.WriteFile(runs[0].LogFile, data, 0o600), os.WriteFile(filepath.Join(p.node.Volumes.EmptyDirs(p.worker.Pod(), "")["scratch"], "f"), data, 0o600))
	s := p.Storage(t.Context(), p.Workers())["p"]
	if s.EmptyDirs["scratch"].Bytes>>20 != 1 || s.Logs["b"].Bytes>>20 != 1 || s.Logs["a"].Bytes>>20 != 0 || s.Layers["b"].Bytes != 2<<20 {
		t.Errorf("the pod stores %+v", s)
	}
}
