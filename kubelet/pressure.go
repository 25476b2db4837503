package kubelet

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/eviction"
	"berth.io/berth/kubelet/internal/images"
	"berth.io/berth/kubelet/internal/stats"
	"berth.io/berth/kubelet/internal/worker"
)

// Pressure says what a kubelet keeps free, by removing images that it pulled and
// by evicting pods. With no Kubeconfig, it evicts only the pods that cause a shortage.
type Pressure struct {
	// MinFreeMemory defaults to 100Mi.
	MinFreeMemory *Threshold
	// MinFreeDisk holds for the filesystems of KubeletDir and of the images. It
	// defaults to 10%, and with no Kubeconfig to at most 1Gi.
	MinFreeDisk *Threshold
	// Period is how long pressure outlasts a shortage. It defaults to five minutes,
	// or one with no Kubeconfig.
	Period time.Duration
	// ImageDir is on the images' filesystem. The default is what the runtime says.
	ImageDir string
	// KeepImages names images that are never to be removed, even if they were once pulled. Any pod may use them.
	KeepImages []string
}

// DiskThreshold returns MinFreeDisk, or its default for a kubelet that is in a cluster or is not.
func (p Pressure) DiskThreshold(inCluster bool) Threshold {
	switch {
	case p.MinFreeDisk != nil:
		return *p.MinFreeDisk
	case inCluster:
		return Threshold{Percent: 10}
	}
	return Threshold{Bytes: units.Gi, Percent: 10}
}

// Threshold is an amount that must stay free: the lesser of the fields that are
// set. With neither, nothing must.
type Threshold struct {
	Bytes   int64
	Percent float64
}

func (t Threshold) valid() bool { return t.Bytes >= 0 && t.Percent >= 0 && t.Percent < 100 }

// openPressure needs the runtime.
func (k *Kubelet) openPressure(ctx context.Context) error {
	given, period := k.options.Pressure, 5*time.Minute
	if k.membership == nil {
		period = time.Minute
	}
	memory, disk := *cmp.Or(given.MinFreeMemory, &Threshold{Bytes: 100 * units.Mi}), given.DiskThreshold(k.membership != nil)
	if !memory.valid() || !disk.valid() || given.Period < 0 {
		return fmt.Errorf("the Pressure has thresholds %v and %v and Period %v; none may be negative, nor a Percent 100", memory, disk, given.Period)
	}
	k.meter = &stats.Meter{Name: k.options.Nodename, Node: k.node, Workers: k.snapshot}
	k.node.Images = images.Pulled{Dir: filepath.Join(k.options.KubeletDir, "pulled-images"), Runtime: k.node.Runtime}
	logDir := ""
	if dir := k.options.ContainerLogDir; dir != "" {
		logDir = filepath.Join(dir, "pods")
	}
	k.pressure = eviction.New(eviction.Config{
		Memory: eviction.Threshold(memory), Disk: eviction.Threshold(disk), Period: cmp.Or(given.Period, period),
		Shared: k.membership == nil, Proc: "/proc", Dir: k.options.KubeletDir, LogDir: logDir, Log: k.options.Logger,
	}, evictionNode{k})
	var err error
	if k.node.ImageAccess, err = images.OpenAccess(ctx, filepath.Join(k.options.KubeletDir, "image-access"), k.node.Images, given.KeepImages); err != nil {
		return err
	}
	return k.node.Images.Keep(ctx, given.KeepImages)
}

// watchPressure waits for the pods, whose images would otherwise seem unused.
func (k *Kubelet) watchPressure(ctx context.Context) {
	select {
	case <-k.started:
		k.pressure.Run(ctx)
	case <-ctx.Done():
	}
}

// withholdMinimums keeps a scheduler from promising pods what they would be evicted for using.
func (k *Kubelet) withholdMinimums(allocatable corev1.ResourceList) {
	for name, minimum := range map[corev1.ResourceName]eviction.Threshold{corev1.ResourceMemory: k.pressure.Memory, corev1.ResourceEphemeralStorage: k.pressure.Disk} {
		capacity, offered := k.node.Capacity[name], allocatable[name]
		allocatable[name] = *resource.NewQuantity(max(0, offered.Value()-minimum.Of(capacity.Value())), resource.BinarySI)
	}
}

