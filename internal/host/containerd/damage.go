package containerd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/boltfile"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/pidfd"
)

// A containerd that starts on a damaged database crashes. One that starts on an empty one
// forgets its containers, deletes their files under them, and lets a kubelet start each a
// second time on the same volumes. So it is never started on either.

const (
	criContainers = "io.containerd.grpc.v1.cri/containers"
	snapshotter   = "io.containerd.snapshotter.v1.overlayfs"
	// repairGrace is how long containers get to stop for a repair.
	repairGrace = 30 * time.Second
)

// Report says what is wrong with one of containerd's files, or what was done about that.
type Report struct{ Path, Text string }

// Check returns the damaged files among those that the containerd of dir reads back. It may be running.
func Check(dir string) (damaged []Report, err error) {
	d := &Daemon{Config: Config{Dir: dir}}
	damaged, err = d.damagedDatabases()
	for _, path := range d.damagedStatuses() {
		damaged = append(damaged, Report{path, "it is damaged"})
	}
	return damaged, err
}

func (d *Daemon) damagedDatabases() (damaged []Report, _ error) {
	layers, _ := os.ReadDir(filepath.Join(d.Dir, "root", snapshotter, "snapshots")) // It is missing before the first start.
	for _, file := range []string{"io.containerd.metadata.v1.bolt/meta.db", snapshotter + "/metadata.db"} {
		path := filepath.Join(d.Dir, "root", file)
		if info, err := os.Stat(path); len(layers) == 0 && (err != nil || info.Size() == 0) {
			continue // containerd has yet to make it.
		}
		err := boltfile.View(path, func(*bbolt.Tx) error { return nil })
		if _, content := errors.AsType[*boltfile.ContentError](err); content {
			damaged = append(damaged, Report{path, fmt.Sprintf("it is damaged (%v)", err)})
		} else if errors.Is(err, fs.ErrNotExist) {
			damaged = append(damaged, Report{path, "it is missing"})
		} else if err != nil {
			return damaged, err
		}
	}
	return damaged, nil
}

// checkDatabases fails if containerd must not start.
func (d *Daemon) checkDatabases() error {
	damaged, err := d.damagedDatabases()
	if len(damaged) == 0 {
		return err
	}
	return fmt.Errorf("containerd cannot use %s: %s; pods that are running go on until you run berth check --repair, which restarts them and leaves their volumes as they are",
		damaged[0].Path, damaged[0].Text)
}

// storedStatus is the part of containerd's record of a container that says how far it has come.
type storedStatus struct {
	Version                          string
	Pid                              int
	CreatedAt, StartedAt, FinishedAt int64
	ExitCode                         int32
	Reason                           string
}

func (d *Daemon) damagedStatuses() (paths []string) {
	dir := filepath.Join(d.Dir, "root", criContainers)
	containers, _ := os.ReadDir(dir) // It is missing until the first pod.
	for _, container := range containers {
		path := filepath.Join(dir, container.Name(), "status")
		var status storedStatus
		if text, err := os.ReadFile(path); err == nil && (json.Unmarshal(text, &status) != nil || status.Version == "") {
			paths = append(paths, path)
		}
	}
	return paths
}

// rewriteStatuses makes damaged ones again from the containers' processes. containerd would
// report those containers as unknown, and a kubelet must then stop them.
func (d *Daemon) rewriteStatuses() (done []Report, _ error) {
	for _, path := range d.damagedStatuses() {
		now := time.Now().UnixNano()
		status, text := storedStatus{Version: "v1", CreatedAt: now, StartedAt: now}, "wrote it again, for a container that is running"
		if status.Pid = d.liveInitPIDs()[filepath.Base(filepath.Dir(path))]; status.Pid == 0 {
			status.FinishedAt, status.ExitCode, status.Reason, text = now, 255, "Unknown", "wrote it again, for a container that has ended with an unknown status"
		}
		data, err := json.Marshal(status)
		if err == nil {
			err = durable.WriteFile(path, data, 0o600)
		}
		if err != nil {
			return done, err
		}
		done = append(done, Report{path, text})
	}
	return done, nil
}

// restoreStatuses is rewriteStatuses for a start.
func (d *Daemon) restoreStatuses() error {
	done, err := d.rewriteStatuses()
	for _, file := range done {
		d.Log.Warn("repaired a damaged file", "file", file.Path, "done", file.Text)
	}
	return err
}

// Repair repairs what Check finds. No berth may be running on dir. With a damaged database,
// it stops the containers, which no containerd could adopt, and sets all images and containers aside.
func Repair(ctx context.Context, cfg Config) (done []Report, err error) {
	if damaged, err := Check(cfg.Dir); len(damaged) == 0 {
		return nil, err
	}
	d := &Daemon{Config: cfg}
	if err := d.forgetEarlierBoot(); err != nil {
		return nil, err
	}
	damaged, err := d.damagedDatabases()
	if err != nil {
		return nil, err
	} else if len(damaged) == 0 {
		return d.rewriteStatuses()
	}
	if pid, running := d.runningPID(); running {
		if err := endProcesses(ctx, []int{pid}, 0); err != nil {
			return nil, err
		}
	}
	if err := d.stopContainers(ctx); err != nil {
		return nil, err
	}
	if err := d.removeSandboxRules(ctx); err != nil {
		d.Log.Warn("the stopped pods' host ports may stay forwarded until the machine restarts", "error", err)
	}
	for _, name := range []string{"state", "s", "crun"} {
		if err := os.RemoveAll(filepath.Join(d.Dir, name)); err != nil {
			return nil, err
		}
	}
	root := filepath.Join(d.Dir, "root")
	kept := root + ".corrupt-" + time.Now().UTC().Format("20060102T150405.000000000Z")
	if err := os.Rename(root, kept); err != nil {
		return nil, err
	}
	text := "stopped the containers, and set them and all images aside as " + kept + ", which you can delete; the node pulls or loads its images again"
	return []Report{{damaged[0].Path, text}}, durable.SyncDir(d.Dir)
}

// stopContainers also removes their shims and mounts.
func (d *Daemon) stopContainers(ctx context.Context) error {
	pids := slices.Collect(maps.Values(d.liveInitPIDs()))
	d.Log.Info("stopping the containers that containerd has lost", "count", len(pids))
	if err := endProcesses(ctx, pids, repairGrace); err != nil {
		return err
	}
	// Their shims take a moment to reap them.
	err := d.endOrphans()
	for deadline := time.Now().Add(stopTimeout); err != nil && time.Now().Before(deadline); err = d.endOrphans() {
		time.Sleep(50 * time.Millisecond)
	}
	return err
}

// endProcesses kills those that outlast SIGTERM by grace.
func endProcesses(ctx context.Context, pids []int, grace time.Duration) error {
	var processes []*pidfd.Process
	for _, pid := range pids {
		if process, err := pidfd.Open(pid); err == nil {
			defer process.Close()
			processes = append(processes, process)
			_ = process.Signal(unix.SIGTERM) // The kill follows.
		}
	}
	patient, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	for _, process := range processes {
		if process.Wait(patient) == nil {
			continue
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := errors.Join(process.Signal(unix.SIGKILL), process.Wait(ctx)); err != nil {
			return err
		}
	}
	return nil
}
