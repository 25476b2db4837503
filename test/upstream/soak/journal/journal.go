// Package journal is the directory through which the soak's tenants tell it what
// they have synced and what they found wrong. No fault touches it.
package journal

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// Journal is the directory's path.
type Journal string

// Ack is an owner's last synced write. An owner is a claim, or a pod with a disk of its own.
type Ack struct {
	Write uint64
	// Pod made it.
	Pod string
}

func (j Journal) path(name, suffix string) string { return filepath.Join(string(j), name+suffix) }

func (j Journal) replace(name, suffix, text string) error {
	draft := j.path(name, ".draft")
	if err := os.WriteFile(draft, []byte(text), 0o600); err != nil {
		return err
	}
	return os.Rename(draft, j.path(name, suffix))
}

// Acknowledge records a write that has been synced.
func (j Journal) Acknowledge(owner string, ack Ack) error {
	return j.replace(owner, ".ack", fmt.Sprintln(ack.Write, ack.Pod))
}

// Last returns the zero Ack for an owner that has none.
func (j Journal) Last(owner string) (ack Ack, err error) {
	text, err := os.ReadFile(j.path(owner, ".ack"))
	if errors.Is(err, fs.ErrNotExist) {
		return Ack{}, nil
	}
	if err == nil {
		_, err = fmt.Sscan(string(text), &ack.Write, &ack.Pod)
	}
	return ack, err
}

// Totals counts the owners that have written, and their writes.
func (j Journal) Totals() (owners int, writes uint64, err error) {
	paths, _ := filepath.Glob(j.path("*", ".ack"))
	for _, path := range paths {
		ack, err := j.Last(strings.TrimSuffix(filepath.Base(path), ".ack"))
		if err != nil {
			return 0, 0, err
		}
		writes += ack.Write
	}
	return len(paths), writes, nil
}

// Report records a broken promise.
func (j Journal) Report(pod, finding string) error {
	return j.replace(pod, ".finding", pod+": "+finding)
}

// Findings returns all that was reported.
func (j Journal) Findings() (findings []string, err error) {
	paths, _ := filepath.Glob(j.path("*", ".finding"))
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		findings = append(findings, string(text))
	}
	return findings, nil
}

// LockFile opens the file whose lock stands for the named thing.
func (j Journal) LockFile(name string) (*os.File, error) {
	return os.OpenFile(j.path(strings.ReplaceAll(name, "/", "_"), ".lock"), os.O_CREATE|os.O_RDWR, 0o600)
}
