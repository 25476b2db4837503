package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/berthnode"
)

const (
	// patience allows for emulation.
	patience = 15 * time.Minute
	// settle is how long a node gets to fall idle.
	settle = 20 * time.Second
)

// podText returns the manifest of a pod that sleeps, with those further fields in its spec.
func podText(name, fields string) []byte {
	return fmt.Appendf(nil, "---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {terminationGracePeriodSeconds: 0, "+
		"containers: [{name: c, image: %q, command: [sleep, '99999']}], %s}}\n", name, berthnode.Image, fields)
}

// daemon is a program that runs until it is stopped. A kubelet has api and url, for its pods.
type daemon struct {
	cmd   *exec.Cmd
	log   string
	ended chan struct{}
	api   http.RoundTripper
	url   string
}

func launch(program string, args ...string) (*daemon, error) {
	d := &daemon{cmd: exec.Command(program, args...), log: filepath.Join(os.TempDir(), filepath.Base(program)+".log"), ended: make(chan struct{})}
	log, err := os.Create(d.log)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	d.cmd.Stdout, d.cmd.Stderr = log, log
	if err := d.cmd.Start(); err != nil {
		return nil, err
	}
	go func() { _ = d.cmd.Wait(); close(d.ended) }() // The log says why.
	return d, nil
}

func launchBerth(program, root string, args ...string) (*daemon, error) {
	d, err := launch(program, append([]string{"node", "--root", root}, args...)...)
	if err == nil {
		d.api, d.url = socket.HTTPTransport(kubeletdir.Dir(filepath.Join(root, "kubelet")).APISocket()), "http://berth/pods"
	}
	return d, err
}

func (d *daemon) stop() error {
	_ = d.cmd.Process.Signal(syscall.SIGTERM) // It may have ended.
	if <-d.ended; !d.cmd.ProcessState.Success() {
		return d.failure(d.cmd.ProcessState.String())
	}
	return nil
}

func (d *daemon) failure(what string) error {
	log, _ := os.ReadFile(d.log) // It is only a remark.
	return fmt.Errorf("%s: %s; its log ends:\n%s", d.cmd.Path, what, log[max(0, len(log)-4000):])
}

// await returns once done says so, and quotes the log if that never happens.
func (d *daemon) await(pause time.Duration, done func() bool) error {
	for timeout := time.After(patience); !done(); {
		select {
		case <-time.After(pause):
			continue
		case <-d.ended:
		case <-timeout:
		}
		return d.failure("gave up waiting")
	}
	return nil
}

// running holds the ids of the containers that pods' statuses show as running.
type running map[string]bool

// podList is as little of one as must be decoded, to keep polling cheap.
type podList struct {
	Items []struct {
		Status struct {
			ContainerStatuses []struct {
				ContainerID string
				State       struct{ Running *struct{} }
			}
		}
	}
}

// awaitStatus polls the kubelet's pods until they satisfy done.
func (d *daemon) awaitStatus(ctx context.Context, pause time.Duration, done func(running) bool) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, d.url, nil)
	if err != nil {
		return err
	}
	return d.await(pause, func() bool {
		response, err := d.api.RoundTrip(request)
		if err != nil {
			return false
		}
		defer response.Body.Close()
		var list podList
		if json.NewDecoder(response.Body).Decode(&list) != nil {
			return false
		}
		ids := running{}
		for _, pod := range list.Items {
			for _, c := range pod.Status.ContainerStatuses {
				if c.State.Running != nil {
					ids[filepath.Base(c.ContainerID)] = true
				}
			}
		}
		return done(ids)
	})
}

type idleCost struct {
	// memory has the largest of a sample each second.
	memory bench.Footprint
	// percentOfCore is the daemon's own.
	percentOfCore float64
}

func (d *daemon) idle(span time.Duration) (cost idleCost, _ error) {
	time.Sleep(settle)
	process, err := procfs.NewProc(d.cmd.Process.Pid)
	if err != nil {
		return cost, err
	}
	began := time.Now()
	before, err := process.Stat()
	for err == nil && time.Since(began) < span {
		time.Sleep(time.Second)
		var sample bench.Footprint
		sample, err = bench.MeasureMemory(process.PID)
		cost.memory = cost.memory.Max(sample)
	}
	after, failure := process.Stat()
	cost.percentOfCore = 100 * (after.CPUTime() - before.CPUTime()) / time.Since(began).Seconds()
	return cost, errors.Join(err, failure)
}
