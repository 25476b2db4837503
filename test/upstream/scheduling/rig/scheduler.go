package rig

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"
	configv1 "k8s.io/kube-scheduler/config/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/test/upstream/controlplane"
)

// Kind is one of the two schedulers.
type Kind struct {
	// Name is what a pod gives as its schedulerName.
	Name    string
	program string
}

// The schedulers.
var (
	Berth = Kind{"berth-scheduler", "berth-scheduler"}
	Stock = Kind{corev1.DefaultSchedulerName, "tools/kube-scheduler"}
)

// Scheduler is a running scheduler.
type Scheduler struct {
	*controlplane.Process
	rig     *Rig
	address string
}

// StartScheduler returns once a scheduler has read the cluster.
func (r *Rig) StartScheduler(kind Kind, flags ...string) *Scheduler {
	port := controlplane.FreePorts(r.t, 1)[0]
	process := controlplane.Launch(r.t, kind.program, append([]string{
		"--kubeconfig=" + r.schedulerKubeconfig, "--bind-address=127.0.0.1", "--secure-port=" + port,
		"--authorization-always-allow-paths=/readyz,/metrics,/debug/pprof/*",
	}, flags...)...)
	s := &Scheduler{process, r, "https://127.0.0.1:" + port}
	r.t.Cleanup(func() {
		if r.t.Failed() {
			r.t.Logf("%s:\n%s", kind.Name, s.Log())
		}
	})
	r.awaitServing(s.address + "/readyz")
	return s
}

// Alone returns the flags of a scheduler that has no rival, and may make that many calls a second.
func Alone(qps int) []string {
	return []string{"--leader-elect=false", fmt.Sprint("--kube-api-qps=", qps), fmt.Sprint("--kube-api-burst=", 2*qps)}
}

// Config returns the flag for a configuration file, to which it adds the way to the API server.
func (r *Rig) Config(text string) string {
	var config configv1.KubeSchedulerConfiguration
	r.Must(yaml.UnmarshalStrict([]byte(text), &config))
	config.SetGroupVersionKind(configv1.SchemeGroupVersion.WithKind("KubeSchedulerConfiguration"))
	config.ClientConnection.Kubeconfig = r.schedulerKubeconfig
	data, err := yaml.Marshal(config)
	r.Must(err)
	path := filepath.Join(r.t.TempDir(), "config.yaml")
	r.Must(os.WriteFile(path, data, 0o600))
	return "--config=" + path
}

// Metrics returns the scheduler's metrics.
func (s *Scheduler) Metrics() Metrics { return s.rig.scrape(s.address) }

// Profile returns a CPU profile of the whole seconds that follow.
func (s *Scheduler) Profile(ctx context.Context, length time.Duration) ([]byte, error) {
	return get(ctx, fmt.Sprint(s.address, "/debug/pprof/profile?seconds=", int(length.Seconds())))
}
