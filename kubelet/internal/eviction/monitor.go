// Package eviction keeps a node from running out of memory or disk, and pods within
// their storage limits. It decides, and its Node acts. It never counts or frees a claim.
package eviction

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/logonce"
)

const (
	// lookEvery is how often the signals are read, which costs next to nothing.
	lookEvery = 2 * time.Second
	// restFactor keeps measuring pods to a twentieth of the time.
	restFactor = 20
	// leaveTime is how long an evicted pod has to free its share, before another may follow it.
	leaveTime = 30 * time.Second
)

// Node is the machine and its pods. Its methods are called concurrently.
type Node interface {
	Pods() []Pod
	// Memory returns the working sets of the pods that run.
	Memory(ctx context.Context) map[types.UID]int64
	Storage(ctx context.Context, pods []Pod) map[types.UID]Storage
	Filesystem(path string) (Filesystem, error)
	// ImageDir returns a path on the filesystem of images, or "" if none is known.
	ImageDir(ctx context.Context) string
	// RemoveImages removes unused images, one at a time, while it is asked for more.
	RemoveImages(ctx context.Context, more func() bool) error
	// Evict makes an Active pod Leaving, for a shortage or else for a limit of its own.
	Evict(pod Pod, message string, shortage bool)
	// Discard removes the containers and logs of a pod that has ended.
	Discard(ctx context.Context, pod Pod) error
	// PressureChanged says that Conditions and Admit have new answers.
	PressureChanged()
}

// Config says what a Monitor keeps free.
type Config struct {
	Memory, Disk Threshold
	// Period is how long pressure outlasts the shortage.
	Period time.Duration
	// Shared says that the machine has other uses, and its pods nowhere else to go. A
	// shortage is then pressure only if they caused it.
	Shared bool
	// Proc is where procfs is mounted, and Dir holds pods' files and logs.
	Proc, Dir string
	// LogDir, if it is set and exists, holds the logs instead.
	LogDir string
	Log    *slog.Logger
}

// Monitor watches one node. Its methods may be called concurrently with Run.
type Monitor struct {
	Config
	node Node

	mu        sync.Mutex
	pressures map[corev1.NodeConditionType]pressure
}

// pressure is the last shortage behind a condition.
type pressure struct {
	signal
	at time.Time
}

// New returns a Monitor that has seen no pressure.
func New(config Config, node Node) *Monitor {
	return &Monitor{Config: config, node: node, pressures: map[corev1.NodeConditionType]pressure{}}
}

// Run watches until ctx ends. Memory never waits for a walk of pods' files.
func (m *Monitor) Run(ctx context.Context) {
	var watches sync.WaitGroup
	memory, disk := &memoryWatch{Monitor: m}, &diskWatch{Monitor: m, surveys: pace{time.Now().Add(firstSurvey)}}
	watches.Go(func() { m.watch(ctx, corev1.NodeMemoryPressure, memory.look) })
	watches.Go(func() { m.watch(ctx, corev1.NodeDiskPressure, disk.look) })
	watches.Wait()
}

// watch repeats look, and logs each new trouble that it returns.
func (m *Monitor) watch(ctx context.Context, kind corev1.NodeConditionType, look func(context.Context) error) {
	var failures logonce.Filter
	for {
		if err := look(ctx); failures.Fresh(err) && ctx.Err() == nil {
			m.Log.Warn(err.Error())
		}
		m.expire(kind)
		if async.Sleep(ctx, lookEvery) != nil {
			return
		}
	}
}

// pace spaces out a measurement by what it costs.
type pace struct{ next time.Time }

func (p *pace) due() bool { return !time.Now().Before(p.next) }

// rest follows a measurement that started at began.
func (p *pace) rest(began time.Time, least time.Duration) {
	p.next = time.Now().Add(max(least, restFactor*time.Since(began)))
}

