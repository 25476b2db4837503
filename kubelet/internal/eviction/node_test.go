package eviction_test

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/kubelet/internal/eviction"
)

const (
	mi, gi = units.Mi, units.Gi

	memorySize, diskSize, diskInodes = 8 * gi, 100 * gi, 1_000_000
	imageSize                        = 2 * gi
)

// use is what a pod holds. Only a discard frees its layer and logs.
type use struct{ memory, scratch, files, layer, logs int64 }

// node is a machine in a bubble of fake time, whose free space follows from what its pods hold.
type node struct {
	*eviction.Monitor
	t    *testing.T
	proc string

	mu   sync.Mutex
	pods []eviction.Pod
	uses map[types.UID]use
	// others is what the rest of the machine takes, claims included.
	others use
	// apart puts images and layers on a filesystem of their own.
	apart bool
	// logsApart does that for logs.
	logsApart bool
	// relief makes others' memory go while the pods' is being measured.
	relief   bool
	images   int64
	done     []string
	messages []string
	changes  int
}

// simulate runs a test beside a Monitor that keeps 100Mi of memory and 10% of disk, or 1Gi if shared.
func simulate(t *testing.T, shared bool, test func(*node)) {
	synctest.Test(t, func(t *testing.T) {
		n := &node{t: t, proc: t.TempDir(), uses: map[types.UID]use{}}
		config := eviction.Config{
			Memory: eviction.Threshold{Bytes: 100 * mi}, Disk: eviction.Threshold{Percent: 10}, Period: 5 * time.Minute,
			Shared: shared, Proc: n.proc, Dir: "/kubelet", LogDir: "/logs", Log: slog.New(slog.DiscardHandler),
		}
		if shared {
			config.Disk.Bytes = gi
		}
		n.Monitor = eviction.New(config, n)
		n.change(func() {})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go n.Run(ctx)
		synctest.Wait()
		test(n)
	})
}

func (n *node) total() (sum use) {
	for _, u := range append(slices.Collect(maps.Values(n.uses)), n.others) {
		sum = use{sum.memory + u.memory, sum.scratch + u.scratch, sum.files + u.files, sum.layer + u.layer, sum.logs + u.logs}
	}
	return sum
}

func (n *node) change(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	meminfo := fmt.Sprintf("MemTotal: %d kB\nMemFree: 0 kB\nMemAvailable: %d kB\n", memorySize>>10, (memorySize-n.total().memory)>>10)
	path := filepath.Join(n.proc, "meminfo")
	if os.WriteFile(path+".new", []byte(meminfo), 0o600) != nil || os.Rename(path+".new", path) != nil {
		n.t.Error("cannot write", path)
	}
}

func newPod(t *testing.T, name, spec string) eviction.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}}
	if err := yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec); err != nil {
		t.Fatal(err)
	}
	return eviction.Pod{Pod: pod}
}

func (n *node) add(name, spec string, u use, edits ...func(*eviction.Pod)) {
	pod := newPod(n.t, name, spec)
	for _, edit := range edits {
		edit(&pod)
	}
	n.change(func() { n.pods, n.uses[pod.UID] = append(n.pods, pod), u })
}

func (n *node) set(name string, u use) { n.change(func() { n.uses[types.UID(name)] = u }) }

// leaveMemory and leaveDisk have the rest of the machine take all but that much.
func (n *node) leaveMemory(free int64) {
	n.change(func() { n.others.memory += memorySize - n.total().memory - free })
}

func (n *node) leaveDisk(free int64) {
	fs, _ := n.Filesystem("/kubelet")
	n.change(func() { n.others.scratch += fs.FreeBytes - free })
}

// expect lets time pass, and compares what was done in it, and the conditions that then hold.
func (n *node) expect(wait time.Duration, done, conditions string) {
	n.t.Helper()
	time.Sleep(wait)
	synctest.Wait()
	var holding []string
	for _, c := range n.Conditions() {
		if c.Status == corev1.ConditionTrue {
			holding = append(holding, string(c.Type))
		}
	}
	n.change(func() {
		n.t.Helper()
		if got, held := strings.Join(n.done, ", "), strings.Join(holding, " "); got != done || held != conditions {
			n.t.Errorf("got %q under %q, want %q under %q", got, held, done, conditions)
		}
		n.done = nil
	})
}

