package eviction

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

const (
	// measureEvery is how often, at most, limits are checked and images looked for.
	measureEvery = 10 * time.Second
	// A shared node surveys its pods while it has space, to know later which have grown.
	// The first survey waits for a runtime that has just started to measure its layers.
	firstSurvey = 30 * time.Second
	surveyEvery = 5 * time.Minute
)

var errNoDiskVictim = errors.New("the node is low on disk, and no pod is evicted, since none that may be is the cause")

type diskWatch struct {
	*Monitor
	imageDir string
	// before is the last survey, and nil until the first.
	before map[types.UID]Storage

	limits, images, logs, surveys, measuring pace
}

// look frees what nobody needs before it evicts, and evicts one pod at most for a shortage.
func (w *diskWatch) look(ctx context.Context) error {
	if w.imageDir == "" {
		w.imageDir = w.node.ImageDir(ctx)
	}
	pods := w.node.Pods()
	w.enforceLimits(ctx, pods)
	trouble := errors.Join(w.discardEvicted(ctx, pods), w.collectImages(ctx))
	signals, err := w.read()
	trouble = errors.Join(trouble, err)
	signals = slices.DeleteFunc(signals, func(s signal) bool { return !s.short() })
	trouble = errors.Join(trouble, w.trimLogs(ctx, signals, pods))
	signals = slices.DeleteFunc(signals, signal.onlyLogs)
	if w.Shared && w.surveys.due() && (len(signals) == 0 || w.before == nil) {
		began := time.Now()
		w.survey(ctx, pods, len(signals) > 0)
		w.surveys.rest(began, surveyEvery)
	}
	if len(signals) == 0 {
		return trouble
	}
	if !w.Shared {
		w.raiseCondition(signals[0])
	}
	return errors.Join(trouble, w.relieve(ctx, signals))
}

// survey notes what pods hold. During a shortage it leaves out the new ones, which count from nothing.
func (w *diskWatch) survey(ctx context.Context, pods []Pod, short bool) {
	w.before = w.node.Storage(ctx, slices.DeleteFunc(slices.Clone(pods), func(p Pod) bool { return short && !p.Ran }))
}

func (w *diskWatch) read() ([]signal, error) {
	files, err := w.node.Filesystem(w.Dir)
	if err != nil {
		return nil, err
	}
	layers, logs := files, files
	if w.imageDir != "" {
		if layers, err = w.node.Filesystem(w.imageDir); err != nil {
			layers = files
		}
	}
	if w.LogDir != "" {
		if found, missing := w.node.Filesystem(w.LogDir); missing == nil {
			logs = found
		}
	}
	signals := files.signals(w.Dir, true, w.imageDir != "" && err == nil && layers.Device == files.Device, logs.Device == files.Device, w.Disk)
	if layers.Device != files.Device {
		signals = append(signals, layers.signals(w.imageDir, false, true, logs.Device == layers.Device, w.Disk)...)
	}
	if logs.Device != files.Device && logs.Device != layers.Device {
		signals = append(signals, logs.signals(w.LogDir, false, false, true, w.Disk)...)
	}
	return signals, err
}

// trimLogs answers a shortage on a filesystem that has nothing of pods' but logs. Those of running pods are
// bounded, and the machine's own may be the cause, so only a finished pod's go, and the node is under no pressure.
func (w *diskWatch) trimLogs(ctx context.Context, signals []signal, pods []Pod) error {
	i := slices.IndexFunc(signals, signal.onlyLogs)
	if i < 0 || !w.logs.due() {
		return nil
	}
	began, s := time.Now(), signals[i]
	finished := slices.DeleteFunc(slices.Clone(pods), func(p Pod) bool { return p.Stage != Finished })
	storage := w.node.Storage(ctx, finished)
	w.logs.rest(began, 0)
	var holders []holder
	for _, pod := range finished {
		holders = append(holders, holder{pod, storage[pod.UID].held(s)})
	}
	h, found := victim(s, holders)
	if !found {
		return fmt.Errorf("the node is low on %s at %s, where containers' logs are", s.resource, s.path)
	}
	return w.discardFinished(ctx, s, h)
}

