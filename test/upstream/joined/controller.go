package joined

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// StartController runs berth's controller, with those further flags, and its provisioner and resizer. It returns what
// kills the controller. Each starts again whenever it ends, as in a pod: a leader
// steps down when a loaded API server is slow, and the provisioner follows it.
func (c *Cluster) StartController(flags ...string) (kill func()) {
	common := []string{"--csi-address=" + filepath.Join(c.t.TempDir(), "csi.sock"), "--kubeconfig=" + c.account("berth-controller")}
	c.restarting(testbed.Built(c.t, "tools/csi-provisioner"), append([]string{"--extra-create-metadata", "--strict-topology",
		"--immediate-topology=false", "--timeout=5m", "--retry-interval-max=2s", "--kube-api-qps=200", "--kube-api-burst=400"}, common...))
	c.restarting(testbed.Built(c.t, "tools/csi-resizer"), append([]string{"--handle-volume-inuse-error=false", "--retry-interval-max=2s"}, common...))
	return c.restarting(berthnode.Binary(c.t), slices.Concat([]string{"controller", "--namespace=" + Namespace}, common, flags))
}

func (c *Cluster) restarting(program string, args []string) (kill func()) {
	log, err := os.Create(filepath.Join(c.t.TempDir(), "log"))
	must(c.t, err)
	life, end := context.WithCancel(context.Background())
	var tasks sync.WaitGroup
	kills := make(chan struct{}, 1)
	tasks.Go(func() {
		for async.Sleep(life, 200*time.Millisecond) == nil {
			run, stop := context.WithCancel(life)
			cmd := exec.CommandContext(run, program, args...)
			cmd.Stdout, cmd.Stderr = log, log
			tasks.Go(func() {
				defer stop()
				_ = cmd.Run() // Its log says why it ended.
			})
			select {
			case <-kills:
			case <-run.Done():
			}
			stop()
		}
	})
	c.t.Cleanup(func() {
		end()
		tasks.Wait()
		must(c.t, log.Close())
		if text, _ := os.ReadFile(log.Name()); c.t.Failed() {
			c.t.Logf("%s:\n%s", filepath.Base(program), text[max(len(text)-4096, 0):])
		}
	})
	return func() { kills <- struct{}{} }
}