func (n *node) said(want string) {
	n.t.Helper()
	n.change(func() {
		n.t.Helper()
		if !slices.Contains(n.messages, want) {
			n.t.Errorf("%q is not among %q", want, n.messages)
		}
	})
}

func (n *node) Pods() []eviction.Pod {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.pods)
}

func (n *node) Memory(context.Context) map[types.UID]int64 {
	n.change(func() {
		if n.relief {
			n.others.memory = 0
		}
	})
	n.mu.Lock()
	defer n.mu.Unlock()
	all := map[types.UID]int64{}
	for uid, u := range n.uses {
		all[uid] = u.memory
	}
	return all
}

func (n *node) Storage(_ context.Context, pods []eviction.Pod) map[types.UID]eviction.Storage {
	n.mu.Lock()
	defer n.mu.Unlock()
	all := map[types.UID]eviction.Storage{}
	for _, pod := range pods {
		u := n.uses[pod.UID]
		all[pod.UID] = eviction.Storage{
			EmptyDirs: map[string]eviction.Amount{"tmp": {Bytes: u.scratch, Inodes: u.files}},
			Layers:    map[string]eviction.Amount{"c": {Bytes: u.layer}}, Logs: map[string]eviction.Amount{"c": {Bytes: u.logs}},
		}
	}
	return all
}

func (n *node) Filesystem(path string) (eviction.Filesystem, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	fs, u := eviction.Filesystem{Bytes: diskSize, FreeBytes: diskSize, Inodes: diskInodes, FreeInodes: diskInodes}, n.total()
	if path == "/logs" && n.logsApart {
		fs.Device, fs.FreeBytes = 2, fs.FreeBytes-u.logs
		return fs, nil
	} else if path == "/logs" {
		path = "/kubelet"
	}
	if n.logsApart {
		u.logs = 0
	}
	if path == "/kubelet" || !n.apart {
		fs.Device, fs.FreeBytes, fs.FreeInodes = 1, fs.FreeBytes-u.scratch-u.logs, fs.FreeInodes-u.files
	}
	if path == "/images" || !n.apart {
		fs.FreeBytes -= u.layer + n.images*imageSize
	}
	return fs, nil
}

func (*node) ImageDir(context.Context) string { return "/images" }

func (n *node) RemoveImages(_ context.Context, more func() bool) error {
	for left := true; left && more(); {
		n.change(func() {
			if left = n.images > 0; left {
				n.images, n.done = n.images-1, append(n.done, "image")
			}
		})
	}
	return nil
}

func (n *node) advance(pod eviction.Pod, stage eviction.Stage, left func(use) use) {
	n.change(func() {
		n.pods[slices.IndexFunc(n.pods, func(p eviction.Pod) bool { return p.UID == pod.UID })].Stage = stage
		n.uses[pod.UID] = left(n.uses[pod.UID])
	})
}

// Evict takes longer than the Monitor waits between looks.
func (n *node) Evict(pod eviction.Pod, message string, _ bool) {
	n.change(func() { n.done, n.messages = append(n.done, pod.Name), append(n.messages, message) })
	n.advance(pod, eviction.Leaving, func(u use) use { return u })
	time.AfterFunc(5*time.Second, func() {
		n.advance(pod, eviction.Evicted, func(u use) use { return use{layer: u.layer, logs: u.logs} })
	})
}

func (n *node) Discard(_ context.Context, pod eviction.Pod) error {
	if pod.Stage != eviction.Evicted {
		n.change(func() { n.done = append(n.done, "remains of "+pod.Name) })
	}
	n.advance(pod, eviction.Discarded, func(use) use { return use{} })
	return nil
}

func (n *node) PressureChanged() { n.change(func() { n.changes++ }) }
