package main

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/imagearchive"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/guest/wire"
)

// Paths in the guest, whose root filesystem is fresh at each boot.
const (
	programs      = "/usr/local/bin"
	manifests     = "/etc/manifests"
	runtimeSocket = "/run/containerd/containerd.sock"
)

const (
	containerdConfig = `version = 3
[plugins.'io.containerd.cri.v1.images'.pinned_images]
sandbox = 'localhost/sandbox:1'
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]
BinaryName = '/usr/bin/crun'
`
	// kubeletConfig keeps the defaults, but for what needs a cluster, and for a port to poll.
	kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: ` + manifests + `
address: 127.0.0.1
readOnlyPort: 10255
authentication: {anonymous: {enabled: false}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
`
)

// figures are one kubelet's.
type figures struct {
	idleCost
	one, all time.Duration
}

// compare gives each kubelet the same static pods on the same containerd. They use the
// guest's network, since network plugins take seconds under emulation.
func compare(ctx context.Context, s settings) ([]bench.Result, error) {
	if !wire.InGuest() {
		return nil, errors.New("upstream kubelet runs only in the test guest")
	}
	runtime, err := prepareGuest(ctx, s.berth)
	if err != nil {
		return nil, err
	}
	if s.memoryOnly {
		s.singles = 1
	}
	var bareTimes []time.Duration
	for range s.singles {
		took, err := runtime.time(ctx, 1)
		if err != nil {
			return nil, err
		}
		bareTimes = append(bareTimes, took)
	}
	fmt.Fprintf(os.Stderr, "bare CRI calls: single pods took %v\n", bareTimes)
	d, err := launchBerth(filepath.Join(programs, "berth"), "/var/lib/berth", "--cri-socket", runtimeSocket, "--manifests", manifests)
	if err != nil {
		return nil, err
	}
	ours, err := d.measure(ctx, s, runtime)
	if err := errors.Join(err, d.stop()); err != nil {
		return nil, err
	}
	if err := errors.Join(os.RemoveAll(manifests), os.Mkdir(manifests, 0o755), runtime.clear(ctx)); err != nil {
		return nil, err
	}
	// It goes last, since it rearranges cgroups. The guest ends with it running.
	if d, err = launch(filepath.Join(programs, "kubelet"), "--config=/etc/kubelet.yaml", "--node-ip="+wire.Address); err != nil {
		return nil, err
	}
	d.api, d.url = new(http.Transport), "http://127.0.0.1:10255/pods"
	theirs, err := d.measure(ctx, s, runtime)
	if err != nil {
		return nil, err
	}
	const prefix = "guest, beside upstream kubelet: "
	pods, floor := fmt.Sprint(s.guestPods, " pods"), bench.Percentile(bareTimes, 50)
	when := prefix + "idle with " + pods
	results := append(ours.memory.Against(when, theirs.memory, 0.5), bench.AtMostTimes(when+": CPU (% of a core)", ours.percentOfCore, theirs.percentOfCore, 1))
	if s.memoryOnly {
		return results, nil
	}
	return append(results,
		bench.AtMostTimes(prefix+"one pod, file to status, median (s)", ours.one.Seconds(), theirs.one.Seconds(), 0.5),
		bench.AtMostTimes(prefix+"the same, less the bare CRI calls (s)", (ours.one-floor).Seconds(), (theirs.one-floor).Seconds(), 0.5),
		bench.AtMostTimes(prefix+pods+" at once (s)", ours.all.Seconds(), theirs.all.Seconds(), 1),
	), nil
}

// measure has one more pod start first, so that the kubelet has finished starting itself.
func (d *daemon) measure(ctx context.Context, s settings, runtime bare) (f figures, err error) {
	gone := func(ids running) bool { return len(ids) == 0 && runtime.empty(ctx) }
	var times []time.Duration
	for i := range s.singles + 1 {
		took, err := d.runStatic(ctx, fmt.Sprint("single", i), 1, 50*time.Millisecond)
		if err == nil {
			err = errors.Join(os.Remove(filepath.Join(manifests, fmt.Sprint("single", i, "-0.yaml"))), d.awaitStatus(ctx, 500*time.Millisecond, gone))
		}
		if err != nil {
			return f, err
		}
		times = append(times, took)
		// Upstream looks at the runtime once a second, and pods must not fall in step with that.
		time.Sleep(2*time.Second + time.Duration(i)*time.Second/time.Duration(s.singles))
	}
	fmt.Fprintf(os.Stderr, "%s: single pods took %v\n", filepath.Base(d.cmd.Path), times[1:])
	f.one = bench.Percentile(times[1:], 50)
	if f.all, err = d.runStatic(ctx, "many", s.guestPods, time.Second); err != nil {
		return f, err
	}
	f.idleCost, err = d.idle(s.idle)
	return f, err
}

// runStatic times pods from their files' arrival until the kubelet shows them all as running.
func (d *daemon) runStatic(ctx context.Context, prefix string, pods int, poll time.Duration) (time.Duration, error) {
	began := time.Now()
	for i := range pods {
		name := fmt.Sprint(prefix, "-", i)
		if err := errors.Join(
			os.WriteFile("/etc/draft", podText(name, "hostNetwork: true"), 0o644), os.Rename("/etc/draft", filepath.Join(manifests, name+".yaml")),
		); err != nil {
			return 0, err
		}
	}
	err := d.awaitStatus(ctx, poll, func(ids running) bool { return len(ids) == pods })
	return time.Since(began), err
}

// prepareGuest copies the programs to the guest's own disk, and starts containerd with the images.
func prepareGuest(ctx context.Context, berth string) (bare, error) {
	err := errors.Join(
		os.MkdirAll(manifests, 0o755), os.MkdirAll(programs, 0o755), os.MkdirAll("/var/log", 0o755), os.Setenv("PATH", programs+":"+os.Getenv("PATH")),
		os.WriteFile("/etc/containerd.toml", []byte(containerdConfig), 0o644), os.WriteFile("/etc/kubelet.yaml", []byte(kubeletConfig), 0o644),
		os.WriteFile("/etc/machine-id", []byte("0123456789abcdef0123456789abcdef\n"), 0o644), writeSandboxImage("/etc/sandbox.tar"),
	)
	run := func(name string, args ...string) {
		if err == nil {
			_, err = command.Run(ctx, name, args...)
		}
	}
	run("install", berth, filepath.Join(programs, "berth"))
	run("install", built("guest/kubelet"), built("tools/containerd2/containerd"), built("tools/containerd2/containerd-shim-runc-v2"), built("tools/containerd2/ctr"), programs)
	if err != nil {
		return bare{}, err
	}
	d, err := launch(filepath.Join(programs, "containerd"), "--config=/etc/containerd.toml")
	if err == nil {
		err = d.await(time.Second, func() bool { return socket.Live(ctx, runtimeSocket) })
	}
	for _, archive := range []string{"/etc/sandbox.tar", built("example.tar")} {
		run("ctr", "--namespace=k8s.io", "images", "import", "--local", archive)
	}
	run("sync")
	if err != nil {
		return bare{}, err
	}
	return dialBare(runtimeSocket, runtimeapi.NamespaceMode_NODE)
}

func writeSandboxImage(path string) error {
	binary, err := os.ReadFile("/usr/bin/catatonit")
	var layer, archive bytes.Buffer
	files := tar.NewWriter(&layer)
	if err := errors.Join(err, imagearchive.AddFile(files, "catatonit", 0o755, binary), files.Close()); err != nil {
		return err
	}
	err = imagearchive.Write(&archive, imagearchive.Image{Name: "localhost/sandbox:1", Entrypoint: []string{"/catatonit", "-P"}}, &layer, int64(layer.Len()))
	return errors.Join(err, os.WriteFile(path, archive.Bytes(), 0o644))
}
