package joined

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/logonce"
	"berth.io/berth/internal/base/spare"
	"berth.io/berth/internal/host/manifestfile"
	"berth.io/berth/kubelet"
)

// staticFile is what a file held when it was last sound.
type staticFile struct {
	pods         []*corev1.Pod
	missingSince time.Time
	faults       logonce.Filter
}

type staticFiles struct {
	dir, node string
	// record keeps the pods of each file across restarts. It last held recorded.
	record   string
	recorded []byte
	log      *slog.Logger
	files    map[string]*staticFile
	// faults are those of the directory itself.
	faults logonce.Filter
}

// followStatic keeps the pods of dir in updates, whose buffer holds one, until ctx ends.
// A file that is faulty, half written or briefly missing keeps the pods that it had, even across a restart.
func followStatic(ctx context.Context, dir string, k kubelet.Options, updates chan kubelet.PodUpdate) error {
	s := staticFiles{dir: dir, node: k.Nodename, record: filepath.Join(k.KubeletDir, "static-pods.json"), log: k.Logger, files: map[string]*staticFile{}}
	if err := s.recall(); err != nil {
		s.log.Warn("a static pod whose file is faulty will be removed", "error", err)
	}
	return manifestfile.Watch(ctx, dir, time.Minute, func() bool {
		settled := s.look()
		if err := s.remember(); err != nil {
			s.log.Warn("cannot record the static pods", "error", err)
		}
		update := kubelet.PodUpdate{Op: kubelet.SET, Source: "file"}
		for _, file := range s.files {
			update.Pods = append(update.Pods, file.pods...)
		}
		select {
		case <-updates: // This one says all that it did.
		default:
		}
		updates <- update
		return settled
	})
}

func (s *staticFiles) recall() (err error) {
	var byFile map[string][]*corev1.Pod
	decode := func(text []byte) error { byFile = nil; return json.Unmarshal(text, &byFile) }
	if s.recorded, err = spare.Read(s.record, decode); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%s: %w", s.record, err)
	}
	for path, pods := range byFile {
		// One that is missing at the start was removed while berth was down.
		s.files[path] = &staticFile{pods: pods, missingSince: time.Now().Add(-manifestfile.Absence)}
	}
	return nil
}

func (s *staticFiles) remember() error {
	byFile := map[string][]*corev1.Pod{}
	for path, file := range s.files {
		byFile[path] = file.pods
	}
	text, err := json.Marshal(byFile)
	if err != nil || bytes.Equal(text, s.recorded) {
		return err
	}
	if err := spare.Write(s.record, text); err != nil {
		return err
	}
	s.recorded = text
	return nil
}

func (s *staticFiles) look() (settled bool) {
	paths, err := manifestfile.List(s.dir)
	if s.faults.Fresh(err) {
		s.log.Warn("leaving the static pods as they are", "error", err)
	}
	if err != nil {
		return true
	}
	settled = true
	for path, file := range s.files {
		switch {
		case slices.Contains(paths, path):
			file.missingSince = time.Time{}
		case file.missingSince.IsZero():
			file.missingSince, settled = time.Now(), false
		case time.Since(file.missingSince) < manifestfile.Absence:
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
		case errors.Is(err, manifestfile.ErrBeingWritten):
			settled = false
		case file.faults.Fresh(err):
			s.log.Warn("leaving a file's static pods as they are", "error", err)
		case err == nil:
			file.pods = pods
		}
	}
	return settled
}

// read names each pod after the node, and gives it a UID that changes with it.
func (s *staticFiles) read(path string) (pods []*corev1.Pod, err error) {
	set, err := manifestfile.ReadWhole(path)
	if err != nil {
		return nil, err
	}
	if len(set.Documents) == 0 {
		return nil, fmt.Errorf("%s holds no Pod; to remove its pods, remove the file", path)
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