// admitUnderPressure gives upstream kubelet's reason to a pod that it fails.
func (k *Kubelet) admitUnderPressure(w *worker.Worker) error {
	err := k.pressure.Admit(evictionNode{k}.pod(w))
	switch {
	case err == nil:
		return nil
	case k.hasOnlyThisNode(w.Pod()):
		return worker.Postpone("NodePressure", err)
	}
	return worker.Refuse(podspec.ReasonEvicted, err)
}

// evictionNode is a kubelet as its eviction.Monitor sees it.
type evictionNode struct{ *Kubelet }

func (p evictionNode) pod(w *worker.Worker) eviction.Pod {
	pod := eviction.Pod{Pod: w.Pod(), Ran: w.Ran()}
	pod.Static = p.membership != nil && pod.ResourceVersion == ""
	switch vacated := w.Released(); {
	case !vacated && (w.Evicting() || podspec.Ended(pod.Pod)):
		pod.Stage = eviction.Leaving
	case !vacated:
		pod.Stage = eviction.Active
	case len(w.State().Sandboxes) == 0:
		pod.Stage = eviction.Discarded
	case w.Status().Reason == podspec.ReasonEvicted:
		pod.Stage = eviction.Evicted
	default:
		pod.Stage = eviction.Finished
	}
	return pod
}

func (p evictionNode) Pods() (pods []eviction.Pod) {
	for _, w := range p.snapshot() {
		pods = append(pods, p.pod(w))
	}
	return pods
}

func (p evictionNode) workersOf(pods ...eviction.Pod) []*worker.Worker {
	return slices.DeleteFunc(p.snapshot(), func(w *worker.Worker) bool {
		return !slices.ContainsFunc(pods, func(pod eviction.Pod) bool { return pod.UID == w.UID() })
	})
}

func (p evictionNode) Memory(ctx context.Context) map[types.UID]int64 { return p.meter.Memory(ctx) }

func (p evictionNode) Storage(ctx context.Context, pods []eviction.Pod) map[types.UID]eviction.Storage {
	return p.meter.Storage(ctx, p.workersOf(pods...))
}

func (evictionNode) Filesystem(path string) (eviction.Filesystem, error) {
	return eviction.StatFilesystem(path)
}

func (p evictionNode) ImageDir(ctx context.Context) string {
	if dir := p.options.Pressure.ImageDir; dir != "" {
		return dir
	}
	return p.node.Runtime.ImageDir(ctx)
}

func (p evictionNode) RemoveImages(ctx context.Context, more func() bool) error {
	var wanted []string
	for _, w := range p.snapshot() {
		// On one machine an evicted pod comes back here, perhaps with no network.
		if !w.Released() || p.membership == nil {
			wanted = append(wanted, imagesOf(w.Pod())...)
		}
	}
	removed, err := p.node.Images.Collect(ctx, wanted, more)
	for _, image := range removed {
		p.options.Logger.Info("removed an unused image, to make space", "names", image.RepoTags, "id", image.Id)
	}
	return err
}

func imagesOf(pod *corev1.Pod) (names []string) {
	for c := range podspec.Containers(&pod.Spec, nil) {
		names = append(names, c.Image)
	}
	return names
}

func (p evictionNode) Evict(pod eviction.Pod, message string, shortage bool) {
	for _, w := range p.workersOf(pod) {
		w.Evict(worker.Eviction{Message: message, Disruption: shortage})
	}
}

func (p evictionNode) Discard(ctx context.Context, pod eviction.Pod) error {
	for _, w := range p.workersOf(pod) {
		if err := w.Discard(ctx); err != nil {
			return fmt.Errorf("cannot remove the containers of pod %s/%s: %w", pod.Namespace, pod.Name, err)
		}
	}
	return nil
}

func (p evictionNode) PressureChanged() { p.nodeChanged() }