func (w *diskWatch) discardFinished(ctx context.Context, s signal, h holder) error {
	w.Log.Warn("removing the containers and logs of a finished pod", "pod", h.Namespace+"/"+h.Name, "cause", s.String())
	return w.node.Discard(ctx, h.Pod)
}

func (w *diskWatch) enforceLimits(ctx context.Context, pods []Pod) {
	if !w.limits.due() {
		return
	}
	defer w.limits.rest(time.Now(), measureEvery)
	pods = slices.DeleteFunc(slices.Clone(pods), func(p Pod) bool { return p.Stage != Active || !limited(p.Pod) || p.exempt() })
	if len(pods) == 0 {
		return
	}
	storage := w.node.Storage(ctx, pods)
	for _, pod := range pods {
		if message := excess(pod.Pod, storage[pod.UID]); message != "" {
			w.node.Evict(pod, message, false)
		}
	}
}

func (w *diskWatch) discardEvicted(ctx context.Context, pods []Pod) (err error) {
	for _, pod := range pods {
		if pod.Stage == Evicted {
			err = errors.Join(err, w.node.Discard(ctx, pod))
		}
	}
	return err
}

// imagesBelow reports whether the images' filesystem has less than that multiple of its minimum.
func (w *diskWatch) imagesBelow(multiple float64) bool {
	signals, _ := w.read() // look reports a failure.
	return slices.ContainsFunc(signals, func(s signal) bool { return s.layers && float64(s.free) < multiple*float64(s.minimum) })
}

// collectImages has upstream kubelet's marks of 85% and 80% full, where 10% must stay free.
func (w *diskWatch) collectImages(ctx context.Context) error {
	if !w.images.due() || !w.imagesBelow(1.5) {
		return nil
	}
	w.images.next = time.Now().Add(measureEvery)
	return w.removeImages(ctx)
}

func (w *diskWatch) removeImages(ctx context.Context) error {
	if err := w.node.RemoveImages(ctx, func() bool { return w.imagesBelow(2) }); err != nil {
		return fmt.Errorf("cannot remove unused images: %w", err)
	}
	return nil
}

// relieve takes one pod's share of one of the shortages.
func (w *diskWatch) relieve(ctx context.Context, shortages []signal) error {
	if !w.measuring.due() {
		return errNoDiskVictim
	}
	began, pods := time.Now(), w.node.Pods()
	storage := w.node.Storage(ctx, pods)
	for _, s := range shortages {
		var holders []holder
		for _, pod := range pods {
			if !w.Shared || w.caused(s, pod, storage[pod.UID]) {
				holders = append(holders, holder{pod, storage[pod.UID].held(s)})
			}
		}
		if h, found := victim(s, holders); found {
			return w.take(ctx, s, h)
		}
	}
	w.measuring.rest(began, 0)
	return errNoDiskVictim
}

// caused reports whether a pod has lately written more than is left. Logs do not
// count, since they rotate.
func (w *diskWatch) caused(s signal, pod Pod, now Storage) bool {
	before, surveyed := w.before[pod.UID]
	return (surveyed || !pod.Ran) && now.written(s)-before.written(s) >= max(s.free, s.minReclaim())
}

// take looks once more, since measuring took time and an image may have fallen out of use.
func (w *diskWatch) take(ctx context.Context, s signal, h holder) error {
	trouble := w.removeImages(ctx)
	signals, err := w.read()
	i := slices.IndexFunc(signals, func(now signal) bool { return now.short() && now.resource == s.resource && now.path == s.path })
	switch {
	case i < 0:
	case h.Stage == Finished:
		err = w.discardFinished(ctx, signals[i], h)
	default:
		w.evict(ctx, signals[i], h)
		err = w.discardEvicted(ctx, w.node.Pods())
	}
	return errors.Join(trouble, err)
}
