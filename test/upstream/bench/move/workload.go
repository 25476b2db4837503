package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/test/upstream/joined"
)

const (
	namespace = corev1.NamespaceDefault
	// glance is how often a step is looked at whose end is not timed by looking.
	glance = 200 * time.Millisecond
)

// workload is a StatefulSet of one writer.
type workload struct {
	*stage
	t    *testing.T
	name string
	// journal is a directory in memory, which both nodes have.
	journal string
}

func (s *stage) newWorkload(t *testing.T) *workload {
	s.runs++
	w := &workload{stage: s, t: t, name: fmt.Sprint("writer", s.runs)}
	w.journal = filepath.Join("/run", w.name)
	must(t, os.Mkdir(w.journal, 0o700))
	return w
}

// start runs the writer on the first node, with a volume of that source. It returns once the data is there and the writes have begun.
func (w *workload) start(bytes int64, source string) {
	w.t.Cleanup(func() {
		if w.t.Failed() {
			out, _ := w.Kubectl("", "get", "pods,pvc,volumemoves,events", "--output=wide")
			w.t.Log(out)
		}
		must(w.t, w.Admin.AppsV1().StatefulSets(namespace).Delete(context.Background(), w.name, metav1.DeleteOptions{}))
		w.awaitGone()
	})
	// A node selector would keep the pod from following its volume.
	w.kubectl("cordon", w.to.Name)
	w.Apply(w.t, fmt.Sprintf(`---
{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: %[1]s}, spec: {selector: {matchLabels: {app: %[1]s}}, template: {metadata: {labels: {app: %[1]s}},
  spec: {schedulerName: %s, automountServiceAccountToken: false, volumes: [{name: journal, hostPath: {path: %q}}, {name: data, %s}],
    containers: [{name: writer, image: %s, args: [-bytes=%d], env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}],
      volumeMounts: [{name: journal, mountPath: /journal}, {name: data, mountPath: /data}]}]}}}}`, w.name, *scheduler, w.journal, source, writerImage, bytes))
	w.awaitWrite(w.from)
	w.kubectl("uncordon", w.to.Name)
}

func (w *workload) kubectl(args ...string) {
	_, err := w.Kubectl("", args...)
	must(w.t, err)
}

// awaitGone looks often, since the baseline's pause includes it.
func (w *workload) awaitGone() {
	await(w.t, 20*time.Millisecond, func() error {
		pod, err := w.API.Pods.In(namespace).Find(context.Background(), w.name+"-0")
		if pod != nil {
			return errors.New("the pod is still there")
		}
		return err
	})
}

// write is one that was synced.
type write struct {
	at   time.Time
	node string
}

func (w *workload) writes() (writes []write) {
	if verdict, _ := os.ReadFile(filepath.Join(w.journal, "verdict")); len(verdict) > 0 {
		w.t.Fatalf("the writer reports: %s", verdict)
	}
	text, _ := os.ReadFile(filepath.Join(w.journal, "writes")) // It may not have begun.
	for line := range strings.Lines(string(text[:strings.LastIndexByte(string(text), '\n')+1])) {
		var nanoseconds int64
		var node string
		_, err := fmt.Sscan(line, &nanoseconds, &node)
		must(w.t, err)
		writes = append(writes, write{time.Unix(0, nanoseconds), node})
	}
	return writes
}

func (w *workload) awaitWrite(on *joined.Node) {
	await(w.t, glance, func() error {
		if writes := w.writes(); len(writes) == 0 || writes[len(writes)-1].node != on.Name {
			return errors.New("the pod does not write on " + on.Name)
		}
		return nil
	})
}

// finish has the writer check all of its data on the new node. It returns the gaps since a time, and when the pause began.
func (w *workload) finish(since time.Time) (o outcome, stopped time.Time) {
	w.awaitWrite(w.to)
	must(w.t, os.WriteFile(filepath.Join(w.journal, "check"), nil, 0o600))
	await(w.t, glance, func() error {
		_, err := os.Stat(filepath.Join(w.journal, "verdict"))
		return err
	})
	writes := w.writes()
	for i, next := range writes[1:] {
		switch last := writes[i]; {
		case last.node != next.node && o.pause != 0:
			w.t.Fatal("the pod has changed nodes more than once")
		case last.node != next.node:
			o.pause, stopped = next.at.Sub(last.at), last.at
		case next.at.After(since):
			o.stall = max(o.stall, next.at.Sub(last.at))
		}
	}
	return o, stopped
}

// chill leaves nothing of the files in the page cache, and nothing of their filesystem unwritten.
func chill(t *testing.T, pattern string) {
	paths, _ := filepath.Glob(pattern)
	if len(paths) == 0 {
		t.Fatalf("no file matches %s", pattern)
	}
	for _, path := range paths {
		file, err := os.Open(path)
		must(t, err)
		must(t, errors.Join(unix.Syncfs(int(file.Fd())), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED), file.Close()))
	}
}
