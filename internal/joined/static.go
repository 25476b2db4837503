package joined

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/manifest"
	"berth.io/berth/kubelet"
)

// staticFile is what a file held when it was last sound.
type staticFile struct {
	pods         []*corev1.Pod
	missingSince time.Time
	// fault is the last that was logged.
	fault string
}

type staticFiles struct {
	dir, node string
	log       *slog.Logger
	files     map[string]*staticFile
	// fault is the last of the directory itself that was logged.
	fault string
}

// followStatic sends the pods of dir until ctx ends. A file that is faulty, half
// written or briefly missing keeps the pods that it had.
func followStatic(ctx context.Context, dir, node string, updates chan<- kubelet.PodUpdate, log *slog.Logger) error {
	s := staticFiles{dir: dir, node: node, log: log, files: map[string]*staticFile{}}
	return manifest.Watch(ctx, dir, time.Minute, func() bool {
		settled := s.look()
		update := kubelet.PodUpdate{Op: kubelet.SET, Source: "file"}
		for _, file := range s.files {
			update.Pods = append(update.Pods, file.pods...)
		}
		select {
		case updates <- update:
		case <-ctx.Done():
		}
		return settled
	})
}

func (s *staticFiles) look() (settled bool) {
	paths, err := manifest.Files(s.dir)
	if err != nil {
		if s.fault != err.Error() {
			s.fault = err.Error()
			s.log.Warn("leaving the static pods as they are", "error", err)
		}
		return true
	}
	s.fault, settled = "", true
	for path, file := range s.files {
		switch {
		case slices.Contains(paths, path):
			file.missingSince = time.Time{}
		case file.missingSince.IsZero():
			file.missingSince, settled = time.Now(), false
		case time.Since(file.missingSince) < manifest.Absence:
			settled = false
		default:
			delete(s.files, path)
		}
	}
	for _, path := range paths {
		if s.files[path] == nil {
			s.files[path] = new(staticFile)
		}
		pods, err := s.read(path)
		switch file := s.files[path]; {
		case manifest.BeingWritten(path):
			settled = false
		case err == nil:
			file.pods, file.fault = pods, ""
		case file.fault != err.Error():
			file.fault = err.Error()
			s.log.Warn("leaving a file's static pods as they are", "error", err)
		}
	}
	return settled
}

// read names each pod after the node, and gives it a UID that changes with it.
func (s *staticFiles) read(path string) (pods []*corev1.Pod, err error) {
	set, err := manifest.Read([]string{path}, nil)
	if err != nil {
		return nil, err
	}
	for _, document := range set.Documents {
		pod, ok := document.Object.(*corev1.Pod)
		if !ok {
			return nil, fmt.Errorf("%s:%d: a node in a cluster reads only Pods from files; apply the rest with kubectl", path, document.Line)
		}
		pod.Name += "-" + s.node
		text, err := json.Marshal(pod)
		if err != nil {
			return nil, err
		}
		pod.UID = types.UID(fmt.Sprintf("%.16x", sha256.Sum256(text)))
		pods = append(pods, pod)
	}
	return pods, nil
}
