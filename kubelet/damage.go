package kubelet

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/spare"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/kubelet/internal/numa"
)

// stateFile is one kind of file that a kubelet reads back.
type stateFile struct {
	// pattern is below the kubelet's directory.
	pattern  string
	check    func([]byte) error
	hasSpare bool
	// loss says what follows if the file is set aside.
	loss string
	// needsRepair says that only an operator may accept that loss.
	needsRepair bool
	// tolerated says that its reader copes, so a start leaves it as it is.
	tolerated bool
}

func stateFiles() []stateFile {
	return []stateFile{
		{pattern: "device-plugins/" + checkpoint.FileName, check: checkpoint.Check, hasSpare: true, needsRepair: true,
			loss: "pods are given devices afresh, so delete those that have disks by limit: their next containers may get other disks"},
		{pattern: "resource-claims/*.json", check: decodes[[]struct{ UID string }], hasSpare: true, needsRepair: true,
			loss: "the pod's ResourceClaims are prepared again, or stay prepared if it has been deleted"},
		{pattern: "numa.json", check: numa.Check, hasSpare: true, loss: "running pods lose their own CPUs until the node is next stopped"},
		{pattern: "static-pods.json", check: decodes[map[string][]corev1.Pod], hasSpare: true, loss: "static pods are read from their files again"},
		{pattern: "pki/kubelet-*-current.pem", check: isKeyPair, hasSpare: true, loss: "the node asks for a new certificate with its kubeconfig's credentials"},
		{pattern: "pods/*/pod.json", check: decodes[corev1.Pod], loss: "it is written again from the pod"},
		{pattern: "pods/*/volumes/kubernetes.io~csi/*/vol_data.json", check: decodes[struct{ Version int }], loss: "it is made again from the PersistentVolume"},
		{pattern: "cluster/*/*/[^.]*", check: isJSON, tolerated: true, loss: "it is copied again from the API server"},
	}
}

func decodes[T any](data []byte) error {
	var value *T
	if err := json.Unmarshal(data, &value); err != nil || value != nil {
		return err
	}
	return errors.New("it holds nothing")
}

func isJSON(data []byte) error { return json.Unmarshal(data, new(json.RawMessage)) }

func isKeyPair(data []byte) error {
	_, err := tls.X509KeyPair(data, data)
	return err
}

func (f stateFile) paths(dir string) []string {
	paths, _ := fs.Glob(os.DirFS(dir), f.pattern) // The patterns are sound.
	for i := range paths {
		paths[i] = filepath.Join(dir, paths[i])
	}
	return paths
}

// damage is nil for a file that is sound or has gone.
func (f stateFile) damage(path string) error {
	data, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case len(data) == 0:
		return errors.New("it is empty")
	}
	return f.check(data)
}

// FileReport says what is wrong with one of a kubelet's files, or what was done about that.
type FileReport struct{ Path, Text string }

// CheckFiles returns the damaged files in a kubelet's directory. The kubelet may be running.
func CheckFiles(dir string) (damaged []FileReport) {
	for _, f := range stateFiles() {
		for _, path := range f.paths(dir) {
			if err := f.damage(path); err != nil {
				damaged = append(damaged, FileReport{path, fmt.Sprintf("it is damaged (%v)", err)})
			} else if err := f.damage(spare.Path(path)); err != nil {
				damaged = append(damaged, FileReport{spare.Path(path), fmt.Sprintf("it is damaged (%v)", err)})
			}
		}
	}
	return damaged
}

// RepairFiles restores each damaged file in a kubelet's directory from its spare copy, or else
// sets it aside. No kubelet may be running there. It returns what it did, also when it fails.
func RepairFiles(dir string) (done []FileReport, err error) {
	for _, f := range stateFiles() {
		for _, path := range f.paths(dir) {
			text, failure := f.repair(dir, path)
			if err = errors.Join(err, failure); text != "" {
				done = append(done, FileReport{path, text})
			}
		}
	}
	return done, err
}

// repairAtStart is RepairFiles, but for the losses that need an operator's word.
func repairAtStart(dir string, log *slog.Logger) error {
	for _, f := range slices.DeleteFunc(stateFiles(), func(f stateFile) bool { return f.tolerated }) {
		for _, path := range f.paths(dir) {
			if _, err := spare.Read(path, f.check); err != nil && f.needsRepair {
				return fmt.Errorf("%s is damaged (%w), and has no sound copy: restore it, or run berth check --repair --kubelet-dir %s", path, err, dir)
			}
			// On a full disk, whatever reads the file says if it cannot go on.
			if done, err := f.repair(dir, path); err != nil {
				log.Warn("cannot repair a file, or keep its spare copy", "file", path, "error", err)
			} else if done != "" {
				log.Warn("repaired a damaged file", "file", path, "done", done)
			}
		}
	}
	return nil
}

// repair also brings the spare copy of a sound file up to date.
func (f stateFile) repair(dir, path string) (done string, err error) {
	data, unsound := spare.Read(path, f.check)
	damage := f.damage(path)
	if damage == nil {
		if old, _ := os.ReadFile(spare.Path(path)); !f.hasSpare || unsound != nil || bytes.Equal(old, data) {
			return "", nil
		}
		if f.damage(spare.Path(path)) != nil {
			done = "wrote its damaged spare copy again"
		}
		return done, durable.WriteFile(spare.Path(path), data, 0o600)
	}
	kept, err := keepDamaged(dir, path)
	switch {
	case err != nil:
		return "", err
	case unsound == nil:
		return fmt.Sprintf("restored it from its spare copy, and kept the damaged one (%v) as %s", damage, kept), durable.WriteFile(path, data, 0o600)
	}
	return fmt.Sprintf("set it aside (%v) as %s; %s", damage, kept, f.loss), spare.Remove(path)
}

// keepDamaged links to a file from a directory that nothing reads or clears.
func keepDamaged(dir, path string) (string, error) {
	name, err := filepath.Rel(dir, path)
	if err != nil {
		return "", err
	}
	name = url.PathEscape(name)
	kept := filepath.Join(dir, "damaged", name[:min(len(name), 200)]+".corrupt-"+time.Now().UTC().Format("20060102T150405.000000000Z"))
	if err := os.MkdirAll(filepath.Dir(kept), 0o700); err != nil {
		return "", err
	}
	if os.Link(path, kept) == nil {
		return kept, nil
	}
	data, _ := os.ReadFile(path) // It lies on another mount. What cannot be read cannot be kept.
	return kept, os.WriteFile(kept, data, 0o600)
}