// raiseCondition begins or prolongs the signal's condition.
func (m *Monitor) raiseCondition(s signal) {
	m.mu.Lock()
	_, already := m.pressures[s.condition()]
	m.pressures[s.condition()] = pressure{s, time.Now()}
	m.mu.Unlock()
	if !already {
		m.Log.Warn(s.String(), "condition", s.condition())
		m.node.PressureChanged()
	}
}

func (m *Monitor) expire(kind corev1.NodeConditionType) {
	m.mu.Lock()
	p, pressed := m.pressures[kind]
	over := pressed && time.Since(p.at) >= max(m.Period, lookEvery)
	if over {
		delete(m.pressures, kind)
	}
	m.mu.Unlock()
	if over {
		m.Log.Info("the pressure is over", "condition", kind)
		m.node.PressureChanged()
	}
}

// evict returns once the pod has let go, or has had its time. The shortage is
// taken to last until then.
func (m *Monitor) evict(ctx context.Context, s signal, h holder) {
	m.raiseCondition(s)
	m.node.Evict(h.Pod, h.message(s), true)
	leaving := func(p Pod) bool { return p.UID == h.UID && p.Stage == Leaving }
	for deadline := time.Now().Add(leaveTime); time.Now().Before(deadline) && slices.ContainsFunc(m.node.Pods(), leaving); {
		if async.Sleep(ctx, 100*time.Millisecond) != nil {
			return
		}
	}
	m.raiseCondition(s)
}

// Conditions returns the Node's MemoryPressure and DiskPressure, with upstream kubelet's reasons.
func (m *Monitor) Conditions() []corev1.NodeCondition {
	conditions := []corev1.NodeCondition{
		{Type: corev1.NodeMemoryPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientMemory", Message: "the node has enough memory"},
		{Type: corev1.NodeDiskPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasNoDiskPressure", Message: "the node has enough disk"},
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, reason := range []string{"KubeletHasInsufficientMemory", "KubeletHasDiskPressure"} {
		c := &conditions[i]
		if p, pressed := m.pressures[c.Type]; pressed {
			// A figure that changes would have the Node written at every heartbeat.
			c.Status, c.Reason, c.Message = corev1.ConditionTrue, reason, fmt.Sprint("the node is low on ", p.resource)
		}
	}
	return conditions
}

// Admit says why a new pod may not start now.
func (m *Monitor) Admit(pod Pod) error {
	for _, c := range m.Conditions() {
		if c.Status == corev1.ConditionTrue && !pod.exempt() && (c.Type == corev1.NodeDiskPressure || !pod.toleratesMemoryPressure()) {
			return fmt.Errorf("the node has %s, until it has had enough for %v", c.Type, m.Period)
		}
	}
	return nil
}

var errNoMemoryVictim = errors.New("the node is low on memory, and no pod is evicted, since none that may be is the cause")

type memoryWatch struct {
	*Monitor
	measuring pace
}

func (w *memoryWatch) look(ctx context.Context) error {
	s, err := readMemory(w.Proc, w.Memory)
	if err != nil {
		return fmt.Errorf("cannot measure memory: %w", err)
	}
	if !s.short() {
		return nil
	}
	if !w.Shared {
		w.raiseCondition(s)
	}
	if !w.measuring.due() {
		return errNoMemoryVictim
	}
	began, used := time.Now(), w.node.Memory(ctx)
	var holders []holder
	var total int64
	for _, pod := range w.node.Pods() {
		if total += used[pod.UID]; pod.Stage == Active {
			holders = append(holders, holder{pod, used[pod.UID]})
		}
	}
	h, found := victim(s, holders)
	if !found || w.Shared && 2*total < s.capacity-s.free {
		w.measuring.rest(began, 0)
		return errNoMemoryVictim
	}
	// Measuring is slow while memory is short, and the kernel may have killed the cause meanwhile.
	if s, err = readMemory(w.Proc, w.Memory); err != nil || !s.short() {
		return err
	}
	w.evict(ctx, s, h)
	return nil
}
